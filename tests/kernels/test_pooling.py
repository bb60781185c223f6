"""Pooling and upsampling with torch's arguments, against torch's own on padded faces."""

from functools import partial

import healpy
import pytest
import torch
from checks import DTYPES, TOLERANCE, assert_matches, assert_matches_with_gradients, ragged

import oslo_ext
from oslo_ext import Grid, functional, reference

WINDOWS = [(3, 2), (3, 1), (5, 1), (4, 2), (4, 4), (2, 2)]


def check(device, name, grid, x, **options):
    ours, exact = (
        partial(getattr(module, name), grid=grid, **options) for module in (functional, reference)
    )
    assert_matches_with_gradients(ours, exact, [x], device, TOLERANCE[x.dtype])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["sphere_avg_pool2d", "sphere_max_pool2d"])
def test_overlapping_windows_in_each_dtype(device, name, dtype):
    for grid, channels in (Grid(4), 24), (ragged(6, "ring"), 3):
        x = torch.randn(2, channels, grid.npix).to(dtype)
        check(device, name, grid, x, kernel_size=3, stride=2)


@pytest.mark.parametrize(("size", "stride"), WINDOWS)
def test_each_window(device, size, stride):
    for grid in Grid(4), ragged(12, "xy"):
        x, window = torch.randn(1, 4, grid.npix), {"kernel_size": size, "stride": stride}
        check(device, "sphere_max_pool2d", grid, x, **window)
        for options in {}, {"count_include_pad": True}, {"divisor_override": 3}:
            check(device, "sphere_avg_pool2d", grid, x, **window, **options)


@pytest.mark.parametrize("name", ["sphere_avg_pool2d", "sphere_max_pool2d"])
def test_a_halo_wider_than_a_face(device, name):
    check(device, name, Grid(2), torch.randn(1, 4, 48), kernel_size=9, stride=1)


def test_a_dilated_maximum(device):
    x = torch.randn(1, 2, 768)
    for stride in 1, 2:
        check(device, "sphere_max_pool2d", Grid(8), x, kernel_size=3, stride=stride, dilation=3)


def test_ties_nan_and_infinity_are_as_in_torch(device):
    x = torch.randint(3, (1, 8, 192)).float()
    x[0, 0, 5:7], x[0, 1], x[0, 2, 40] = torch.nan, -torch.inf, torch.inf
    window = {"kernel_size": 3, "stride": 2}
    expected = reference.sphere_max_pool2d(x.requires_grad_(), **window)
    out = functional.sphere_max_pool2d(x.to(device), **window).cpu()
    torch.testing.assert_close(out, expected, equal_nan=True, rtol=0, atol=0)
    ours, theirs = (torch.autograd.grad(y.sum(), x)[0][0] for y in (out, expected))
    assert ours[1].sum() == 48  # the reference may give these to a missing corner
    assert torch.equal(ours[0], theirs[0]) and torch.equal(ours[2:], theirs[2:])


def test_a_window_with_no_pixels(device):
    grid, x = Grid(4, pixels=[3]), torch.ones(1, 1, 1, device=device, requires_grad=True)
    window = {"kernel_size": 1, "stride": 2}
    out, indices = functional.sphere_max_pool2d(x, grid, **window, return_indices=True)
    assert out == -torch.inf and indices == -1 and torch.autograd.grad(out, x)[0] == 0
    assert functional.sphere_avg_pool2d(x, grid, **window) == 0


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (3, 1), (4, 4)])
def test_indices_and_unpooling(device, size, stride):
    grid = ragged(8)
    x = torch.rand(2, 3, 2, grid.npix, device=device)
    out, indices = oslo_ext.SphereMaxPool2d(size, stride, return_indices=True)(x, grid)
    assert torch.equal(out, oslo_ext.SphereMaxPool2d(size, stride)(x, grid))
    assert torch.equal(x.gather(3, indices), out)
    back = oslo_ext.SphereMaxUnpool2d(size, stride)(out.requires_grad_(), indices, grid)
    assert torch.equal(back, x * torch.zeros_like(x).scatter(3, indices, 1))
    assert torch.equal(torch.autograd.grad(back, out, x)[0], out)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_upsampling(device, mode, dtype):
    for grid, channels, scale in (
        (Grid(2), 16, 2),
        (ragged(6, "ring"), 3, 2),
        (ragged(8, share=0.1), 2, 4),
    ):
        coarse = grid.coarser() if scale == 2 else grid.coarser().coarser()
        x = torch.randn(2, channels, coarse.npix).to(dtype)
        check(device, "sphere_upsample", grid, x, scale_factor=scale, mode=mode)


def test_bilinear_upsampling_has_no_seams():
    def directions(nside):
        return torch.stack([*map(torch.tensor, healpy.pix2vec(nside, range(12 * nside**2), True))])

    errors = {
        mode: (functional.sphere_upsample(directions(16), mode=mode) - directions(32)).norm(dim=0)
        for mode in ("nearest", "bilinear")
    }
    assert errors["bilinear"].max() < errors["nearest"].mean()
    assert errors["bilinear"].mean() < errors["nearest"].mean() / 10


def test_a_mean_keeps_a_constant():
    grid = ragged(8)
    out = oslo_ext.SphereAvgPool2d(3, 1, 1)(torch.ones(1, grid.npix), grid)
    assert_matches(out, torch.ones_like(out), 1e-6)


@pytest.mark.parametrize(
    "layer",
    [
        oslo_ext.SphereAvgPool2d(3, 2),
        oslo_ext.SphereMaxPool2d(3, 2),
        oslo_ext.SphereUpsample(mode="bilinear"),
    ],
    ids=str,
)
def test_second_derivatives(layer):
    x = torch.randn(1, 2, 48, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(layer, [x], fast_mode=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: oslo_ext.SphereMaxPool2d(3, 2, 0), "padding=0"),
        (lambda: oslo_ext.SphereMaxPool2d(3), "stride=3"),
        (lambda: oslo_ext.SphereAvgPool2d(3, 2, 1, True), "ceil_mode"),
        (lambda: oslo_ext.SphereAvgPool2d(divisor_override=0)(torch.ones(1, 48)), "zero"),
        (lambda: oslo_ext.SphereMaxUnpool2d()(torch.ones(1, 12), torch.ones(1, 12)), "int64"),
        (lambda: oslo_ext.SphereUpsample(3), "power of two"),
        (lambda: oslo_ext.SphereUpsample(mode="bicubic"), "bicubic"),
        (lambda: oslo_ext.SphereUpsample(2, "bilinear", True), "align_corners"),
    ],
)
def test_what_has_no_meaning_on_the_sphere_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
