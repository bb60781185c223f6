"""Times SphereConv2d beside the other ways to convolve on HEALPix, after checking that they agree.

GFLOP/s counts the multiplications and additions of the plain sum, however few a kernel needs.
To hold both sides to AVX2: OSLO_EXT_ISA=avx2 ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2
"""

import argparse
import ctypes
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rivals.convolutions import Gather, PadConv, Planar
from timing import Work, race
from torch import Tensor

from oslo_ext import Grid, SphereConv2d

LAYERS = {
    "3x3": ["128,64", "64,128", "32,256", "16,512"],
    "dilated": [  # DLWP's
        "32,136,outs=272,dilation=2",
        "32,272,dilation=2",
        "16,68,outs=136,dilation=4",
        "16,136,dilation=4",
    ],
    "wide": ["64,64,size=5", "64,64,size=7"],
    "grouped": ["64,64,groups=4", "32,256,groups=8"],
}
GPU_SHAPES = (*LAYERS["dilated"][1::2], *LAYERS["wide"])
BASELINES = ("gather", "pad+conv", "planar")
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "bfloat16": 3e-2, "float16": 4e-3}


class Shape(NamedTuple):
    nside: int
    ins: int
    outs: int
    size: int = 3
    dilation: int = 1
    groups: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """Such as "32,136,outs=272,dilation=2"."""
        nside, channels, *rest = text.split(",")
        named = {name: int(value) for name, value in (item.split("=") for item in rest)}
        return cls(int(nside), int(channels), **{"outs": int(channels)} | named)

    def __str__(self) -> str:
        extras = [
            f"{name} {n}" for name, n in zip(self._fields[4:], self[4:], strict=True) if n > 1
        ]
        head = f"nside {self.nside}, {self.ins} to {self.outs}, {self.size}x{self.size}"
        return ", ".join([head, *extras])


def require_close(name: str, ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    if not error <= tolerance:
        raise SystemExit(f"{name} differs from ours by {error:.1e} of the largest value")


def added_peak_megabytes(work: Work, device: torch.device | str = "cpu") -> float:
    """How far one call raises the memory in use."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - held) / 2**20
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = Path("/proc/self/status").read_text()
    work()
    after = Path("/proc/self/status").read_text()
    first, last = (int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in (before, after))
    return (last - first) / 1024


def forward_only(forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    with torch.no_grad():
        return forward(*inputs)


def with_backward(
    forward: Callable[..., Tensor], x: Tensor, weight: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    return torch.autograd.grad(forward(x, weight), (x, weight), grad)


def rivals(
    shape: Shape, batch: int, device: torch.device, dtype: str, baselines: list[str]
) -> tuple[dict[str, Work], dict[str, Work]]:
    """Each way's forward pass, and its forward and backward passes."""
    like = {"device": device, "dtype": getattr(torch, dtype)}
    tolerance = max(TOLERANCES[dtype], 4e-3 * (device.type != "cpu"))  # TF32
    nside, ins, outs, size, dilation, groups = shape
    grid = Grid(nside)
    layer = SphereConv2d(ins, outs, size, dilation=dilation, groups=groups, bias=False, **like)
    x, grad = (torch.randn(batch, grid.npix, channels, **like).mT for channels in (ins, outs))
    x.requires_grad_()
    forward = {"ours": partial(forward_only, layer, x)}
    both = {"ours": partial(with_backward, lambda x, _: layer(x), x, layer.weight, grad)}
    out, (grad_x, grad_weight) = forward["ours"](), both["ours"]()

    weight = layer.weight.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    for name in baselines:
        if name == "gather":
            way = Gather(grid, device)
            conv = way.conv
        else:
            halo = layer.padding[0]
            way = Planar(grid, device) if name == "planar" else PadConv(grid, device, width=halo)
            conv = partial(way.conv, dilation=dilation)
        if name == "compiled pad+conv":
            torch._dynamo.config.recompile_limit = 64  # two graphs for each shape
            conv = torch.compile(conv, dynamic=False)
        loaded = way.load(x.detach()).requires_grad_()
        forward[name] = partial(forward_only, conv, loaded, weight)
        both[name] = partial(with_backward, conv, loaded, weight, way.load(grad))
        if name != "planar":
            their_x, their_weight = both[name]()
            require_close(name, out, way.unload(forward[name]()), tolerance)
            require_close(f"{name}'s input gradient", grad_x, way.unload(their_x), tolerance)
            require_close(f"{name}'s weight gradient", grad_weight, their_weight, tolerance)
    return forward, both


def captured(work: Work) -> Work:
    """`work` as a CUDA graph, which leaves out the host's time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def gpu_rows(
    device: torch.device | str, shrink: int, shapes: Sequence[str] = GPU_SHAPES
) -> Iterator[dict[str, Any]]:
    """In bfloat16, with DLWP's batch."""
    device, cases = torch.device(device), {}
    for shape in map(Shape.parse, shapes):
        shape = shape._replace(nside=max(shape.nside // shrink, 4))
        ways = ["pad+conv", "compiled pad+conv"]
        forward, both = rivals(shape, max(8 // shrink, 1), device, "bfloat16", ways)
        cases |= {f"{shape}, forward": forward, f"{shape}, with backward": both}
    for case, works in cases.items():
        yield {"case": case, "ms": race(works, device, 3, 10)}
    for case, works in cases.items() if device.type == "cuda" else ():
        graphs = {name: captured(work) for name, work in works.items()}
        yield {"case": f"{case}, as a CUDA graph", "ms": race(graphs, device, 3, 10)}


def print_table(title: str, rows: list[tuple[str, float, dict[str, float]]]) -> None:
    """A row is a label, its GFLOP and each way's time."""
    others = [name for name in rows[0][2] if name != "ours"]
    head = [*others, "ours", "GFLOP/s", *(f"x {name}" for name in others)]
    print(f"\n{title + ', ms':40}" + "".join(f"{name:>11}" for name in head))
    for label, gflop, times in rows:
        cells = [*(times[name] for name in others), times["ours"], gflop / times["ours"] * 1e3]
        cells += [times[name] / times["ours"] for name in others]
        print(f"{label:40}" + "".join(f"{cell:11.{2 * (cell < 1000)}f}" for cell in cells))
    means = [statistics.geometric_mean(t[name] / t["ours"] for *_, t in rows) for name in others]
    print(
        "geometric mean".ljust(40 + 11 * (len(others) + 2)) + "".join(f"{m:11.2f}" for m in means)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=TOLERANCES)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--layers", nargs="+", default=["3x3"], choices=LAYERS)
    parser.add_argument(
        "--shapes",
        nargs="+",
        metavar="NSIDE,CHANNELS[,NAME=N...]",
        help="in place of --layers; the names are outs, size, dilation and groups",
    )
    parser.add_argument("--baselines", nargs="*", default=list(BASELINES), choices=BASELINES)
    args = parser.parse_args()
    texts = args.shapes or [text for kind in args.layers for text in LAYERS[kind]]
    shapes = [Shape.parse(text) for text in texts]
    plain = all((shape.size, shape.dilation, shape.groups) == (3, 1, 1) for shape in shapes)
    baselines = [name for name in args.baselines if plain or name != "gather"]

    torch.manual_seed(0)
    print(f"{args.dtype} on {args.device}, batch {args.batch}, {torch.get_num_threads()} threads")
    forward_rows, both_rows = [], []
    for shape in shapes:
        label, weights = str(shape), shape.size**2 * shape.ins * shape.outs // shape.groups
        gflop = 2 * weights * 12 * shape.nside**2 * args.batch / 1e9
        forward, both = rivals(shape, args.batch, torch.device(args.device), args.dtype, baselines)
        forward_rows.append((label, gflop, race(forward, args.device, args.rounds)))
        both_rows.append((label, 3 * gflop, race(both, args.device, args.rounds)))
    print_table("forward", forward_rows)
    print_table("with backward", both_rows)


if __name__ == "__main__":
    main()
