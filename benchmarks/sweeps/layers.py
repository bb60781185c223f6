"""The sweep's cases for ops, layers and networks on the sphere."""

import math
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from conv_speed import TOLERANCES, Shape, forward_only, require_close, rivals, with_backward
from rivals.convolutions import PadConv, Planar, drunet
from timing import Case, Work
from torch import Tensor, nn
from torch.nn.functional import conv_transpose2d

import oslo_ext
from oslo_ext import Grid, SphereDRUNet, functional, reorder

CHANNELS = (1, 3, 4, 8, 16, 24, 32, 64, 100, 128, 256, 512, 1024)
# Kernel size, stride, and whether it is transposed. Repeats make the common layer likelier.
LAYERS = [(3, 1, False)] * 5 + [(3, 2, False), (2, 2, False), (2, 2, True), (1, 1, False)]
COPIES = (
    "avg_pool2d",
    "max_pool2d",
    "pixel_unshuffle",
    "pixel_shuffle",
    "upsample",
    "reorder",
    "pad",
)
MODULES = (
    "Conv2d",
    "MultiHopConv2d",
    "SubpixelConv2d",
    "AvgPool2d",
    "MaxPool2d",
    "PixelShuffle",
    "PixelUnshuffle",
    "Upsample",
)
NETWORKS = {"paper": (3,), "compact": (3, (32, 64, 128, 256), (1, 2, 2, 1), 2)}
MOST_ELEMENTS, MOST_MULTIPLICATIONS = 2**25, 2**33


def signal(batch: int, channels: int, npix: int, dtype: str = "float32") -> Tensor:
    return torch.randn(batch, npix, channels, dtype=getattr(torch, dtype)).mT


def draw_size(rng: random.Random, channels: int, multiplications: int) -> tuple[int, int]:
    """An nside and a batch that keep a case short."""
    while True:
        nside, batch = 2 ** rng.randrange(11), rng.choice((1, 1, 1, 2, 8, 64))
        pixels = 12 * nside**2 * batch
        if pixels * channels <= MOST_ELEMENTS and pixels * multiplications <= MOST_MULTIPLICATIONS:
            return nside, batch


def conv_case(rng: random.Random) -> Case:
    size, stride, transposed = rng.choice(LAYERS)
    ins = rng.choice(CHANNELS)
    outs = rng.choice((ins, rng.choice(CHANNELS)))
    nside, batch = draw_size(rng, max(ins, outs), ins * outs * size**2 // stride**2)
    nside = max(nside, stride)
    kind = rng.choice(("nested", "nested", "ring", "xy", "patch"))
    dtype = rng.choice(("float32", "float32", "float32", "bfloat16"))
    backward, contiguous = rng.random() < 0.4, rng.random() < 0.2

    grid = Grid.patch(4 * nside, nside, 5) if kind == "patch" else Grid(nside, kind)
    way = Planar(grid, "cpu") if kind == "patch" else PadConv(grid, "cpu")
    x = signal(batch, ins, grid.npix // (4 if transposed else 1), dtype)
    shape = (ins, outs) if transposed else (outs, ins)
    weight = (torch.randn(*shape, size, size) / math.sqrt(ins)).to(x.dtype)
    their_x, their_weight = way.load(x), weight.contiguous(memory_format=torch.channels_last)
    if contiguous:
        x, their_x = x.contiguous(), their_x.contiguous()
    function = functional.sphere_conv_transpose2d if transposed else functional.sphere_conv2d
    ours = partial(function, stride=stride, grid=grid)

    def theirs(x: Tensor, weight: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return conv_transpose2d(x, weight, stride=2) if transposed else way.conv(x, weight, stride)

    name = f"{size}x{size}/{stride}{' transposed' * transposed} {ins}->{outs}, nside {nside} {kind}"
    name += f", batch {batch}, {dtype}{', contiguous' * contiguous}{', backward' * backward}"
    out, their_out = ours(x, weight), theirs(their_x, their_weight)
    require_close(name, out, way.unload(their_out), TOLERANCES[dtype])
    sides = (ours, x, weight, out), (theirs, their_x, their_weight, their_out)
    if not backward:
        return Case(name, *(partial(forward_only, *side[:3]) for side in sides))
    for side in sides:
        side[1].requires_grad_(), side[2].requires_grad_()
    return Case(name, *(partial(with_backward, *side) for side in sides))


def window_case(rng: random.Random) -> Case:
    size, dilation = rng.choice(((3, 1), (3, 2), (3, 3), (3, 4), (5, 1), (5, 2), (7, 1)))
    channels = rng.choice(CHANNELS[3:])
    groups = rng.choice((1, 1, 2, 4, channels)[2 * ((size, dilation) == (3, 1)) :])
    nside, batch = draw_size(rng, 16 * channels, (size * channels) ** 2 // groups)
    shape = Shape(max(nside, 4), channels, channels, size, dilation, groups)
    backward = rng.random() < 0.4
    works = rivals(shape, batch, torch.device("cpu"), "float32", ["pad+conv"])[backward]
    return Case(f"{shape}, batch {batch}{', backward' * backward}", *works.values())


def small_calls(channels: int) -> tuple[dict[str, Work], dict[str, Work]]:
    """Each layer's forward pass, and its forward and backward passes."""
    planar = partial(nn.Conv2d, channels, channels, 3, padding=1)
    fast = {"memory_format": torch.channels_last}
    layers = {
        "ours": (oslo_ext.SphereConv2d(channels, channels), signal(1, channels, 48)),
        "faces": (planar().to(**fast), torch.randn(12, channels, 2, 2).to(**fast)),
        "image": (planar(), torch.randn(1, channels, 6, 8)),
    }

    def step(layer: nn.Module, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(x), (x, layer.weight, layer.bias), grad)

    forward = {name: partial(forward_only, *call) for name, call in layers.items()}
    both = {
        name: partial(step, layer, x.clone().requires_grad_(), x)
        for name, (layer, x) in layers.items()
    }
    return forward, both


def plain_copy(data: Tensor) -> Tensor:
    """Into fresh memory from NumPy, which asks for huge pages as we do. `clone` is often slower."""
    return torch.from_numpy(np.empty(len(data), np.uint8)).copy_(data)


def copy_case(rng: random.Random) -> Case:
    op, channels = rng.choice(COPIES), rng.choice(CHANNELS)
    dtype, order = rng.choice(("float32", "float32", "bfloat16")), rng.choice(("nested", "xy"))
    nside, batch = draw_size(rng, channels, 0)
    grid = Grid(max(nside, 2), order)
    npix = grid.npix // (4 if op in ("pixel_shuffle", "upsample") else 1)
    x = signal(batch, channels * (4 if op == "pixel_shuffle" else 1), npix, dtype)
    if op == "reorder":
        ours = partial(forward_only, reorder, x, order, "ring")
    elif op == "pad":
        ours = partial(forward_only, functional.sphere_pad, x, 1, grid)
    else:
        ours = partial(forward_only, getattr(functional, f"sphere_{op}"), x, grid)
    as_many = torch.ones((x.nbytes + ours().nbytes) // 2, dtype=torch.uint8)
    name = f"{op} {channels}, nside {grid.nside} {order}, batch {batch}, {dtype}"
    return Case(name, ours, partial(plain_copy, as_many))


def layer_case(rng: random.Random) -> Case:
    """A module's forward pass. Convolutions meet pad+conv, and the rest torch on bare faces."""
    name, channels = rng.choice(MODULES), rng.choice(CHANNELS)
    nside, batch = draw_size(rng, 4 * channels, 36 * channels**2)
    grid = Grid(max(nside, 2))
    way, layer = PadConv(grid, "cpu"), getattr(oslo_ext, f"Sphere{name}")
    layer = layer(channels, channels, 3, bias=False) if "Conv" in name else layer()
    weights = [one.contiguous(memory_format=torch.channels_last) for one in layer.parameters()]

    def hops(x: Tensor) -> Tensor:
        total = x = way.conv(x, weights[0])
        for weight in weights[1:]:
            total = total + (x := way.conv(x, weight))
        return total

    theirs = {
        "Conv2d": hops,
        "MultiHopConv2d": hops,
        "SubpixelConv2d": lambda x: way.shuffle(way.conv(x, weights[0])),
        "AvgPool2d": nn.AvgPool2d(2),
        "MaxPool2d": nn.MaxPool2d(2),
        "PixelShuffle": way.shuffle,
        "PixelUnshuffle": nn.PixelUnshuffle(2),
        "Upsample": nn.Upsample(scale_factor=2),
    }[name]
    x = signal(batch, channels * (4 if name == "PixelShuffle" else 1), grid.npix)
    case = Case(
        f"Sphere{name} {channels}, nside {grid.nside}, batch {batch}",
        partial(forward_only, layer, x),
        partial(forward_only, theirs, way.load(x)),
    )
    require_close(case.name, case.ours(), way.unload(case.theirs()), TOLERANCES["float32"])
    return case


def network_case(name: str, nside: int, training: bool) -> Case:
    torch.manual_seed(0)
    model, grid = SphereDRUNet(*NETWORKS[name]), Grid(nside)
    their_model = SphereDRUNet(*NETWORKS[name]).to(memory_format=torch.channels_last)
    their_model.load_state_dict(model.state_dict())
    way, x = PadConv(grid, "cpu", scales=4), signal(1, 3, grid.npix)
    loaded = way.load(torch.cat([x, torch.full_like(x[:, :1], 0.1)], 1))

    def step(network: SphereDRUNet, forward: Callable[[], Tensor]) -> Tensor:
        with torch.set_grad_enabled(training):
            out = forward()
        if training:
            torch.autograd.grad(out.square().mean(), list(network.parameters()))
        return out

    return Case(
        f"{name} network, nside {nside}, {'forward and backward' if training else 'inference'}",
        partial(step, model, partial(model, x, 0.1)),
        partial(step, their_model, partial(drunet, way, their_model, loaded)),
    )
