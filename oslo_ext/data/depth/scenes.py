"""Clean depth patches to train on, in units of the noise that they will get.

Everything here runs on the training device and never waits for it.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LEVELS = 130  # every real map is scaled to this range, which is a typical 8-bit map's
_EDGE_LEVELS = 5  # neighbours further apart than this lie on different surfaces


class Dice:
    """Random numbers with one value for each patch, shaped to broadcast over its pixels."""

    def __init__(self, generator: torch.Generator, count: int) -> None:
        self.generator, self.count, self.device = generator, count, generator.device

    def uniform(self, low: float = 0, high: float = 1, size: int = 1) -> Tensor:
        values = torch.empty(self.count, size, size, device=self.device)
        return values.uniform_(low, high, generator=self.generator)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def normal(self, size: int = 1) -> Tensor:
        return torch.randn(self.count, size, size, generator=self.generator, device=self.device)

    def chance(self, share: float) -> Tensor:
        return self.uniform() < share

    def sign(self) -> Tensor:
        return self.chance(0.5) * 2.0 - 1

    def smooth_field(self, cells: int, size: int) -> Tensor:
        """About unit variance, with `cells` independent values along each side."""
        coarse = self.normal(cells)[:, None]
        return torch.nn.functional.interpolate(coarse, size=(size, size), mode="bicubic")[:, 0]


def _axes(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    x = torch.arange(size, device=device) - (size - 1) / 2
    return x[None, None, :], x[None, :, None]


def _turned(x: Tensor, y: Tensor, dice: Dice, upright: float) -> tuple[Tensor, Tensor]:
    """By any angle, or for a share `upright` of the patches by a multiple of 90 degrees."""
    quarters = dice.uniform(0, 4)
    angle = torch.where(dice.chance(upright), quarters.floor(), quarters) * (math.pi / 2)
    return x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()


class RealScenes:
    """Patches of maps without holes, flipped, turned and magnified 1 to 6 times."""

    def __init__(self, maps: Sequence[np.ndarray], device: torch.device) -> None:
        scaled = []
        for depth in maps:
            low, high = np.percentile(depth, [1, 99])
            scaled.append(((depth - low) * (_LEVELS / (high - low or 1))).ravel())
        self._values = torch.from_numpy(np.concatenate(scaled)).to(device, torch.float32)
        starts = np.cumsum([0, *map(len, scaled[:-1])])
        layout = [(int(start), *depth.shape) for start, depth in zip(starts, maps, strict=True)]
        self._layout = torch.tensor(layout, device=device)
        # Under less noise than this, in levels, a map's own terraces would pass for detail.
        quietest = [2.0 if len(np.unique(depth[::4, ::4])) <= 256 else 0.4 for depth in maps]
        self._quietest = torch.tensor(quietest, device=device)

    def __call__(self, dice: Dice, size: int, for_sensors: bool = False) -> Tensor:
        """Scaled for the paper's heavy noise, or `for_sensors`, whose noise is far lighter."""
        chosen = (dice.uniform() * len(self._layout)).long().clamp(max=len(self._layout) - 1)
        start, height, width = self._layout[chosen].unbind(-1)
        magnification = 1 + 5 * dice.uniform() ** 1.5
        x, y = _axes(size, dice.device)
        x, y = _turned(x * dice.sign() / magnification, y / magnification, dice, upright=0.5)
        margin = size / 2 / magnification
        x = x + width / 2 + dice.uniform(-1, 1) * (width / 2 - margin).clamp(min=0)
        y = y + height / 2 + dice.uniform(-1, 1) * (height / 2 - margin).clamp(min=0)

        taps = torch.arange(-1, 3, device=dice.device)[:, None, None, None]
        columns, rows = x.floor() + taps, y.floor() + taps
        along_x, along_y = (torch.exp(-1.4 * gap**2) for gap in (columns - x, rows - y))
        columns = columns.long().clamp(min=0).minimum(width - 1)
        rows = rows.long().clamp(min=0).minimum(height - 1) * width + start
        values, weights = self._values[rows[:, None] + columns], along_y[:, None] * along_x
        depth = _interpolated(values, weights, soft=dice.chance(0.08))

        if for_sensors:
            sigma = self._quietest[chosen] * dice.log_uniform(1, 6)
        else:
            sigma = torch.where(dice.chance(0.6), dice.log_uniform(10, 35), dice.log_uniform(2, 60))
        return depth * (dice.sign() / sigma)


def _interpolated(values: Tensor, weights: Tensor, soft: Tensor) -> Tensor:
    """From 4x4 neighbours, on dimensions 0 and 1. Only the surface with most of the weight counts,
    so edges come out sharp and not blocky; but `soft` patches get a sensor's mixed pixels."""
    low, high = values[1:3, 1:3].amin((0, 1)), values[1:3, 1:3].amax((0, 1))
    vote = torch.where(values > (low + high) / 2, weights, -weights).sum((0, 1))
    surface = torch.where(vote > 0, high, low)
    weights = weights * (((values - surface).abs() < _EDGE_LEVELS) | soft)
    return (weights * values).sum((0, 1)) / weights.sum((0, 1))


def slopes(dice: Dice, size: int) -> Tensor:
    """Planes that rise by up to several times the noise with each pixel."""
    rising = _turned(*_axes(size, dice.device), dice, upright=0.3)[0]
    return rising * (dice.log_uniform(0.03, 6) * dice.chance(0.75))


def generated_scenes(dice: Dice, size: int, shapes: int = 8) -> Tensor:
    """Sloping and curved shapes, one over another, with steps of up to thousands."""
    x, y = _axes(size, dice.device)
    wobble = dice.uniform(-2, 3).clamp(min=0)
    x, y = (axis + wobble * dice.smooth_field(6, size) for axis in (x, y))
    step = (math.log(1000) * dice.uniform() ** 1.5).exp()
    slope = 0.008 * (math.log(2000) * dice.uniform() ** 2).exp()
    crowd = dice.uniform(0.15, 1)

    def surface(u: Tensor, v: Tensor) -> Tensor:
        bend = dice.normal() * dice.chance(0.5) / size
        tilt = dice.normal() * u + dice.normal() * v + bend * (u**2 + dice.normal() * v**2)
        return step * dice.normal() + slope * dice.chance(0.85) * tilt

    depth = surface(x, y)
    for _ in range(shapes):
        u, v = (axis + dice.uniform(-0.6, 0.6) * size for axis in (x, y))
        u, v = _turned(u, v, dice, upright=0.25)
        along = (u / dice.log_uniform(4, 3 * size)) ** 2
        across = (v / dice.log_uniform(0.7, size)) ** 2
        inside = torch.where(dice.chance(0.5), along + across, along.maximum(across)) < 1
        depth = torch.where(inside & (dice.uniform() < crowd), surface(u, v), depth)
    depth = depth + 4 * slope * dice.chance(0.3) * dice.smooth_field(8, size)
    # The last shape may be embossed: relief that stands well above the noise is not noise.
    ripples = (u * dice.log_uniform(0.2, 1.2)).sin() * (v * dice.uniform(0, 1.2)).cos()
    return depth + ripples * (inside * dice.chance(0.2) * dice.log_uniform(4, 30))
