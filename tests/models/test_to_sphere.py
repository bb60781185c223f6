"""On a patch a moved network equals the planar one; what cannot move is refused by name."""

import copy
import io
import re

import pytest
import torch
from checks import assert_matches, assert_same_on_a_patch, ragged
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from oslo_ext import Grid, SphereConv2d, reference, to_sphere


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def after_a_convolution(step):
    step = step if isinstance(step, nn.Module) else Call(step)
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), step).double()


def tensorflow_padding(x, size, value=0.0):
    down, across = (max(size - (side % 2 or 2), 0) for side in x.shape[2:])
    margins = across // 2, across - across // 2, down // 2, down - down // 2
    return F.pad(x, margins, value=value)


def conv(*arguments, **options):
    return nn.Conv2d(16, 16, *arguments, **options)


def unpooled(x):
    y, indices = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    return F.max_unpool2d(y.detach(), indices, 3, 2, 1, output_size=x.shape) + x


def attention(x):
    tokens = x.flatten(2).mT[:, None]  # one head
    mixed = (tokens @ tokens.transpose(2, 3)).softmax(-1) @ tokens
    return mixed.transpose(2, 3).reshape(x.shape)


def response_norm(x):
    energy = x.permute(0, 2, 3, 1).norm(dim=(1, 2), keepdim=True)
    return x * (energy / energy.mean(-1, keepdim=True)).permute(0, 3, 1, 2)


MOVING = {
    "7x7 stride 2": conv(7, 2, 3),
    "1x1 stride 2": conv(1, 2),
    "patches": conv(4, 4),
    "overlapping patches": conv(7, 4, 2),
    "dilated groups": conv(3, padding="same", dilation=2, groups=2),
    "1x7": conv((1, 7), padding=(0, 3), groups=16),
    "dilated 3x1": conv((3, 1), padding=(2, 0), dilation=(2, 1)),
    "even, stride 1": nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), conv(2)),
    "padded apart": nn.Sequential(nn.ZeroPad2d(2), conv(5)),
    "padded on one side": nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), conv(3, 2)),
    "padded by size": nn.Sequential(Call(lambda x: tensorflow_padding(x, 5)), conv(5, 2)),
    "transposed 2x2": nn.ConvTranspose2d(16, 3, 2, 2),
    "transposed 3x3": nn.ConvTranspose2d(16, 3, 3, 2, 1, 1),
    "transposed 4x4": nn.ConvTranspose2d(16, 3, 4, 2, 1),
    "weight norm": nn.utils.parametrizations.weight_norm(conv(3, padding=1)),
    "F.conv2d": lambda x: F.conv2d(x, weight=x.new_ones(2, 16, 3, 3).cumsum(3), padding=1),
    "max 2": nn.MaxPool2d(2),
    "max 3": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max 3, ceil_mode": nn.MaxPool2d(3, 2, ceil_mode=True),
    "max by size": lambda x: torch.max_pool2d(tensorflow_padding(x, 3, -torch.inf), 3, 2),
    "unpooling": unpooled,
    "mean 3": nn.AvgPool2d(3, 1, 1),
    "mean 3, uncounted": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "mean 4": lambda x: F.avg_pool2d(x, 4, ceil_mode=True),
    "global mean": lambda x: x * F.avg_pool2d(x, x.shape[2:]) * F.adaptive_avg_pool2d(x, 1),
    "global max": lambda x: x * F.max_pool2d(x, x.size(3)) * x.amax((2, 3), keepdim=True),
    "adaptive": lambda x: F.adaptive_max_pool2d(x, F.max_pool2d(x, 4).shape[2:]),
    "nearest": nn.Upsample(scale_factor=2),
    "bilinear to a size": lambda x: F.interpolate(F.max_pool2d(x, 4), x.shape[2:], mode="bilinear"),
    "twice the size": lambda x: F.interpolate(x, [2 * side for side in x.shape[2:]]),
    "halved": lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear"),
    "quartered": lambda x: F.interpolate(x, scale_factor=0.25),
    "spread": lambda x: x + F.interpolate(x.mean((2, 3), True), x.shape[2:], mode="bilinear"),
    "to one pixel and back": lambda x: F.interpolate(F.max_pool2d(x, 8), scale_factor=8) + x,
    "shuffle 2": nn.PixelShuffle(2),
    "shuffle 4": nn.PixelShuffle(4),
    "unshuffle 4": nn.PixelUnshuffle(4),
    "channels": lambda x: torch.cat(x.flip(1).chunk(2, 1)[::-1], 1)[:, 1:, :, :].softmax(1),
    "nothing to pad": lambda x: F.pad(x, (0, 0, 0, 0, 1, 1))[..., : x.shape[2], : x.shape[3]],
    "attention": attention,
    "response norm": response_norm,
}


@pytest.mark.parametrize("name", MOVING)
def test_each_step_equals_the_planar_one_on_a_patch(name):
    assert_same_on_a_patch(after_a_convolution(MOVING[name]), 8, 1e-10)


class Pointwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.grouped = nn.Conv2d(3, 32, 1), nn.Conv2d(32, 32, 1, groups=2)
        self.conv, self.linear = nn.Conv2d(32, 16, 1), nn.Linear(16, 5)

    def forward(self, x):
        x = self.conv(self.grouped(self.head(x))).permute(0, 2, 3, 1)
        return self.linear(x).relu_().permute(0, 3, 1, 2)


def test_large_pointwise_layers_run_on_our_kernels():
    assert_same_on_a_patch(Pointwise(), 32, 1e-5)
    with FlopCounterMode(display=False) as counter:
        to_sphere(Pointwise())(torch.ones(1, 3, 1, 768))
    assert counter.get_flop_counts()["Global"][torch.ops.oslo_ext.conv] == 2 * 768 * 16 * (32 + 5)


def depth_to_space(x):
    batch, _, height, width = x.shape
    children = x.reshape(batch, -1, 2, 2, height, width).permute(0, 1, 4, 2, 5, 3)
    return children.reshape(batch, -1, 2 * height, 2 * width)


REFUSED = [
    (conv(3), "conv2d in 1 (Conv2d): a window of 3 at stride 1 with padding (0, 0)"),
    (conv(3, 3), "stride 3 is not a power of two"),
    (conv(3, (1, 2), 1), "stride=(1, 2)"),
    (nn.ConvTranspose2d(16, 3, 3, 2), "use padding=1, output_padding=1"),
    (nn.MaxPool2d(3, 2), "max_pool2d in 1 (MaxPool2d)"),
    (nn.MaxPool2d(3, 2, 1, ceil_mode=True), "ceil_mode"),
    (nn.AvgPool2d(3, 2, ceil_mode=True), "off centre"),
    (nn.LPPool2d(2, 2), "lp_pool2d"),
    (nn.AdaptiveAvgPool2d(7), "adaptive_avg_pool2d"),
    (nn.AdaptiveAvgPool2d((1, None)), "adaptive_avg_pool2d"),
    (nn.UpsamplingBilinear2d(scale_factor=2), "align_corners"),
    (nn.Upsample(scale_factor=2, mode="bicubic"), "bicubic"),
    (nn.Upsample(scale_factor=3), "3.0 is not a power of two"),
    (nn.Upsample((16, 16)), "the size (16, 16)"),
    (nn.Unfold(1), "unfold"),
    (nn.Flatten(), "flatten in 1 (Flatten)"),
    (nn.ZeroPad2d(1), "pad(1, 1, 1, 1) before the end"),
    (nn.Sequential(nn.ZeroPad2d(1), nn.ReLU()), "pad before relu"),
    (lambda x: F.pad(x, (1, 1))[..., 1:], "before indexing"),
    (lambda x: F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, 4, 0, 6)), "pad in 1 (Call)"),
    (lambda x: x[:, :, ::2, ::2], "__getitem__"),
    (lambda x: x[..., 1:] - x[..., :-1], "__getitem__"),
    (lambda x: x.permute(0, 2, 3, 1)[:, :, ::2], "__getitem__"),
    (lambda x: x.roll((1, 1), (2, 3)), "roll"),
    (lambda x: x.flip(1, -1), "flip"),
    (lambda x: x.mean(3, keepdim=True), "mean"),
    (lambda x: torch.cumsum(x, dim=-1), "cumsum"),
    (lambda x: x.diff(), "diff"),
    (lambda x: x.softmax(2), "softmax"),
    (lambda x: torch.cat([x, x], 3), "cat"),
    (lambda x: x.split(4, -1), "split"),
    (lambda x: x.transpose(2, 3), "transpose"),
    (lambda x: torch.einsum("bchw,bchv->bhwv", x, x), "einsum"),
    (lambda x: torch.fft.rfft2(x), "rfft2"),
    (lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1)), "grid_sample"),
    (lambda x: F.conv3d(x[:, None], x.new_ones(1, 1, 3, 3, 3), padding=1), "conv3d"),
    (lambda x: torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing="ij"), "arange"),
    (lambda x: torch.ones_like(x[:, 0]).cumsum(1), "cumsum"),
    (lambda x: F.avg_pool1d(x.flatten(2), 4), "avg_pool1d"),
    (depth_to_space, "enlarges a signal"),
]


@pytest.mark.parametrize(("step", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_what_cannot_move_is_refused_by_name(step, message):
    with pytest.raises(ValueError, match=f"to_sphere cannot move.*{re.escape(message)}"):
        to_sphere(after_a_convolution(step))(torch.ones(2, 3, 1, 192).double())
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("shape", [(1, 3, 8, 8), (3, 3, 192), (1, 3, 1, 100), (1, 3, 2, 192)])
def test_other_inputs_are_refused(shape):
    with pytest.raises(ValueError, match=r"is not \(batch, channels, 1, pixels\) on the whole"):
        to_sphere(nn.Conv2d(3, 3, 3, padding=1))(torch.ones(shape))


@pytest.mark.parametrize("grid", [None, Grid(12, "ring"), ragged(8)], ids=str)
def test_it_is_the_spherical_layers_on_any_grid(grid):
    first, second = nn.Conv2d(2, 3, 5, 2, 2), nn.Conv2d(3, 2, 3, padding=1)
    model = nn.Sequential(first, second, nn.Upsample(scale_factor=2, mode="bilinear"))
    moved, grid = to_sphere(model, grid), grid or Grid(8)
    x = torch.randn(2, 2, grid.npix)
    y = reference.sphere_conv2d(x, first.weight, first.bias, 2, grid)
    y = reference.sphere_conv2d(y, second.weight, second.bias, 1, grid.coarser())
    expected = reference.sphere_upsample(y, grid, mode="bilinear")
    assert_matches(moved(x[:, :, None])[:, :, 0], expected, 1e-5)


def test_any_padding_becomes_true_neighbours_on_the_whole_sphere():
    layer, x = nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), torch.randn(1, 2, 1, 192)
    expected = reference.sphere_conv2d(x[:, :, 0], layer.weight, layer.bias)
    assert_matches(to_sphere(layer)(x)[:, :, 0], expected, 1e-5)
    with pytest.raises(ValueError, match="part of the sky pads with 0, not 'reflect'"):
        to_sphere(layer, Grid.patch(8, 4, 0))(x[..., :16])


def test_an_error_of_torchs_names_the_module():
    moved = to_sphere(after_a_convolution(lambda x: x.unflatten(2, (-1, 2))))
    with pytest.raises(RuntimeError, match=r"This arose in 1 \(Call\)"):
        moved(torch.ones(1, 3, 1, 48).double())


def test_grids_that_cannot_be_told_apart_are_refused():
    with pytest.raises(ValueError, match="2 pixels at nside 4 and also at nside 8"):
        to_sphere(nn.MaxPool2d(2), Grid(8, pixels=[0, 100]))(torch.ones(1, 1, 1, 2))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
        self.middle = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8))
        self.tail = nn.Conv2d(16, 3, 3, padding=1)

    def encode(self, x):
        skip = self.head(x)
        return skip, self.middle(F.max_pool2d(skip, 2))

    def forward(self, x):
        skip, x = self.encode(x)
        x = F.interpolate(x, size=skip.shape[-2:], mode="bilinear", align_corners=False)
        return self.tail(torch.cat([x, skip[:, :8]], dim=1))


def test_a_unet_on_a_patch():
    assert_same_on_a_patch(UNet().eval(), 16, 1e-4)


@pytest.mark.parametrize("grid", [Grid(4), Grid.patch(16, 8, 5)], ids=str)
def test_it_compiles_and_exports_whole(grid):
    moved, x = to_sphere(UNet(), grid), torch.randn(2, 3, 1, grid.npix)
    compiled = torch.compile(moved, fullgraph=True, backend="aot_eager")
    outs = compiled(x), moved(x)
    assert_matches(*outs, 1e-5)
    assert_matches(*(torch.autograd.grad(y, moved.head[0].weight, x)[0] for y in outs), 1e-4)
    assert_matches(torch.export.export(moved.eval(), (x,)).module()(x), moved(x), 1e-5)


def test_a_compiled_model_refuses_too():
    moved = to_sphere(after_a_convolution(lambda x: x.transpose(2, 3)))
    with pytest.raises(Exception, match="cannot move transpose"):
        torch.compile(moved, fullgraph=True, backend="eager")(torch.ones(1, 3, 1, 48).double())


def test_a_graph_break_changes_nothing():
    def halted(x):
        torch._dynamo.graph_break()
        return F.avg_pool2d(x, 3, 1, 1)

    moved, x = to_sphere(after_a_convolution(halted)), torch.randn(1, 3, 1, 48).double()
    assert torch.equal(torch.compile(moved, backend="eager")(x), moved(x))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_spherical_and_has_its_own_parameters(copied):
    planar, x = UNet().eval(), torch.randn(1, 3, 1, 64)
    moved = to_sphere(planar, Grid.patch(16, 8, 5))
    other, expected = copied(moved), moved(x)
    assert type(other) is UNet and list(other.state_dict()) == list(planar.state_dict())
    moved.tail.weight.data.zero_()
    assert torch.equal(other(x), expected)
    assert planar.tail.weight.any() and planar(torch.ones(1, 3, 4, 4)).shape == (1, 3, 4, 4)


def test_it_moves_again_to_another_grid_and_from_a_traced_graph():
    planar, x = UNet().eval(), torch.randn(1, 3, 1, 192)
    expected = to_sphere(planar)(x)
    assert torch.equal(to_sphere(to_sphere(planar, Grid.patch(16, 8, 5)))(x), expected)
    assert torch.equal(copy.deepcopy(to_sphere(torch.fx.symbolic_trace(planar)))(x), expected)


def test_submodules_other_methods_and_new_layers_are_spherical():
    moved, x = to_sphere(UNet().eval()), torch.randn(1, 3, 1, 192)
    skip, coarse = moved.encode(x)
    assert coarse.shape == (1, 8, 1, 48) and torch.equal(moved.head[:3](x), skip)
    expected, tail = moved(x), moved.tail
    for moved.tail in nn.Conv2d(16, 3, 3, padding=1), SphereConv2d(16, 3):
        moved.tail.load_state_dict(tail.state_dict())
        assert torch.equal(moved(x), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_on_the_sphere(reentrant):
    inner, x = to_sphere(UNet()), torch.randn(1, 3, 1, 192, requires_grad=True)
    (expected,) = torch.autograd.grad(inner(x).square().sum(), x)
    outer = to_sphere(Call(lambda x: checkpoint(inner, x, use_reentrant=reentrant)))
    outer(x).square().sum().backward()
    assert_matches(x.grad, expected, 1e-5)

    bare = Call(lambda x: checkpoint(F.avg_pool2d, x, 3, 1, 1, use_reentrant=reentrant))
    with pytest.raises(ValueError, match="call it from a method of a module"):
        to_sphere(bare)(x)
