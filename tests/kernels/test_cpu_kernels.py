"""What only the CPU kernels have: a choice by shape, schedules by thread count, and copies."""

import random
from pathlib import Path

import healpy
import pytest
import torch
from checks import DTYPES, TOLERANCE, assert_matches, assert_matches_with_gradients, ragged

from oslo_ext import Grid, functional, reference, reorder
from oslo_ext.ops import native
from oslo_ext.ops.conv.kernel_choice import CPU_KERNELS, conv_kernel
from oslo_ext.ops.layout import pixel_major
from oslo_ext.ops.recycling import recycled_signals

# Whole tiles, as thin layers need, across a pole; and the same with holes.
BLOCK = Grid.block(64, 0, range(48, 80), range(32, 96))
HOLED = Grid(64, "xy", BLOCK.pixels[torch.arange(BLOCK.npix) % 37 > 0])


@pytest.fixture(params=native.instruction_sets(), autouse=True)
def every_instruction_set(request):
    threads = torch.get_num_threads()
    with native.instruction_set(request.param):
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def choices(monkeypatch):
    """The kernel of each convolution and weight gradient, and whether it multiplied pairs."""
    seen, launch = [], native.launch

    def recording(op, *args):
        launch(op, *args)
        if op.startswith("conv"):
            seen.append(native.module.last_cpu_choice()[:2])

    monkeypatch.setattr(native, "launch", recording)
    return seen


def check_conv(grid, ins, outs, size=3, stride=1, batch=1, dtype=torch.float32):
    target = grid.coarser() if stride == 2 else grid
    shapes = (batch, ins, grid.npix), (outs, ins, size, size), (outs,), (batch, outs, target.npix)
    assert_matches_with_gradients(
        lambda x, w, b, r: functional.sphere_conv2d(x, w, b, stride, grid, residual=r),
        lambda x, w, b, r: reference.sphere_conv2d(x, w, b, stride, grid) + r,
        [torch.randn(shape).to(dtype) for shape in shapes],
        "cpu",
        TOLERANCE[dtype],
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_layers(seed):
    rng = random.Random(seed)
    torch.set_num_threads(rng.choice([1, 2, 3, 5]))
    size, stride = rng.choice([(3, 1), (3, 1), (3, 2), (2, 2), (1, 1), (1, 2)])
    ins, outs = rng.choices([1, 2, 3, 4, 7, 16, 17, 33, 70], k=2)
    grid = rng.choice([BLOCK, BLOCK, HOLED, Grid(2), Grid(6, "ring"), ragged(8)])
    with conv_kernel(CPU_KERNELS[seed % 4]):
        check_conv(grid, ins, outs, size, stride, rng.choice([1, 2]), rng.choice(DTYPES))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(("ins", "outs"), [(1, 35), (35, 3), (2, 2)])
def test_thin_layers(ins, outs, dtype, choices):
    with conv_kernel("thin"):
        check_conv(HOLED, ins, outs, dtype=dtype)
    assert choices == [("thin", False)] * 3


@pytest.mark.parametrize("kernel", ["direct", "winograd"])
def test_more_threads_than_groups_of_patches(kernel):
    torch.set_num_threads(6)
    with conv_kernel(kernel):
        check_conv(Grid(4), 136, 200)


@pytest.mark.parametrize("kernel", ["direct", "winograd"])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 2), (1, 1)])
def test_channels_last_weights(size, stride, kernel):
    weight = torch.randn(37, size, size, 70).permute(0, 3, 1, 2)
    with conv_kernel(kernel):
        assert_matches_with_gradients(
            lambda x, w: functional.sphere_conv2d(x, w, stride=stride),
            lambda x, w: reference.sphere_conv2d(x, w, stride=stride),
            [torch.randn(1, 70, 192), weight],
            "cpu",
            1e-4,
        )


@pytest.mark.parametrize(
    ("kernel", "channels", "size"), [("winograd", 32, 3), ("thin", 2, 3), ("direct", 32, 1)]
)
def test_each_kernel_is_chosen_where_it_wins(kernel, channels, size, choices):
    check_conv(BLOCK, channels, channels, size)
    assert choices == [(kernel, False)] * 3


@pytest.mark.parametrize("channels", [2, 32])
@pytest.mark.parametrize("bad", [torch.nan, healpy.UNSEEN])
def test_a_bad_pixel_reaches_only_its_taps_of_the_weight_gradient(bad, channels):
    x, grad = torch.randn(2, 1, channels, BLOCK.npix)
    weight = torch.zeros(channels, channels, 3, 3, dtype=torch.float64, requires_grad=True)
    (clean,) = torch.autograd.grad(
        reference.sphere_conv2d(x.double(), weight, grid=BLOCK), weight, grad.double()
    )
    x[0, 1, 5] = bad  # in the block's first row, so that no pixel reads it at dy = 1
    out = functional.sphere_conv2d(x, weight.float(), grid=BLOCK)
    (actual,) = torch.autograd.grad(out, weight, grad)
    assert not (actual[:, 1, :2].abs() < 1e20).any()
    actual[:, 1, :2] = clean[:, 1, :2]
    assert_matches(actual, clean, 1e-4)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 2), (1, 1)])
@pytest.mark.parametrize(("ins", "outs"), [(34, 40), (18, 17), (33, 64)])
def test_bfloat16_in_pairs_of_channels_and_of_pixels(ins, outs, size, stride, choices):
    with conv_kernel("direct"):
        check_conv(ragged(8), ins, outs, size, stride, dtype=torch.bfloat16)
    processor = Path("/proc/cpuinfo").read_text()
    can = (
        native.cpu_backend == "avx512"
        and "AuthenticAMD" in processor
        and "avx512_bf16" in processor
    )
    # Forward pairs its inputs, the input gradient the outputs, and the weight gradient pixels.
    assert choices == [("direct", can and even) for even in (ins % 2 == 0, outs % 2 == 0, True)]


def test_a_pair_is_not_taken_for_a_denormal_float():
    x = torch.randn(1, 64, 48).bfloat16()
    x[:, 1::2] = 0
    torch.set_flush_denormal(True)
    try:
        out = functional.sphere_conv2d(x, torch.eye(64).bfloat16()[..., None, None])
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(out, x)


@pytest.mark.parametrize("seed", range(40))
def test_few_channels_are_pooled_and_shuffled_many_pixels_at_a_time(seed):
    rng = random.Random(seed)
    torch.set_num_threads(rng.choice([1, 3]))
    name = ["avg_pool2d", "max_pool2d", "pixel_unshuffle", "pixel_shuffle", "upsample"][seed % 5]
    rectangle = Grid.block(64, 5, range(2, 44), range(4, 10))
    grid = rng.choice([Grid(16), Grid(38, "xy"), Grid(6, "xy"), Grid.patch(32, 8, 3), rectangle])
    channels, dtype = rng.choice([1, 2, 3, 4, 5, 8, 16]), rng.choice(DTYPES)
    npix = grid.coarser().npix if name in ("pixel_shuffle", "upsample") else grid.npix
    x = torch.randn(3, npix, channels * (4 if name == "pixel_shuffle" else 1)).to(dtype).mT
    assert_matches_with_gradients(
        lambda x: getattr(functional, f"sphere_{name}")(x, grid),
        lambda x: getattr(reference, f"sphere_{name}")(x, grid),
        [x],
        "cpu",
        TOLERANCE[dtype],
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pixel_major_keeps_every_value(dtype):
    torch.set_num_threads(3)
    for shape in (1, 3, 12), (3, 37, 1000), (2, 16, 1):
        x = torch.randn(shape[0], shape[1] + 1, shape[2] + 3).to(dtype)[:, 1:, 3:]
        assert torch.equal(pixel_major(x), x) and pixel_major(x).stride(1) == 1


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int64, torch.bool], ids=str)
def test_reorder_keeps_values_and_layout(dtype):
    rows = healpy.ring2nest(16, range(3072))
    for shape in (
        (3072,),
        (3072, 3),
        (2, 3072, 37),
        (3072, 2),
        (3072, 8),
        (3072, 13),
        (2, 2, 3072, 32),
        (0, 3072, 3),
    ):
        x = (torch.randn(shape) * 2).to(dtype)
        x = x.mT if x.dim() > 1 else x
        for signal in x, x.contiguous():
            out = reorder(signal, "nested", "ring")
            assert torch.equal(out, x[..., rows])
            assert out.stride() == signal.stride() or out.numel() == 0


def test_reorder_has_derivatives():
    x = torch.randn(2, 48, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: reorder(x, "xy", "ring"), [x], fast_mode=True)


def test_only_dead_signals_are_recycled():
    x = torch.randn(1, 12 * 32**2, 32).mT
    expected = functional.sphere_upsample(x)
    with recycled_signals():
        first = functional.sphere_upsample(x)
        address, part = first.data_ptr(), first[:, :2].detach()
        del first
        second = functional.sphere_upsample(-x)
        assert torch.equal(part, expected[:, :2])
        del part
        third = functional.sphere_upsample(2 * x)
        assert third.data_ptr() == address
    assert torch.equal(second, -expected) and torch.equal(third, 2 * expected)
