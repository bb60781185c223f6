import math
from functools import partial

import healpy
import numpy as np
import pytest
import torch
from checks import DTYPES, TOLERANCE, assert_matches, assert_matches_with_gradients, ragged

from oslo_ext import BilateralFilter, Grid, SphereBilateralFilter, reference
from oslo_ext.functional import bilateral_filter, reorder, sphere_bilateral_filter


def sigmas(space, range_, dtype=torch.float64):
    return [torch.tensor(space, dtype=dtype), torch.tensor(range_, dtype=dtype)]


def with_options(function, size, mask=None, **options):
    def call(x, space, range_, guide=None):
        on_device = None if mask is None else mask.to(x.device)
        return function(x, size, space, range_, guide=guide, mask=on_device, **options)

    return call


def assert_plane_matches(inputs, device, tolerance, size, **options):
    ours = with_options(bilateral_filter, size, **options)
    exact = with_options(reference.bilateral_filter, size, **options)
    assert_matches_with_gradients(ours, exact, inputs, device, tolerance)


@pytest.mark.parametrize("window", ["square", "disc"])
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 1, 75, 13), 7),  # more than one tile down
        ((1, 3, 5, 261), 5),  # and across
        ((1, 1, 3, 261), 9),
        ((1, 1, 11, 12), 21),  # beyond the weights that the CPU keeps
        ((2, 2, 6, 7), 3),
        ((1, 5, 4, 3), 11),  # smaller than the window
        ((1, 1, 1, 9), 5),
        ((1, 3, 9, 1), 5),
    ],
)
def test_values_and_gradients(device, shape, size, window):
    inputs = [torch.randn(shape), *sigmas(1.7, 1.3, torch.float32)]
    assert_plane_matches(inputs, device, 2e-5, size, window=window)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("channels", "guides"), [(1, 0), (3, 0), (1, 3), (4, 1)])
def test_guide_mask_and_dtypes(device, dtype, channels, guides):
    inputs = [torch.randn(2, channels, 9, 11).to(dtype), *sigmas(2, 1.25, dtype)]
    inputs += [torch.randn(2, guides, 9, 11).to(dtype)] * (guides > 0)
    assert_plane_matches(inputs, device, TOLERANCE[dtype], 5, mask=torch.rand(2, 9, 11) > 0.3)


def test_tiles_too_large_for_shared_memory(device):
    inputs = [torch.randn(1, 24, 18, 5, dtype=torch.float64), *sigmas(2, 6)]
    assert_plane_matches(inputs, device, 1e-12, 5)
    x = torch.randn(1, 3, 9, 14)
    out = bilateral_filter(x.to(device), 19, 4, 2)
    assert_matches(out, reference.bilateral_filter(x.double(), 19, 4, 2), 2e-5)


@pytest.mark.parametrize(("channels", "guides"), [(1, 0), (3, 0), (2, 2)])
def test_pixels_that_are_not_finite_stay_and_pull_on_nothing(device, channels, guides):
    x, guide = torch.randn(1, channels, 8, 9), torch.randn(1, guides, 8, 9)
    x[0, 0, 2, 3], x[0, -1, 5, 5], x[0, 0, 0, 0] = math.nan, math.inf, -math.inf
    guide[0, 1:, 6, 1] = math.nan
    results = []
    for function, to in [(bilateral_filter, device), (reference.bilateral_filter, torch.float64)]:
        inputs = [x, *sigmas(2, 1, torch.float32), *[guide] * (guides > 0)]
        inputs = [one.detach().to(to).requires_grad_() for one in inputs]
        out = with_options(function, 5)(*inputs)
        results.append([out, *torch.autograd.grad(out, inputs, torch.full_like(out, 30))])
    for ours, exact in zip(*results, strict=True):
        torch.testing.assert_close(ours.cpu().double(), exact, rtol=1e-4, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("space", [1e-30, 0.05, 1e30])
@pytest.mark.parametrize("range_", [1e-30, 1e-3, 1e30])
def test_extreme_sigmas(device, channels, space, range_):
    x, mask = torch.randn(1, channels, 4, 6), torch.rand(4, 6) > 0.2
    results = []
    for function, to in [(bilateral_filter, device), (reference.bilateral_filter, torch.float64)]:
        inputs = [
            one.to(to).clone().requires_grad_() for one in [x, *sigmas(space, range_, x.dtype)]
        ]
        out = with_options(function, 5, mask)(*inputs)
        results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    for ours, exact in zip(*results, strict=True):
        torch.testing.assert_close(ours.cpu().double(), exact, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_unit_and_offset_do_not_matter(device, scale):
    x = (torch.randn(1, 1, 6, 7) * 8).round().to(device)
    plain = bilateral_filter(x, 5, 2, 8)
    assert_matches(bilateral_filter(x * scale, 5, 2, 8 * scale) / scale, plain, 1e-5)
    assert_matches(bilateral_filter(x + 4096, 5, 2, 8) - 4096, plain, 1e-4)


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("shape", [(4, 5), (1, 2)])
@pytest.mark.parametrize(("space", "range_"), [(1.5, 1), (0.2, 1e3), (1e3, 0.1)])
def test_gradcheck(device, shape, space, range_):
    x, guide = torch.randn(2, 1, 2, *shape, dtype=torch.float64)
    inputs = [one.to(device).requires_grad_() for one in [x, *sigmas(space, range_), guide]]
    function = with_options(bilateral_filter, 5, torch.rand(shape) > 0.15)
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradcheck(function, inputs[:3])


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_any_strides(device, channels):
    x = torch.randn(2, channels, 7, 37, device=device)
    expected = bilateral_filter(x, 5, 2, 1)
    last = x.contiguous(memory_format=torch.channels_last)
    for view in (last, x.mT.contiguous().mT, x.repeat_interleave(2, 3)[..., ::2]):
        assert torch.equal(bilateral_filter(view, 5, 2, 1), expected)
    assert torch.equal(bilateral_filter(x[0], 5, 2, 1), expected[0])
    assert bilateral_filter(x[:0], 5, 2, 1).shape == (0, channels, 7, 37)


def test_saved_memory_does_not_grow_with_the_window():
    def saved(size):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            BilateralFilter(size, 2, 1)(torch.randn(1, 2, 20, 20, requires_grad=True))
        return sum(sizes)

    assert saved(3) == saved(15) < 6 * 400


@pytest.mark.parametrize(
    ("grid", "radius"),
    [
        (Grid(1), 2.2),
        (Grid(2), 50),
        (Grid(4), 1.9),
        (Grid(3, "ring"), 1.2),
        (Grid(5, "xy"), 2.5),
        (ragged(4), 2.1),
        (Grid.block(512, 1, range(506, 516), range(505, 517)), 3.1),  # around the north pole
        (Grid.block(512, 4, range(506, 516), range(505, 517)), 3.1),  # where three faces meet
    ],
    ids=str,
)
def test_sphere_values_and_gradients(device, grid, radius):
    mask = torch.rand(2, grid.npix) > 0.1
    ours = with_options(sphere_bilateral_filter, radius, mask, grid=grid)
    exact = with_options(reference.sphere_bilateral_filter, radius, mask, grid=grid)
    x, guide = torch.randn(2, 2, 2, grid.npix, dtype=torch.float64)
    assert_matches_with_gradients(ours, exact, [x, *sigmas(1.4, 1.5), guide], device, 1e-9)
    inputs = [x.float(), *sigmas(1.4, 1.5, torch.float32)]
    assert_matches_with_gradients(ours, exact, inputs, device, 1e-4)


@pytest.mark.parametrize(
    ("nside", "radius"), [(8, 4.6), (16, 1.3), (16, 3.3), (16, 9.9), (32, 6.6)]
)
def test_sphere_windows_hold_the_whole_disc(nside, radius):
    x = torch.randn(1, 1, 12 * nside**2, dtype=torch.float64)
    angle = radius * healpy.nside2resol(nside)
    centres = zip(*healpy.pix2vec(nside, np.arange(x.numel()), nest=True), strict=True)
    values = x.numpy().ravel()
    means = [
        values[healpy.query_disc(nside, centre, angle, nest=True)].mean() for centre in centres
    ]
    out = sphere_bilateral_filter(x, radius, 1e9, 1e9)
    assert_matches(out[0, 0], torch.tensor(means), 1e-10)


def test_sphere_orders_agree_across_tiles():
    x = torch.randn(1, 1, 12 * 256**2)
    nested = sphere_bilateral_filter(x, 1.5, 1, 2)
    some = Grid.patch(256, 32, 63)
    inner = Grid.block(256, 0, range(228, 252), range(228, 252), "nested").pixels
    part = sphere_bilateral_filter(x[..., some.pixels], 1.5, 1, 2, grid=some)
    assert_matches(part[..., inner - some.pixels[0]], nested[..., inner], 1e-5)
    ring = sphere_bilateral_filter(reorder(x, "nested", "ring"), 1.5, 1, 2, grid=Grid(256, "ring"))
    assert torch.equal(reorder(ring, "ring", "nested"), nested)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (partial(BilateralFilter, 5), (1, 1, 24, 32)),
        (partial(SphereBilateralFilter, 2), (1, 1, 768)),
    ],
)
def test_layers_learn_their_sigmas(make, shape):
    clean = (torch.arange(768).view(shape) > 400) * 5.0
    noisy, layer = clean + torch.randn(shape) * 0.3, make(0.5, 0.1)
    optimizer, losses = torch.optim.Adam(layer.parameters(), 0.2), []
    for _ in range(20):
        losses.append((layer(noisy) - clean).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4
    assert layer.sigma_space > 0.5 and layer.sigma_range > 0.1
    assert not make(1, 1, learnable=False)(noisy).requires_grad


def test_gradients_pass_through_vmap():
    x = torch.randn(2, 1, 4, 5, requires_grad=True)
    function = partial(bilateral_filter, kernel_size=3, sigma_space=1, sigma_range=1)
    mapped, plain = (f(x).square().sum() for f in (torch.vmap(function), function))
    torch.testing.assert_close(torch.autograd.grad(mapped, x), torch.autograd.grad(plain, x))


@pytest.mark.parametrize("bad", [0, -1.0, math.nan, torch.tensor(0.0), torch.ones(2)])
def test_a_sigma_that_is_not_positive_is_refused(bad):
    with pytest.raises(ValueError, match="sigma_space"):
        bilateral_filter(torch.zeros(1, 1, 3, 3), 3, bad, 1)
    with pytest.raises(ValueError, match="sigma_range"):
        sphere_bilateral_filter(torch.zeros(1, 1, 12), 1, 1, bad)
    with pytest.raises(ValueError, match="sigma_range"):
        BilateralFilter(3, 1, bad)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel_size": 4}, "odd"),
        ({"window": "round"}, "disc"),
        ({"x": torch.zeros(3, 3)}, "height, width"),
        ({"x": torch.zeros(1, 3, 3, dtype=torch.uint8)}, "floating"),
        ({"guide": torch.zeros(1, 1, 3, 4)}, "guide of shape"),
        ({"mask": torch.ones(1, 2, 3, 3, dtype=torch.bool)}, "mask of shape"),
        ({"mask": torch.ones(3, 3)}, "bool"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"x": torch.zeros(1, 2, 3, 3), "kernel_size": 3, "sigma_space": 1, "sigma_range": 1}
    with pytest.raises((ValueError, TypeError), match=message):
        bilateral_filter(**arguments | change)
