"""The depthwise kernels against the float64 reference."""

from functools import partial

import numpy as np
import pytest
import torch
from checks import DTYPES, TOLERANCE, assert_matches, assert_matches_with_gradients, ragged

from oslo_ext import Grid, reference
from oslo_ext.geometry.conv.stencils import Stencil
from oslo_ext.ops.conv.depthwise import depthwise


def target_of(stencil, grid):
    return grid if stencil.stride == 1 else grid.coarser()


def convolve(x, weight, bias, stencil, grid, adjoint=False):
    return depthwise(x, weight, bias, stencil.key, grid.key, target_of(stencil, grid).key, adjoint)


def exact(x, weight, bias, stencil, grid):
    options = {"dilation": stencil.dilation, "groups": x.shape[1], "corners": stencil.corners}
    return reference.sphere_conv2d(x, weight, bias, stencil.stride, grid, **options)


def check(device, stencil, grid, channels, dtype=torch.float32, batch=1, multiplier=1):
    outputs = channels * multiplier
    shapes = (batch, channels, grid.npix), (outputs, 1, *stencil.window), (outputs,)
    assert_matches_with_gradients(
        lambda *inputs: convolve(*inputs, stencil, grid),
        lambda *inputs: exact(*inputs, stencil, grid),
        [torch.randn(shape).to(dtype) for shape in shapes],
        device,
        TOLERANCE[dtype],
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [3, 5, 7])
def test_each_tuned_window(device, size, stride, dtype):
    check(device, Stencil(size, stride, corners="fill"), Grid(4), 40, dtype)
    check(device, Stencil(size, stride), ragged(6, "xy"), 3, dtype)


@pytest.mark.parametrize("seed", range(12))
def test_random_windows_on_random_grids(device, seed):
    draw = np.random.default_rng(seed)
    size, stride = [(1, 1), (1, 2), (2, 2), (4, 2), (9, 1), (3, 1), (3, 2), (5, 1), (3, 2)][
        seed % 9
    ]
    dilation = int(draw.integers(1, 4)) if size in (3, 5) else 1
    nside, order = [(8, "nested"), (10, "ring"), (14, "xy"), (6, "pad_xy")][draw.integers(4)]
    grid = ragged(nside, order) if draw.integers(2) else Grid(nside, order)
    stencil = Stencil(size, stride, dilation, ["zero", "fill"][draw.integers(2)])
    check(device, stencil, grid, int(draw.integers(1, 6)), batch=2, multiplier=1 + seed % 2)


@pytest.mark.parametrize("size", [3, 5, 7])
def test_faces_of_several_tall_tiles(device, size):
    check(device, Stencil(size, corners="fill"), Grid(26, "xy"), 8, torch.bfloat16, batch=2)


def test_a_halo_as_wide_as_the_face(device):
    for corners in "zero", "fill":
        check(device, Stencil(3, corners=corners), Grid(1), 4)
        check(device, Stencil(5, 1, 2, corners), Grid(4), 4)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_mirrored_window_is_torchs_on_mirrored_faces(device, stride):
    grid, x, weight = Grid(6, "pad_xy"), torch.randn(1, 4, 432), torch.randn(4, 1, 5, 5)

    def on_faces(x, weight):
        faces = reference.sphere_pad(x, 2, grid, corners="fill")[0].flip(-1, -2).mT
        return torch.conv2d(faces, weight, None, stride, groups=4).transpose(0, 1).flatten(1)[None]

    stencil = Stencil(5, stride, 1, "fill", mirrored=True)
    assert_matches_with_gradients(
        lambda *inputs: convolve(*inputs, None, stencil, grid), on_faces, [x, weight], device, 1e-5
    )


def test_the_transposed_form_with_a_multiplier(device):
    stencil, grid = Stencil(3, 2, corners="fill"), Grid(4)

    def transposed(x, weight, bias):
        fine = x.new_zeros(1, 6, grid.npix, requires_grad=True)
        out = exact(fine, weight.flatten(0, 1)[:, None], None, stencil, grid)
        (fine,) = torch.autograd.grad(out, fine, x.repeat_interleave(2, 1), create_graph=True)
        return fine + bias[:, None]

    assert_matches_with_gradients(
        lambda *inputs: convolve(*inputs, stencil, grid, adjoint=True),
        transposed,
        [torch.randn(1, 3, 48), torch.randn(3, 2, 3, 3), torch.randn(6)],
        device,
        1e-5,
    )


def test_float32_weights_beside_a_16_bit_signal(device):
    stencil, grid = Stencil(3), Grid(2)
    x = torch.randn(1, grid.npix, 24, device=device).bfloat16().mT[:, 8:]  # rows with gaps
    weight = torch.randn(16, 1, 3, 3, device=device, requires_grad=True)
    out, expected = (
        convolve(x, weight, None, stencil, grid),
        exact(x.float(), weight, None, stencil, grid),
    )
    assert_matches(out, expected, 1e-2)
    gradients = [torch.autograd.grad(y, weight, x.to(y.dtype))[0] for y in (out, expected)]
    assert gradients[0].dtype == torch.float32
    assert_matches(*gradients, 1e-5)


def test_a_nan_reaches_only_the_outputs_that_read_it(device):
    stencil, grid = Stencil(5, corners="fill"), Grid(4)
    x, weight = torch.randn(1, 8, grid.npix), torch.randn(8, 1, 5, 5)
    x[0, 2, 0], x[0, 5, 15] = torch.nan, torch.inf
    out = convolve(x.to(device), weight.to(device), None, stencil, grid)
    assert torch.equal(out.isfinite().cpu(), exact(x, weight, None, stencil, grid).isfinite())


@pytest.mark.slow_to_emulate
def test_an_output_too_large_for_the_caches(device):
    x, weight = torch.randn(15, 3072, 96, device=device).mT, torch.randn(96, 1, 3, 3, device=device)
    run = partial(
        convolve, weight=weight, bias=None, stencil=Stencil(3), grid=Grid(16), adjoint=True
    )
    assert torch.equal(run(x), torch.cat([run(part) for part in x.split(5)]))


def test_on_several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check("cpu", Stencil(5, corners="fill"), Grid(8), 40, batch=2)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("adjoint", [False, True])
def test_second_derivatives(adjoint):
    shapes = (1, 2, 12 if adjoint else 48), (2, 1, 3, 3), (2,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(
        lambda *inputs: convolve(*inputs, Stencil(3, 2, corners="fill"), Grid(2), adjoint),
        inputs,
        fast_mode=True,
    )
