"""The measurements of gpu_report.py. Each section yields rows of times in ms.

python benchmarks/gpu_speed.py SECTION... [--device cpu --shrink 32]
"""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import conv_speed
import model_speed
import torch
from conv_speed import captured, require_close
from depth import speed as depth_speed
from layers import bilateral_speed, depthwise_speed, regrid_speed
from rivals import convolutions
from timing import race, wait_for_turn
from torch import Tensor

from oslo_ext import Grid, SphereDRUNet, conv_kernel, denoise_panorama, functional
from oslo_ext.ops.conv.kernel_choice import cuda_kernels

SHAPES = [(1024, 64), (512, 128), (256, 256), (128, 512)]
Row = dict[str, Any]


@dataclass
class Bench:
    device: torch.device
    shrink: int  # divides every size, for a rehearsal
    dtype: torch.dtype = torch.bfloat16

    def grid(self, nside: int) -> Grid:
        return Grid(max(nside // self.shrink, 2))

    def signal(self, channels: int, grid: Grid, batch: int = 1) -> Tensor:
        return torch.randn(batch, grid.npix, channels, device=self.device, dtype=self.dtype).mT

    def weight(self, outs: int, ins: int) -> Tensor:
        weight = torch.randn(outs, ins, 3, 3, device=self.device, dtype=self.dtype) / (3 * ins**0.5)
        return weight.contiguous(memory_format=torch.channels_last)

    def row(
        self,
        case: str,
        rivals: dict[str, Callable[[], object]],
        burst_ms: float = 20,
        **work: float,
    ) -> Row:
        """`work` is flops or bytes, from which the first rival's rate follows."""
        times = race(rivals, self.device, burst_ms=burst_ms)
        seconds = next(iter(times.values())) / 1e3
        units = {"flops": "TFLOP/s", "bytes": "TB/s"}
        return {"case": case, "ms": times} | {units[k]: v / seconds / 1e12 for k, v in work.items()}

    def kernels(self) -> list[str]:
        return cuda_kernels(self.device) if self.device.type == "cuda" else []


Section = Callable[[Bench], Iterator[Row]]


def with_kernel(name: str, work: Callable[[], object]) -> object:
    with conv_kernel(name):
        return work()


def ceilings(bench: Bench) -> Iterator[Row]:
    size = 8192 // bench.shrink
    a, b = torch.randn(2, size, size, device=bench.device, dtype=bench.dtype)
    yield bench.row(f"GEMM {size}^3", {"torch": lambda: a @ b}, flops=2 * size**3)
    x = bench.signal(64, bench.grid(1024))
    yield bench.row("copy", {"torch": x.clone}, bytes=2 * x.nbytes)


def forward(bench: Bench) -> Iterator[Row]:
    for nside, channels in [*SHAPES, (1024, 32)]:
        grid = bench.grid(nside)
        x, weight = bench.signal(channels, grid), bench.weight(channels, channels)
        padded, gather = (
            convolutions.PadConv(grid, bench.device),
            convolutions.Gather(grid, bench.device),
        )
        faces, ours = padded.load(x), partial(functional.sphere_conv2d, x, weight)
        require_close("pad+conv", ours(), padded.unload(padded.conv(faces, weight)), 0.03)
        rivals = {
            "ours": ours,
            "pad+conv": partial(padded.conv, faces, weight),
            "compiled pad+conv": partial(torch.compile(padded.conv, dynamic=False), faces, weight),
            "planar": partial(convolutions.Planar(grid, bench.device).conv, faces, weight),
            "gather": partial(gather.conv, gather.load(x), weight),
        }
        yield bench.row(
            f"forward {grid.nside}, {channels}", rivals, flops=18 * channels * x.numel()
        )


def gradients(bench: Bench) -> Iterator[Row]:
    for nside, channels in SHAPES:
        grid = bench.grid(nside)
        x, grad = bench.signal(channels, grid), bench.signal(channels, grid)
        weight = bench.weight(channels, channels).requires_grad_()
        planar = convolutions.Planar(Grid(grid.nside, "xy"), bench.device)
        faces, faces_grad = planar.load(x).requires_grad_(), planar.load(grad)
        ours, theirs = functional.sphere_conv2d, planar.conv
        for name, of_input in ("input", True), ("weight", False):
            rivals = {}
            for rival, conv, signal, seed in (
                ("ours", ours, x, grad),
                ("planar", theirs, faces, faces_grad),
            ):
                pair = (
                    signal.detach().requires_grad_(of_input),
                    weight.detach().requires_grad_(not of_input),
                )
                rivals[rival] = partial(
                    torch.autograd.grad, conv(*pair), pair[not of_input], seed, retain_graph=True
                )
            case = f"{name} gradient {grid.nside}, {channels}"
            yield bench.row(case, rivals, burst_ms=80, flops=18 * channels * x.numel())


def tf32(bench: Bench) -> Iterator[Row]:
    bench = Bench(bench.device, bench.shrink, torch.float32)
    for nside, channels in (512, 64), (128, 256):
        grid = bench.grid(nside)
        x = bench.signal(channels, grid).requires_grad_()
        weight = bench.weight(channels, channels).requires_grad_()
        padded = convolutions.PadConv(grid, bench.device)
        faces = padded.load(x.detach()).requires_grad_()

        def both_ways(conv: Callable[..., Tensor], x: Tensor, weight: Tensor = weight) -> object:
            return torch.autograd.grad(conv(x, weight), (x, weight), x.detach())

        ways = {"ours": (functional.sphere_conv2d, x), "pad+conv": (padded.conv, faces)}
        case, flops = f"{grid.nside}, {channels}", 18 * channels * x.numel()
        rivals = {name: partial(conv, signal, weight) for name, (conv, signal) in ways.items()}
        yield bench.row(f"TF32 forward {case}", rivals, flops=flops)
        rivals = {name: partial(both_ways, *way) for name, way in ways.items()}
        yield bench.row(f"TF32 forward and backward {case}", rivals, flops=3 * flops)


def mma(bench: Bench) -> Iterator[Row]:
    """The kernels of other GPUs, selected by name."""
    for nside, channels in SHAPES if "mma" in bench.kernels() else []:
        x, weight = bench.signal(channels, bench.grid(nside)), bench.weight(channels, channels)
        out = functional.sphere_conv2d(x, weight.requires_grad_())
        works = {
            "forward": partial(functional.sphere_conv2d, x, weight.detach()),
            "weight gradient": partial(torch.autograd.grad, out, weight, x, retain_graph=True),
        }
        for name, work in works.items():
            rivals = {"ours": partial(with_kernel, "mma", work)}
            yield bench.row(
                f"mma {name} {nside}, {channels}", rivals, flops=18 * channels * x.numel()
            )


def hierarchy(bench: Bench) -> Iterator[Row]:
    grid = bench.grid(1024)
    fine, coarse = bench.signal(64, grid), bench.signal(256, grid.coarser())
    for name in "avg_pool2d", "max_pool2d", "pixel_unshuffle", "pixel_shuffle":
        x = coarse if name == "pixel_shuffle" else fine
        work = partial(getattr(functional, f"sphere_{name}"), x)
        moved = x.nbytes + work().nbytes
        same_bytes = x.mT.flatten()[: moved // 2 // x.element_size()]
        yield bench.row(name, {"ours": work, "copy": same_bytes.clone}, bytes=moved)


def network(bench: Bench) -> Iterator[Row]:
    grid = Grid(max(bench.grid(1024).nside, 8))
    model = SphereDRUNet().to(bench.device, bench.dtype).requires_grad_(False)
    x = bench.signal(4, grid)
    ours = partial(model, x[:, :3], x[:, 3:])
    padded, gather = (
        way(grid, bench.device, 4) for way in (convolutions.PadConv, convolutions.Gather)
    )
    theirs = SphereDRUNet().to(bench.device, bench.dtype, memory_format=torch.channels_last)
    theirs.requires_grad_(False).load_state_dict(model.state_dict())
    arguments = padded, theirs, padded.load(x)
    require_close("pad+conv", ours(), padded.unload(convolutions.drunet(*arguments)), 0.05)
    rivals = {
        "ours": ours,
        "pad+conv": partial(convolutions.drunet, *arguments),
        "compiled pad+conv": partial(torch.compile(convolutions.drunet, dynamic=False), *arguments),
        "gather": partial(convolutions.drunet, gather, model, gather.load(x)),
    }
    yield bench.row(f"SphereDRUNet, nside {grid.nside}", rivals)


def training(bench: Bench) -> Iterator[Row]:
    """The paper's step: 8 patches, L1 loss and Adam, under autocast with float32 weights."""
    grid = Grid.patch(1024, max(256 // bench.shrink, 8), 0)
    noisy, clean = bench.signal(4, grid, 8).float(), bench.signal(3, grid, 8).float()

    on_gpu = bench.device.type == "cuda"

    def step_of(way: convolutions.Gather | convolutions.Planar | None) -> Callable[[], None]:
        model = SphereDRUNet().to(bench.device)
        if isinstance(way, convolutions.Planar):
            model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), 5e-5, fused=True, capturable=on_gpu)
        x, target = (way.load(noisy), way.load(clean)) if way else (noisy, clean)

        def step() -> None:
            with torch.autocast(bench.device.type, bench.dtype, cache_enabled=False):
                out = convolutions.drunet(way, model, x) if way else model(x[:, :3], x[:, 3:], grid)
            (out - target).abs().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    rivals = {
        "ours": step_of(None),
        "planar": step_of(convolutions.Planar(grid, bench.device)),
        "gather": step_of(convolutions.Gather(grid, bench.device, 4)),
    }
    yield bench.row(f"training step, 8 x {grid.npix} pixels", rivals, burst_ms=250)
    if on_gpu:
        graphs = {name: captured(step) for name, step in rivals.items()}
        yield bench.row("the same step as a CUDA graph", graphs, burst_ms=250)


def bilateral(bench: Bench) -> Iterator[Row]:
    for channels in 1, 3:
        x = bilateral_speed.noisy_steps(
            max(1920 // bench.shrink, 16), max(1080 // bench.shrink, 16), channels, bench.device
        )
        times = bilateral_speed.against_kornia(x, 9, compiled=True)
        yield {"case": f"bilateral, float32, window 9, {tuple(x.shape[1:])}", "ms": times}


def panorama(bench: Bench) -> Iterator[Row]:
    width = 8192 // bench.shrink
    photo = torch.randint(256, (width // 2, width, 3), dtype=torch.uint8).numpy()
    large, compact = (
        SphereDRUNet.pretrained(name).to(bench.device) for name in ("large", "compact")
    )
    job = partial(denoise_panorama, photo, 30, device=bench.device)
    yield bench.row(
        f"denoise_panorama, 8 bits, {width} wide, host to host",
        {"large": partial(job, model=large), "compact": partial(job, model=compact)},
    )


def rows_of(script: ModuleType, *arguments: Any, **options: Any) -> Section:
    return lambda bench: script.gpu_rows(bench.device, bench.shrink, *arguments, **options)


def dlwp(mode: str, *compiled: str) -> Section:
    return rows_of(model_speed, "dlwp", mode, compiled, only=("their code", *compiled))


# These compile at length before their first timing. The slowest are last.
COMPILING: dict[str, Section] = {
    "windows": rows_of(conv_speed),
    "dlwp-inference": dlwp("inference", "ours", "pad+conv"),
    "dlwp-training": dlwp("training", "ours", "pad+conv"),
    "unet-training": rows_of(model_speed, "unet", "training", ()),
    "unet-inference": rows_of(model_speed, "unet", "inference"),
    "shallow-unet-training": rows_of(model_speed, "unet", "training", blocks=1),
    "dlwp-their-inference": dlwp("inference", "their code"),
    "dlwp-their-training": dlwp("training", "their code"),
}
SECTIONS: dict[str, Section] = {
    **{
        one.__name__: one for one in (ceilings, mma, gradients, tf32, hierarchy, panorama, training)
    },
    "depth": rows_of(depth_speed),
    "regrid": rows_of(regrid_speed),
    "depthwise": rows_of(depthwise_speed),
    "forward": forward,
    "network": network,
    "bilateral": bilateral,
    **COMPILING,
}


def add_size_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, help="divide sizes by this (default: 128 on the CPU)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    add_size_arguments(parser)
    args = parser.parse_args()
    torch.manual_seed(0)
    bench = Bench(torch.device(args.device), args.shrink or (128 if args.device == "cpu" else 1))
    for section in args.sections:
        if section not in COMPILING:
            wait_for_turn()
        # cuDNN's own trials would mislead it while other sections share the GPU.
        torch.backends.cudnn.benchmark = section not in COMPILING
        for row in SECTIONS[section](bench):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
