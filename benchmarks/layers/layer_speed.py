"""What part of the sky costs beside a whole sphere, and what torch.compile does to the network."""

import argparse
import time
from functools import partial

import healpy
import numpy as np
import torch
from sweeps.layers import signal
from timing import race

from oslo_ext import Grid, SphereConv2d, SphereDRUNet


def part_of_the_sky(device: str, shrink: int) -> None:
    fine, coarse = 4096 // shrink, 256 // shrink
    disc = healpy.query_disc(fine, (0.5, 0.5, 0.7), np.arccos(1 - 2 * 0.01), nest=True)
    layer, start = SphereConv2d(32, 32, device=device), time.perf_counter()
    grids = {f"1% at nside {fine}": Grid(fine, pixels=disc), f"whole nside {coarse}": Grid(coarse)}
    rivals = {
        name: partial(layer, signal(1, 32, grid.npix).to(device), grid)
        for name, grid in grids.items()
    }
    for work in rivals.values():
        work()
    print(f"grids, data, plans and first calls: {time.perf_counter() - start:.2f} s")
    for name, ms in race(rivals, device).items():
        print(f"{name}, 32 channels: {ms * 1e6 / grids[name].npix:.3g} ns a pixel")


def compiled(device: str, shrink: int) -> None:
    nside, widths = max(32 // shrink, 8), [width // shrink for width in (64, 128, 256, 512)]
    model, x = SphereDRUNet(3, widths).to(device), signal(1, 3, Grid(nside).npix).to(device)
    rivals = {"eager": model, "compiled": torch.compile(model, fullgraph=True)}
    for name, ms in race({k: partial(m, x, 0.1) for k, m in rivals.items()}, device, 15).items():
        print(f"SphereDRUNet at nside {nside}, {name}: {ms:.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shrink", type=int, default=1, help="divides sizes: a power of two to 64")
    args = parser.parse_args()
    with torch.no_grad():
        for measure in part_of_the_sky, compiled:
            measure(args.device, args.shrink)
