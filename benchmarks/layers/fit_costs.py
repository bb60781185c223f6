"""Fits the costs in csrc/cpu/conv/choice.h to this CPU, and says how good the choices are.

It times every kernel that applies to layers drawn from a seed, on one thread, in float32.
"""

import argparse
import random
import statistics
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from sweeps.layers import CHANNELS, LAYERS, signal
from timing import race

from oslo_ext import Grid, conv_kernel
from oslo_ext.geometry.conv.stencils import Stencil
from oslo_ext.ops import native
from oslo_ext.ops.conv.dense import Conv, WeightGrad

KERNELS = "direct", "thin", "winograd"
CYCLES_PER_MS = 3e6  # only the number of threads depends on this scale


class Timing(NamedTuple):
    steps: list[float]
    cycles: float


def draw_layer(rng: random.Random) -> dict[str, partial]:
    """A layer that takes from about 0.2 to 10 ms, as its two kinds of work."""
    while True:
        (size, stride, transposed), (ins, outs) = (
            rng.choice(LAYERS),
            rng.choices(CHANNELS[:-1], k=2),
        )
        source, batch = Grid(2 ** rng.randrange(1, 8)), rng.choice((1, 1, 2, 8))
        products = batch * source.npix * (size / stride) ** 2 * max(ins, 8) * max(outs, 8)
        if 1e7 < products < 3e8:
            break
    target = source if stride == 1 else source.coarser()
    keys = Stencil(size, stride).key, source.key, target.key
    x, y = signal(batch, ins, source.npix), signal(batch, outs, target.npix)
    weight = torch.randn(outs, ins, size, size)
    read = y if transposed else x
    return {
        "convolution": partial(Conv.kernel, read, weight, None, None, *keys, transposed, False, 1),
        "weight gradient": partial(WeightGrad.kernel, x, y, *keys, x.dtype, 1),
    }


def time_kernels(work: partial, rounds: int) -> tuple[dict[str, Timing], str]:
    """Those of each kernel that applies, and the one that is chosen today."""

    def by(name: str) -> tuple[str, bool, list[float]]:
        with conv_kernel(name):
            work()
        return native.module.last_cpu_choice()

    steps = {name: choice[2] for name in KERNELS if (choice := by(name))[0] == name}
    times = race({name: partial(by, name) for name in steps}, "cpu", rounds, burst_ms=2)
    return {name: Timing(steps[name], times[name] * CYCLES_PER_MS) for name in steps}, by("auto")[0]


def fitted(timings: list[Timing]) -> np.ndarray:
    """The costs, none negative, with the least relative error. The host's time is fitted too, and
    left out, since it is the same for every kernel."""
    matrix = np.array([[*one.steps, 1] for one in timings]) / [[one.cycles] for one in timings]
    scale = np.linalg.norm(matrix, axis=0)
    used, costs = scale > 0, np.zeros(len(scale))
    while used.any():
        costs[:] = 0
        costs[used] = np.linalg.lstsq(matrix[:, used] / scale[used], np.ones(len(matrix)))[0]
        if costs.min() >= 0:
            break
        used[costs.argmin()] = False
    return (costs / np.maximum(scale, 1e-30))[:-1]


def loss(layers: list[dict[str, Timing]], chosen: list[str]) -> str:
    ratios = [
        layer[name].cycles / min(one.cycles for one in layer.values())
        for layer, name in zip(layers, chosen, strict=True)
    ]
    mean = statistics.geometric_mean(ratios)
    return f"{mean:.3f}x the best kernel's time, at worst {max(ratios):.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rng, results = random.Random(args.seed), {}
    for _ in range(args.layers):
        for kind, work in draw_layer(rng).items():
            results.setdefault(kind, []).append(time_kernels(work, args.rounds))

    for kind, measured in results.items():
        layers, today = map(list, zip(*measured, strict=True))
        print(f"\n{kind}, {native.cpu_backend}")
        costs = {}
        for name in KERNELS:
            if timings := [layer[name] for layer in layers if name in layer]:
                costs[name] = fitted(timings)
                print(f"  {{{', '.join(f'{cost:.3g}' for cost in costs[name])}}},  // {name}")
        predicted = [{name: costs[name] @ layer[name].steps for name in layer} for layer in layers]
        print(f"  today's costs: {loss(layers, today)}")
        print(f"  these costs:   {loss(layers, [min(one, key=one.get) for one in predicted])}")


if __name__ == "__main__":
    main()
