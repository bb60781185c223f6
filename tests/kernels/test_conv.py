"""The convolution and its gradients against the float64 reference, on every kernel."""

import healpy
import pytest
import torch
from checks import DTYPES, assert_matches, assert_matches_with_gradients, conv_tolerance, ragged

from oslo_ext import Grid, reference
from oslo_ext.functional import sphere_conv2d, sphere_conv_transpose2d, sphere_subpixel_conv2d

# Two faces' worth of tiles would be slow to emulate: this block spans a pole and several tiles.
POLAR_BLOCK = Grid.block(64, 0, range(52, 70), range(28, 70))
GRIDS = [Grid(1), Grid(2), Grid(4, "ring"), Grid(3, "xy"), Grid(10, "ring"), Grid(8), ragged(8)]


def check(device, grid, ins, outs, dtype=torch.float32, size=3, stride=1, batch=1):
    inputs = (
        torch.randn(batch, ins, grid.npix),
        torch.randn(outs, ins, size, size),
        torch.randn(outs),
    )
    assert_matches_with_gradients(
        lambda *tensors: sphere_conv2d(*tensors, stride, grid),
        lambda *tensors: reference.sphere_conv2d(*tensors, stride, grid),
        [tensor.to(dtype) for tensor in inputs],
        device,
        conv_tolerance(device, dtype),
    )


@pytest.mark.parametrize("grid", GRIDS, ids=repr)
def test_every_order_and_small_nside(conv_device, grid):
    check(conv_device, grid, 5, 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("ins", "outs"), [(4, 16), (64, 64), (75, 67)])
def test_dtypes_and_channel_counts(conv_device, dtype, ins, outs):
    check(conv_device, POLAR_BLOCK, ins, outs, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (2, 2), (3, 2)])
@pytest.mark.parametrize("grid", [Grid(2), ragged(6, "ring"), POLAR_BLOCK], ids=repr)
def test_kernel_sizes_and_strides(conv_device, grid, size, stride, dtype):
    check(conv_device, grid, 8, 11, dtype, size, stride, batch=2)


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("grid", "ins", "outs", "stride", "batch"),
    [(Grid(64), 32, 32, 1, 3), (Grid(40, "xy"), 136, 72, 2, 2), (Grid(16), 192, 256, 1, 2)],
    ids=str,
)
def test_larger_layers(conv_device, grid, ins, outs, stride, batch, dtype):
    check(conv_device, grid, ins, outs, dtype, stride=stride, batch=batch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("channels", [7, 24])
def test_fused_residual_and_relu(conv_device, channels, dtype):
    grid, tolerance = POLAR_BLOCK, conv_tolerance(conv_device, dtype)
    x, residual = torch.randn(2, 2, channels, grid.npix).to(dtype)
    inputs = [x, torch.randn(channels, channels, 3, 3).to(dtype) / 8, x[0, :, 0], residual]
    before = reference.sphere_conv2d(*(t.double() for t in inputs[:3]), 1, grid) + residual
    # Rounding may put a value on either side of zero: such outputs pass no gradient here.
    clear = before.abs() > 0.05
    assert_matches_with_gradients(
        lambda x, w, b, r: sphere_conv2d(x, w, b, 1, grid, residual=r, relu=True) * clear.to(x),
        lambda x, w, b, r: (reference.sphere_conv2d(x, w, b, 1, grid) + r).relu() * clear,
        inputs,
        conv_device,
        tolerance,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("fine", "size"), [(Grid(2), 3), (ragged(8), 3), (POLAR_BLOCK, 3), (Grid(4), 1)], ids=str
)
def test_fused_pixel_shuffle(conv_device, fine, size, dtype):
    coarse = fine.coarser()
    assert_matches_with_gradients(
        lambda x, w: sphere_subpixel_conv2d(x, w, None, fine),
        lambda x, w: reference.sphere_pixel_shuffle(
            reference.sphere_conv2d(x, w, grid=coarse), fine
        ),
        [torch.randn(1, 9, coarse.npix).to(dtype), torch.randn(32, 9, size, size).to(dtype)],
        conv_device,
        conv_tolerance(conv_device, dtype),
    )


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 2), (3, 2)])
def test_transposed_is_the_adjoint(conv_device, size, stride):
    fine = ragged(4)
    coarse = fine.coarser() if stride == 2 else fine

    def adjoint(x, weight, bias):
        zero = torch.zeros(1, 5, fine.npix, dtype=x.dtype, requires_grad=True)
        forward = reference.sphere_conv2d(zero, weight, None, stride, fine)
        return torch.autograd.grad(forward, zero, x, create_graph=True)[0] + bias[:, None]

    assert_matches_with_gradients(
        lambda *tensors: sphere_conv_transpose2d(*tensors, stride, fine),
        adjoint,
        [torch.randn(1, 6, coarse.npix), torch.randn(6, 5, size, size), torch.randn(5)],
        conv_device,
        conv_tolerance(conv_device, torch.float32),
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, healpy.UNSEEN])
def test_a_bad_pixel_reaches_only_its_neighbours(conv_device, bad):
    grid = POLAR_BLOCK
    x, weight = torch.randn(1, 32, grid.npix), torch.randn(32, 32, 3, 3)
    clean = reference.sphere_conv2d(x.double(), weight.double(), grid=grid)
    marked = torch.zeros(1, 1, grid.npix)
    marked[..., [0, 200, 35 * 18 + 11]] = 1
    reached = reference.sphere_conv2d(marked, torch.ones(1, 1, 3, 3), grid=grid)[0, 0] > 0
    x[0, 3, marked[0, 0] > 0] = bad
    out = sphere_conv2d(x.to(conv_device), weight.to(conv_device), grid=grid).cpu()
    tolerance = conv_tolerance(conv_device, torch.float32)
    assert_matches(out[..., ~reached], clean[..., ~reached], tolerance)
    assert not (out[..., reached].abs() < 1e20).any()


def test_weights_changed_in_place_are_used(conv_device):
    x, weight = torch.randn(1, 32, POLAR_BLOCK.npix), torch.randn(32, 32, 3, 3)
    x, weight = x.to(conv_device), weight.to(conv_device)
    first = sphere_conv2d(x, weight, grid=POLAR_BLOCK)
    weight.data.mul_(2)
    assert torch.equal(sphere_conv2d(x, weight, grid=POLAR_BLOCK), 2 * first)


def test_autocast_keeps_float32_weights(conv_device):
    x = torch.randn(1, 8, POLAR_BLOCK.npix).bfloat16()

    def mixed(x, weight, bias):
        with torch.autocast(conv_device.type, torch.bfloat16):
            return sphere_conv2d(x, weight, bias, grid=POLAR_BLOCK)

    assert_matches_with_gradients(
        mixed,
        lambda *tensors: reference.sphere_conv2d(*tensors, grid=POLAR_BLOCK),
        [x, torch.randn(8, 8, 3, 3), torch.randn(8)],
        conv_device,
        1e-2,
    )


def test_sliced_and_expanded_arguments(conv_device):
    grid = POLAR_BLOCK
    wide = torch.randn(1, grid.npix, 21, device=conv_device).half().mT
    x, residual = wide[:, 1:9].expand(2, -1, -1), wide[:, 3:19].expand(2, -1, -1)
    weight = torch.randn(3, 3, 8, 32, device=conv_device).half().permute(3, 2, 0, 1)[::2]
    expected = reference.sphere_conv2d(x.double(), weight.double(), grid=grid) + residual
    assert_matches(sphere_conv2d(x, weight, grid=grid, residual=residual), expected, 2e-3)


@pytest.mark.slow_to_emulate
def test_gradients_are_deterministic(conv_device):
    x = torch.randn(2, 40, 12 * 32**2, device=conv_device).bfloat16().requires_grad_()
    weight = torch.randn(40, 40, 3, 3, device=conv_device).bfloat16().requires_grad_()
    grad = torch.randn_like(x)
    runs = [torch.autograd.grad(sphere_conv2d(x, weight), (x, weight), grad) for _ in range(3)]
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(run, runs[0], strict=True))


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("stride", [1, 2])
def test_gradcheck(device, stride):
    shapes = (1, 2, 48), (2, 2, 3, 3), (2,)
    inputs = [
        torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes
    ]
    assert torch.autograd.gradcheck(lambda *t: sphere_conv2d(*t, stride), inputs)
    assert torch.autograd.gradgradcheck(lambda *t: sphere_conv2d(*t, stride), inputs)
