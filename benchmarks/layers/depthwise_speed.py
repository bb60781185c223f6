"""Times depthwise layers, pooling and bilinear upsampling beside torch's on padded faces."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from conv_speed import TOLERANCES, forward_only, require_close
from rivals.convolutions import PadConv, _haloed
from timing import race
from torch import Tensor
from torch.nn import functional as planar

from oslo_ext import Grid, functional


class Layer(NamedTuple):
    kind: str
    nside: int
    channels: int
    size: int = 3
    stride: int = 1
    gpu_batch: int = 8

    def shrunk(self, factor: int) -> "Layer":
        return self._replace(nside=max(self.nside // factor, 4))

    def __str__(self) -> str:
        window = "" if self.kind == "bilinear" else f" {self.size}x{self.size}"
        window += ", stride 2" if self.stride == 2 else ""
        return f"{self.kind}{window}, nside {self.nside}, {self.channels}"


DEPTHWISE = [
    Layer("depthwise", 64, 96, 3),
    Layer("depthwise", 64, 96, 7),  # ConvNeXt's first and last stages
    Layer("depthwise", 8, 768, 7),
    Layer("depthwise", 256, 32, 3, gpu_batch=2),  # EfficientNet's
    Layer("depthwise", 64, 144, 5, 2),
    Layer("depthwise", 16, 672, 5),
]
POOLING = [
    Layer("max", 128, 64, 3, 2),  # ResNet's
    Layer("mean", 128, 64, 3, 2),
    Layer("bilinear", 64, 64),
]


def ours(layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
    if layer.kind == "depthwise":
        return functional.sphere_conv2d(x, weight, None, layer.stride, groups=layer.channels)
    if layer.kind == "bilinear":
        return functional.sphere_upsample(x, mode="bilinear")
    pool = functional.sphere_max_pool2d if layer.kind == "max" else functional.sphere_avg_pool2d
    return pool(x, kernel_size=layer.size, stride=layer.stride)


def padded(layer: Layer, way: PadConv, faces: Tensor, weight: Tensor) -> Tensor:
    """Its pooling and upsampling count a missing corner as zero."""
    if layer.kind == "depthwise":
        return way.conv(faces, weight, layer.stride)
    side = layer.nside + 2 * way.width
    flat = faces.permute(0, 2, 3, 1).reshape(-1, 12 * layer.nside**2, layer.channels)
    faces = _haloed(flat, *way.halos[layer.nside]).view(-1, side, side, layer.channels)
    faces = faces.permute(0, 3, 1, 2)
    if layer.kind == "bilinear":
        return planar.interpolate(faces, None, 2, "bilinear")[..., 2:-2, 2:-2]
    pool = planar.max_pool2d if layer.kind == "max" else planar.avg_pool2d
    return pool(faces, layer.size, layer.stride)


def with_backward(
    forward: Callable[..., Tensor], x: Tensor, weight: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    return torch.autograd.grad(forward(x, weight), (x, weight), grad, allow_unused=True)


def rows(
    layer: Layer, batch: int, device: torch.device, dtype: str, rounds: int, compiled: bool
) -> Iterator[dict[str, Any]]:
    """With `compiled`, the rival also runs under torch.compile. "copy" clones the input."""
    like = {"device": device, "dtype": getattr(torch, dtype)}
    grid = Grid(layer.nside)
    way = PadConv(grid, device, width=layer.size // 2)
    x = torch.randn(batch, grid.npix, layer.channels, **like).mT.requires_grad_()
    weight = torch.randn(layer.channels, 1, layer.size, layer.size, **like).requires_grad_()
    out = forward_only(ours, layer, x, weight)
    grad, theirs = torch.randn_like(out), partial(padded, layer, way)
    faces = way.load(x.detach()).requires_grad_(), weight, way.load(grad)
    ways = {"ours": (partial(ours, layer), x, weight, grad), "pad+torch": (theirs, *faces)}
    if compiled:
        torch.compiler.reset()  # each shape compiles anew, of which dynamo allows only a few
        ways["compiled pad+torch"] = torch.compile(theirs, dynamic=False), *faces

    forward = {name: partial(forward_only, *call[:3]) for name, call in ways.items()}
    both = {name: partial(with_backward, *call) for name, call in ways.items()}
    if layer.kind == "depthwise":
        grad_x, grad_weight = both["pad+torch"]()
        expected = way.unload(forward["pad+torch"]()), way.unload(grad_x), grad_weight
        for one, other in zip((out, *both["ours"]()), expected, strict=True):
            require_close(str(layer), one, other, TOLERANCES[dtype])
    forward["copy"] = x.detach().clone
    for name, works in ("forward", forward), ("with backward", both):
        yield {
            "case": f"{layer}, batch {batch}, {name}",
            "ms": race(works, device, rounds, burst_ms=4),
        }


def gpu_rows(device: torch.device, shrink: int) -> Iterator[dict[str, Any]]:
    for layer in DEPTHWISE + POOLING:
        batch, compiled = max(layer.gpu_batch // shrink, 1), layer in DEPTHWISE[:3]
        yield from rows(layer.shrunk(shrink), batch, torch.device(device), "bfloat16", 3, compiled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=TOLERANCES)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="also time the rival compiled")
    parser.add_argument("--shrink", type=int, default=1, help="divides nside")
    args = parser.parse_args()

    torch.manual_seed(0)
    print(f"{args.dtype} on {args.device}, {torch.get_num_threads()} threads; ms, and times ours")
    for layer in DEPTHWISE + POOLING:
        for row in rows(
            layer.shrunk(args.shrink),
            args.batch,
            torch.device(args.device),
            args.dtype,
            args.rounds,
            args.compile,
        ):
            own = row["ms"].pop("ours")
            others = (f"{name} {ms:7.2f} {ms / own:5.2f}x" for name, ms in row["ms"].items())
            print(f"{row['case']:64}ours {own:7.2f}", *others, sep="   ")


if __name__ == "__main__":
    main()
