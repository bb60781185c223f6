"""Times ops of many shapes, drawn from a seed, beside their best alternative. The worst come first.

conv       layers against pad+conv; a patch against conv2d on the bare patch
copies     pooling, pixel-shuffle and reordering against torch's copy of as many bytes
network    SphereDRUNet against itself on pad+conv: time and peak memory
start      the import, and what the first call spends on its plan
"""

import argparse
import math
import multiprocessing
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from baselines import PadConv, Planar, drunet
from conv_speed import TOLERANCES, Work, forward_only, require_close, with_backward
from timing import clock, race
from torch import Tensor
from torch.nn.functional import conv_transpose2d

from oslo_ext import Grid, SphereDRUNet, functional, reorder

CHANNELS = (1, 3, 4, 8, 16, 24, 32, 64, 100, 128, 256, 512, 1024)
# Kernel size, stride, and whether it is transposed. Repeats make the common layer likelier.
LAYERS = [(3, 1, False)] * 5 + [(3, 2, False), (2, 2, False), (2, 2, True), (1, 1, False)]
COPIES = ("avg_pool2d", "max_pool2d", "pixel_unshuffle", "pixel_shuffle", "upsample", "reorder")
NETWORKS = {"paper": (3,), "compact": (3, (32, 64, 128, 256), (1, 1, 2, 1), 2)}
MOST_ELEMENTS, MOST_MULTIPLICATIONS = 2**25, 2**33


class Case(NamedTuple):
    name: str
    ours: Work
    theirs: Work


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
    else:
        ours = partial(forward_only, getattr(functional, f"sphere_{op}"), x, grid)
    as_many = torch.ones((x.nbytes + ours().nbytes) // 2, dtype=torch.uint8)
    name = f"{op} {channels}, nside {grid.nside} {order}, batch {batch}, {dtype}"
    return Case(name, ours, partial(plain_copy, as_many))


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


def peak_megabytes(side: str, *network: object) -> float:
    """How far one call raises the peak memory of the process, which must be a fresh one."""
    work = getattr(network_case(*network), side)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = Path("/proc/self/status").read_text()
    work()
    after = Path("/proc/self/status").read_text()
    first, last = (int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in (before, after))
    return (last - first) / 1024


def report(title: str, cases: Iterator[Case], rounds: int, shown: int, least_ms: float) -> None:
    """Cases in which both sides take under `least_ms` count only in the first mean."""
    rows = []
    for case in cases:
        times = race({"ours": case.ours, "theirs": case.theirs}, "cpu", rounds, burst_ms=4)
        rows.append((times["theirs"] / times["ours"], times["ours"], times["theirs"], case.name))
    longer = [row for row in rows if max(row[1:3]) > least_ms]
    print(f"\n{title}\n{'speed-up':>8}{'ours, ms':>11}{'theirs':>11}")
    for ratio, ours, theirs, name in sorted(longer)[:shown]:
        print(f"{ratio:8.2f}{ours:11.3f}{theirs:11.3f}  {name}")
    for label, some in ("all", rows), (f"over {least_ms} ms", longer):
        mean = statistics.geometric_mean([row[0] for row in some] or [math.nan])
        behind = sum(row[0] < 1 for row in some)
        print(
            f"{label}: {len(some)} cases, geometric mean {mean:.2f}, {behind} below 1", flush=True
        )


def report_networks(args: argparse.Namespace) -> None:
    print(f"\n{'speed-up':>8}{'ours, ms':>11}{'pad+conv':>11}{'ours, MB':>11}{'pad+conv':>11}")
    fresh = multiprocessing.get_context("spawn")
    for network in args.networks:
        name, nside, mode = network.split(",")
        spec = name, int(nside), mode == "training"
        with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
            peaks = [pool.submit(peak_megabytes, s, *spec).result() for s in ("ours", "theirs")]
        case = network_case(*spec)
        times = race({"ours": case.ours, "theirs": case.theirs}, "cpu", min(args.rounds, 3))
        cells = "".join(f"{cell:11.0f}" for cell in (*times.values(), *peaks))
        print(f"{times['theirs'] / times['ours']:8.2f}{cells}  {case.name}", flush=True)


def seconds(work: Work, now: Callable[[], float] = clock) -> float:
    start = now()
    work()
    return now() - start


def report_start() -> None:
    print()
    for names in "torch", "torch, oslo_ext; oslo_ext.SphereConv2d":
        command = partial(subprocess.run, [sys.executable, "-c", f"import {names}"], check=True)
        print(f"import {names}: {seconds(command, time.perf_counter):.2f} s")
    x, weight = signal(1, 4, 12 * 1024**2), torch.randn(4, 4, 3, 3)
    for order in "nested", "xy", "ring":
        call = partial(functional.sphere_conv2d, x, weight, grid=Grid(1024, order))
        print(
            f"nside 1024, {order}: first call {seconds(call):.2f} s, second {seconds(call):.2f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["conv", "copies", "network", "start"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=100, help="drawn for conv and for copies")
    parser.add_argument("--show", type=int, default=15, help="how many of the worst to list")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--networks",
        nargs="+",
        metavar="NAME,NSIDE,MODE",
        default=[
            "paper,128,inference",
            "paper,256,inference",
            "paper,128,training",
            "compact,256,inference",
        ],
    )
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    print(f"seed {args.seed}, {torch.get_num_threads()} threads (set OMP_NUM_THREADS for others)")
    for part in args.parts:
        if part in ("conv", "copies"):
            rng, draw = random.Random(args.seed), conv_case if part == "conv" else copy_case
            report(part, (draw(rng) for _ in range(args.cases)), args.rounds, args.show, 0.1)
        elif part == "network":
            report_networks(args)
        elif part == "start":
            report_start()
        else:
            parser.error(f"there is no part {part!r}")


if __name__ == "__main__":
    main()
