"""sphere_pad against the reference, and against the convolution that it defines."""

import pytest
import torch
from checks import DTYPES, TOLERANCE, assert_matches, assert_matches_with_gradients, ragged

from oslo_ext import Grid, reference
from oslo_ext.functional import sphere_conv2d, sphere_pad


@pytest.mark.parametrize("corners", ["zero", "fill"])
@pytest.mark.parametrize(
    ("grid", "width"),
    [
        (Grid(1), 1),
        (Grid(2), 5),
        (Grid(4), 0),
        (Grid(4, "pad_xy"), 4),
        (Grid(5, "ring"), 2),
        (ragged(8), 3),
    ],
    ids=str,
)
def test_every_cell_and_its_gradient(device, grid, width, corners):
    assert_matches_with_gradients(
        lambda x: sphere_pad(x, width, grid, corners=corners),
        lambda x: reference.sphere_pad(x, width, grid, corners=corners),
        [torch.randn(2, 3, grid.npix, dtype=torch.float64)],
        device,
        1e-14,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_conv2d_on_the_padded_faces_is_the_spherical_layer(dtype):
    grid, x, weight = Grid(4, "xy"), torch.randn(3, 192).to(dtype), torch.randn(2, 3, 3, 3).double()
    faces = sphere_pad(x, 2, grid, corners="fill")
    assert faces.dtype == dtype and faces.is_contiguous(memory_format=torch.channels_last)
    planar = torch.conv2d(faces.double(), weight, dilation=2).transpose(0, 1).flatten(1)
    spherical = sphere_conv2d(x.double(), weight, grid=grid, dilation=2, corners="fill")
    assert_matches(planar, spherical, TOLERANCE[dtype])


def test_time_follows_the_batch_and_a_nan_stays_in_its_cells():
    x = torch.randn(2, 3, 4, 48).index_fill(3, torch.tensor(0), torch.nan)
    expected = torch.stack([reference.sphere_pad(step, 1) for step in x.unbind(2)], 1)
    torch.testing.assert_close(sphere_pad(x, 1), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("width", "corners", "message"),
    [(-1, "zero", "negative"), (1, "mean", "corners must be")],
)
def test_bad_arguments_are_refused(width, corners, message):
    with pytest.raises(ValueError, match=message):
        sphere_pad(torch.zeros(1, 48), width, corners=corners)
