"""Pooling, upsampling and pixel-shuffle against the float64 reference."""

import healpy
import pytest
import torch
from checks import DTYPES, TOLERANCE, assert_matches_with_gradients, ragged

from oslo_ext import Grid, functional, reference, reorder

DOWN = ["sphere_avg_pool2d", "sphere_max_pool2d", "sphere_pixel_unshuffle"]
UP = ["sphere_pixel_shuffle", "sphere_upsample"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", DOWN + UP)
def test_against_the_reference(device, name, dtype):
    for grid, channels in (Grid(2), 32), (Grid(6, "ring"), 3), (ragged(4, "xy"), 24):
        npix = grid.npix if name in DOWN else grid.coarser().npix
        x = torch.randn(2, channels * (4 if name == "sphere_pixel_shuffle" else 1), npix)
        assert_matches_with_gradients(
            lambda x, grid=grid: getattr(functional, name)(x, grid),
            lambda x, grid=grid: getattr(reference, name)(x, grid),
            [x.to(dtype)],
            device,
            TOLERANCE[dtype],
        )


def test_max_keeps_nan_and_gives_ties_to_the_first(device):
    x = torch.zeros(1, 1, 48, device=device)
    x[0, 0, 6], x[0, 0, 8:12] = torch.nan, -torch.inf
    out = functional.sphere_max_pool2d(x.requires_grad_())
    assert out[0, 0, 0] == 0 and out[0, 0, 1].isnan() and out[0, 0, 2] == -torch.inf
    (grad,) = torch.autograd.grad(out.sum(), x)
    assert grad[0, 0, :12].tolist() == [1, 0, 0, 0, 0, 0, 1, 0, 1, 0, 0, 0]


def test_max_has_a_second_derivative_of_its_own():
    x, direction = torch.randn(2, 1, 192, 3).mT
    grad = torch.ones(1, 3, 48, requires_grad=True)
    x.requires_grad_()
    (grad_x,) = torch.autograd.grad(functional.sphere_max_pool2d(x), x, grad, create_graph=True)
    (actual,) = torch.autograd.grad(grad_x, grad, direction)
    winners = x.unflatten(2, (-1, 4)).argmax(3, keepdim=True)
    assert torch.equal(actual, direction.unflatten(2, (-1, 4)).gather(3, winners)[..., 0])


def test_pixel_shuffle_is_torchs_on_each_face():
    faces = torch.randn(8, 12, 4, 4)
    expected = torch.pixel_shuffle(faces.transpose(0, 1), 2).transpose(0, 1).flatten(1)
    assert torch.equal(functional.sphere_pixel_shuffle(faces.flatten(1), Grid(8, "xy")), expected)


@pytest.mark.parametrize("name", DOWN + UP)
def test_second_derivatives(name):
    x = torch.randn(1, 4, 48, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(getattr(functional, name), [x], fast_mode=True)


def test_reorder_agrees_with_healpy():
    x = torch.randn(2, 192)
    assert (reorder(x, "nested", "ring").numpy() == healpy.reorder(x.numpy(), n2r=True)).all()
    assert torch.equal(reorder(reorder(x, "ring", "xy"), "xy", "ring"), x)
