"""Times SphereConv2d beside the other ways to convolve on HEALPix, after checking that they agree.

GFLOP/s counts the multiplications and additions of equation 1, however few a kernel needs.
To hold both sides to AVX2: OSLO_EXT_ISA=avx2 ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from baselines import Gather, PadConv, Planar
from timing import Work, race
from torch import Tensor

from oslo_ext import Grid, SphereConv2d

SHAPES = ("128,64", "64,128", "32,256", "16,512")
BASELINES = {"gather": Gather, "pad+conv": PadConv, "planar": Planar}
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "bfloat16": 3e-2, "float16": 4e-3}


def require_close(name: str, ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    if not error <= tolerance:
        raise SystemExit(f"{name} differs from ours by {error:.1e} of the largest value")


def forward_only(forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    with torch.no_grad():
        return forward(*inputs)


def with_backward(
    forward: Callable[..., Tensor], x: Tensor, weight: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    return torch.autograd.grad(forward(x, weight), (x, weight), grad)


def rivals(
    nside: int, channels: int, args: argparse.Namespace
) -> tuple[dict[str, Work], dict[str, Work]]:
    """Each way's forward pass, and its forward and backward passes."""
    like = {"device": args.device, "dtype": getattr(torch, args.dtype)}
    tolerance = max(TOLERANCES[args.dtype], 4e-3 * (args.device != "cpu"))  # TF32
    grid, layer = Grid(nside), SphereConv2d(channels, channels, bias=False, **like)
    x, grad = (torch.randn(args.batch, grid.npix, channels, **like).mT for _ in range(2))
    x.requires_grad_()
    forward = {"ours": partial(forward_only, layer, x)}
    both = {"ours": partial(with_backward, lambda x, _: layer(x), x, layer.weight, grad)}
    out, (grad_x, grad_weight) = forward["ours"](), both["ours"]()

    weight = layer.weight.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    for name in args.baselines:
        way = BASELINES[name](grid, args.device)
        loaded = way.load(x.detach()).requires_grad_()
        forward[name] = partial(forward_only, way.conv, loaded, weight)
        both[name] = partial(with_backward, way.conv, loaded, weight, way.load(grad))
        if name != "planar":
            their_x, their_weight = both[name]()
            require_close(name, out, way.unload(forward[name]()), tolerance)
            require_close(f"{name}'s input gradient", grad_x, way.unload(their_x), tolerance)
            require_close(f"{name}'s weight gradient", grad_weight, their_weight, tolerance)
    return forward, both


def print_table(title: str, rows: list[tuple[str, float, dict[str, float]]]) -> None:
    """A row is a label, its GFLOP and each way's time."""
    others = [name for name in rows[0][2] if name != "ours"]
    head = [*others, "ours", "GFLOP/s", *(f"x {name}" for name in others)]
    print(f"\n{title + ', ms':24}" + "".join(f"{name:>11}" for name in head))
    for label, gflop, times in rows:
        cells = [*(times[name] for name in others), times["ours"], gflop / times["ours"] * 1e3]
        cells += [times[name] / times["ours"] for name in others]
        print(f"{label:24}" + "".join(f"{cell:11.{2 * (cell < 1000)}f}" for cell in cells))
    means = [statistics.geometric_mean(t[name] / t["ours"] for *_, t in rows) for name in others]
    print(
        "geometric mean".ljust(24 + 11 * (len(others) + 2)) + "".join(f"{m:11.2f}" for m in means)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=TOLERANCES)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="NSIDE,CHANNELS")
    parser.add_argument("--baselines", nargs="*", default=list(BASELINES), choices=BASELINES)
    args = parser.parse_args()

    torch.manual_seed(0)
    print(f"{args.dtype} on {args.device}, batch {args.batch}, {torch.get_num_threads()} threads")
    forward_rows, both_rows = [], []
    for shape in args.shapes:
        nside, channels = map(int, shape.split(","))
        label = f"nside {nside}, {channels} channels"
        gflop = 2 * 9 * channels**2 * 12 * nside**2 * args.batch / 1e9
        forward, both = rivals(nside, channels, args)
        forward_rows.append((label, gflop, race(forward, args.device, args.rounds)))
        both_rows.append((label, 3 * gflop, race(both, args.device, args.rounds)))
    print_table("forward", forward_rows)
    print_table("with backward", both_rows)


if __name__ == "__main__":
    main()
