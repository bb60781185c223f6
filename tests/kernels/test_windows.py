"""Every window, corner rule and grid against the float64 reference, on every kernel."""

import numpy as np
import pytest
import torch
from checks import assert_matches, assert_matches_with_gradients, conv_tolerance, ragged

from oslo_ext import Grid, conv_kernel, reference
from oslo_ext.functional import sphere_conv2d, sphere_conv_transpose2d
from oslo_ext.geometry.conv import passes, tiles
from oslo_ext.geometry.conv.stencils import Stencil
from oslo_ext.ops import tables
from oslo_ext.reference.indices import padded_faces, window_numbers

# Across a pole and its seams, and around both corners where an equatorial face meets two others.
CORNERS = [Grid.block(32, 0, range(24, 40), range(-6, 38)), Grid.block(32, 5, *[range(-7, 9)] * 2)]


def check(device, grid, size, stride=1, ins=8, outs=4, dtype=torch.float32, batch=2, **options):
    inputs = (
        torch.randn(batch, ins, grid.npix),
        torch.randn(outs, ins // options.get("groups", 1), size, size),
        torch.randn(outs),
    )
    assert_matches_with_gradients(
        lambda *tensors: sphere_conv2d(*tensors, stride, grid, **options),
        lambda *tensors: reference.sphere_conv2d(*tensors, stride, grid, **options),
        [tensor.to(dtype) for tensor in inputs],
        device,
        conv_tolerance(device, dtype),
    )


def random_layer(seed):
    random = np.random.default_rng(seed)
    order = ["nested", "ring", "xy", "pad_xy"][seed % 4]
    nside = int(random.choice([2, 4, 8, 16] if order == "nested" else [2, 6, 8, 10, 18, 34]))
    stride = int(random.integers(1, 3))
    size = int(random.choice([k for k in (1, 3, 3, 3, 5, 7, 9, 2, 4) if k // 2 <= nside]))
    stride, most = (stride, nside // max(size // 2, 1)) if size % 2 else (2, 1)
    return {
        "grid": ragged(nside, order, 0.8) if random.random() < 0.4 else Grid(nside, order),
        "size": size,
        "stride": stride,
        "dilation": int(random.integers(1, min(most, 5) + 1)),
        "groups": int(random.choice([1, 1, 2, 4])),
        "corners": str(random.choice(["zero", "fill"])),
    }


@pytest.mark.parametrize("whole_tiles", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_random_windows_under_either_kind_of_plan(seed, whole_tiles, monkeypatch):
    choose = passes._choose_block
    monkeypatch.setattr(passes, "_choose_block", lambda *args: choose(*args[:3], whole_tiles))
    monkeypatch.setattr(tables, "_entries", {})
    check(torch.device("cpu"), **random_layer(seed), ins=4, outs=4, dtype=torch.float64, batch=1)


@pytest.mark.parametrize(
    ("grid", "size", "stride", "options"),
    [
        (Grid(1), 3, 1, {}),
        (Grid(8, "pad_xy"), 3, 1, {"dilation": 4}),
        (Grid(8), 3, 1, {"groups": 2}),
        (CORNERS[0], 3, 1, {"dilation": 2}),
        (CORNERS[0], 7, 2, {}),
        (CORNERS[1], 5, 1, {}),
        (CORNERS[1], 3, 2, {"dilation": 3}),
        (CORNERS[1], 4, 2, {}),
        (ragged(4), 4, 4, {"groups": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_filled_corners_on_every_kernel(conv_device, grid, size, stride, options, dtype):
    check(conv_device, grid, size, stride, dtype=dtype, corners="fill", **options)


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("nside", "dilation", "ins", "outs"), [(32, 1, 1, 3), (32, 2, 68, 72), (16, 4, 34, 136)]
)
def test_weather_layers(conv_device, nside, dilation, ins, outs, dtype):
    grid = Grid(nside, "pad_xy")
    check(conv_device, grid, 3, 1, ins, outs, dtype, batch=1, dilation=dilation, corners="fill")


@pytest.mark.parametrize("corners", ["zero", "fill"])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(
    ("nside", "size", "stride", "dilation"),
    [(1, 5, 1, 1), (2, 7, 1, 1), (2, 7, 2, 1), (4, 3, 1, 6)],
)
def test_a_halo_wider_than_a_face(device, nside, size, stride, dilation, groups, corners):
    check(device, Grid(nside), size, stride, 4, dilation=dilation, groups=groups, corners=corners)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_window_too_large_for_one_pass(device, stride):
    grid, weight = Grid.block(8, 0, *[range(2, 12)] * 2), torch.randn(3, 2, 13, 13)
    check(device, grid, 13, stride, 2, 3, batch=1)
    x = torch.randn(1, 2, grid.npix)
    out = sphere_conv2d(x.to(device), weight.to(device), None, stride, grid, relu=True)
    expected = reference.sphere_conv2d(x, weight, None, stride, grid).relu()
    assert_matches(out, expected, conv_tolerance(device, torch.float32))


@pytest.mark.parametrize(
    ("size", "stride", "options"),
    [(3, 1, {"dilation": 2}), (5, 2, {"groups": 2}), (4, 2, {"groups": 2}), (8, 8, {"groups": 2})],
    ids=str,
)
def test_transposed_windows_are_adjoints(size, stride, options):
    fine, options = ragged(8), options | {"corners": "fill"}
    x = torch.randn(1, 4, fine.npix, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(6, 4 // options.get("groups", 1), size, size, dtype=torch.float64)
    y = reference.sphere_conv2d(x, weight, None, stride, fine, **options)
    bias = torch.randn(4, dtype=torch.float64)
    out = sphere_conv_transpose2d(y, weight, bias, stride, fine, **options)
    assert_matches(out, torch.autograd.grad(y, x, y)[0] + bias[:, None], 1e-12)


def test_the_reference_is_conv2d_on_faces_whose_neighbours_are_healpys():
    n = 4
    faces = padded_faces(n, n, "zero")[0]
    windows = np.lib.stride_tricks.sliding_window_view(faces, (3, 3), (1, 2))
    inside = windows[:, n - 1 : 2 * n - 1, n - 1 : 2 * n - 1].reshape(-1, 9)
    assert np.array_equal(inside.T, window_numbers(n, inside[:, 4]))
    whole = windows[(windows >= 0).all((3, 4))].reshape(-1, 9)  # also far out in the halo
    assert np.array_equal(np.sort(whole), np.sort(window_numbers(n, whole[:, 4]).T))

    x, weight, grid = torch.randn(1, 2, 192), torch.randn(3, 2, 5, 5), Grid(n, "xy")
    planar = torch.conv2d(
        reference.sphere_pad(x, 4, grid, corners="fill")[0], weight, None, 2, 0, 2
    )
    out = reference.sphere_conv2d(x, weight, None, 2, grid, dilation=2, corners="fill")
    assert_matches(out[0], planar.transpose(0, 1).flatten(1), 1e-5)


@pytest.mark.parametrize(
    ("nside", "dilation", "planes", "least_share"),
    [
        (32, 1, 1, 1),
        (40, 1, 1, 0.94),
        (16, 1, 1, 0.85),
        (32, 2, 1, 0.88),
        (8, 1, 1, 0.75),
        (16, 4, 1, 0.33),
        (8, 4, 9, 1),
    ],
)
def test_small_spheres_share_a_gpus_tiles(nside, dilation, planes, least_share):
    stencil, grid, cpu = Stencil(3, dilation=dilation), Grid(nside, "xy"), torch.device("cpu")
    (only,) = passes.conv_passes(stencil, slice(0, 3), grid, grid, False, cpu, whole_tiles=True)
    assert only.sources.shape[1] == planes
    assert (only.targets >= 0).double().mean() >= least_share


@pytest.mark.parametrize("block", [tiles.Block(8, 5), tiles.LINE, tiles.PIXEL], ids=str)
def test_each_block_over_several_runs_of_the_builder(block, monkeypatch):
    def choose(terms, grid, device, _):
        return block, block.origins(grid, terms.step, device)

    monkeypatch.setattr(passes, "_choose_block", choose)
    monkeypatch.setattr(tables, "_entries", {})
    options = {"dtype": torch.float64, "batch": 1, "dilation": 3, "corners": "fill"}
    check(torch.device("cpu"), Grid(34, "xy"), 3, 1, 1, 1, **options)


@pytest.mark.parametrize("brightness", [1e2, 1e3, 1e4, 1e6, 1e11, torch.inf])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (5, 1)])
def test_a_bright_pixel_stays_local(size, stride, brightness):
    x, weight = torch.randn(8, 16, 3072), torch.randn(16, 16, size, size)
    marked = torch.zeros(8, 1, 3072).scatter_(2, torch.randint(3072, (8, 1, 1)), 1)
    reads = sphere_conv2d(marked.double(), torch.ones(1, 1, size, size).double(), None, stride) > 0
    with conv_kernel("winograd"):
        clean = sphere_conv2d(x, weight, None, stride)
        bright = sphere_conv2d(x.masked_fill(marked > 0, brightness), weight, None, stride)
    assert (bright - clean).masked_fill(reads, 0).abs().max() < 1e-3 * clean.std()
