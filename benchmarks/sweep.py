"""Times ops of many shapes, drawn from a seed, beside their best alternative. The worst come first.

conv       convolutions against pad+conv; a patch against conv2d on the bare patch
windows    wide, dilated and grouped convolutions against pad+conv
copies     pooling, pixel-shuffle, padding and reordering against torch's copy of as many bytes
layers     every module, against pad+conv or torch's own on bare faces
filters    the bilateral filters and resampling against OpenCV
jobs       the denoising jobs against their networks on torch's convolutions
network    SphereDRUNet against itself on pad+conv: time and peak memory
small      a layer on 48 pixels against nn.Conv2d on the same twelve faces, and on one 6x8 image
start      what the first call spends on its plan
commands   the import, and each command's wall time with the share of it in convolutions
"""

import argparse
import math
import multiprocessing
import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import torch
from conv_speed import added_peak_megabytes
from sweeps.jobs import filter_case, job_case, report_commands
from sweeps.layers import (
    conv_case,
    copy_case,
    layer_case,
    network_case,
    signal,
    small_calls,
    window_case,
)
from timing import Case, Work, clock, race

from oslo_ext import Grid, functional

# How each part draws a case, and how many it draws.
DRAWN = {
    "conv": (conv_case, 100),
    "windows": (window_case, 60),
    "copies": (copy_case, 100),
    "layers": (layer_case, 60),
    "filters": (filter_case, 40),
    "jobs": (job_case, 12),
}
PARTS = (*DRAWN, "network", "small", "start", "commands")


def peak_megabytes(side: str, *network: object) -> float:
    """How far one call raises the peak memory of the process, which must be a fresh one."""
    return added_peak_megabytes(getattr(network_case(*network), side))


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


def report_small(rounds: int) -> None:
    print(f"\n{'48 pixels, us':32}{'ours':>9}{'faces':>9}{'image':>9}")
    for channels in 4, 16, 64:
        works = small_calls(channels)
        for label, rivals in zip(("forward", "with backward"), works, strict=True):
            cells = "".join(f"{1e3 * ms:9.0f}" for ms in race(rivals, "cpu", rounds).values())
            print(f"{f'{channels} channels, {label}':32}{cells}")


def seconds(work: Work) -> float:
    start = clock()
    work()
    return clock() - start


def report_start() -> None:
    print()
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
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, help="how many to draw for each part")
    parser.add_argument("--photo", type=Path, help="a photo of your own for the commands")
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
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")

    torch.manual_seed(args.seed)
    cv2.setNumThreads(torch.get_num_threads())
    print(f"seed {args.seed}, {torch.get_num_threads()} threads (set OMP_NUM_THREADS for others)")
    for part in args.parts:
        if part in DRAWN:
            rng, (draw, count) = random.Random(args.seed), DRAWN[part]
            cases = (draw(rng) for _ in range(args.cases or count))
            report(part, cases, args.rounds, args.show, 0.1)
        elif part == "network":
            report_networks(args)
        elif part == "small":
            report_small(args.rounds)
        elif part == "start":
            report_start()
        else:
            report_commands(args.photo, min(args.rounds, 3))


if __name__ == "__main__":
    main()
