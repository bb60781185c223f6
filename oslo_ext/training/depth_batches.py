"""Training batches: clean patches, and the same with a depth sensor's noise and holes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from .depth_scenes import Dice, RealScenes, generated_scenes

_GENERATED_SHARE = 0.3
_STEPS_AT_ONCE = {"cpu": 1, "cuda": 32}  # on a GPU, one step's kernels are too small to fill it


class DepthBatches:
    """`batches(step)` gives (noisy, clean), each (count, 1, size, size), in units of the noise."""

    def __init__(
        self, maps: Sequence[np.ndarray], count: int, size: int, device: torch.device, seed: int = 0
    ) -> None:
        self._real, self._count, self._size = RealScenes(maps, device), count, size
        self._generator, self._steps = torch.Generator(device), _STEPS_AT_ONCE[device.type]
        self.seed = seed
        self._held: tuple[int, Tensor, Tensor] | None = None

    def __call__(self, step: int) -> tuple[Tensor, Tensor]:
        seed = (self.seed * 1_000_003 + step // self._steps) % 2**63
        if self._held is None or self._held[0] != seed:
            self._held = (seed, *self._draw(seed))
        return self._held[1][step % self._steps], self._held[2][step % self._steps]

    def _draw(self, seed: int) -> tuple[Tensor, Tensor]:
        generator, size = self._generator.manual_seed(seed), self._size
        total = self._count * self._steps
        generated = math.ceil(total * _GENERATED_SHARE)
        parts = [generated_scenes(Dice(generator, generated), size)]
        if total > generated:
            parts.append(self._real(Dice(generator, total - generated), size))
        clean, dice = torch.cat(parts), Dice(generator, total)
        noisy = _measured(clean, dice).masked_fill(_holes(dice, size), math.nan)
        shape = (self._count, self._steps, 1, size, size)  # so that every step gets both kinds
        return noisy.view(shape).transpose(0, 1), clean.view(shape).transpose(0, 1)


def _measured(clean: Tensor, dice: Dice) -> Tensor:
    """White noise, or for a fifth of the patches a sensor's: correlated, and often quantised."""
    size, sensor = clean.shape[-1], dice.chance(0.2)
    quantised, step = sensor & dice.chance(0.7), dice.uniform(1, 2.4)
    matched = quantised & dice.chance(0.6)  # matching blocks of a pattern correlates it widely
    blurred = torch.where(matched, _blurred_noise(dice, size, 5), _blurred_noise(dice, size, 3))
    correlated = (dice.uniform(0, 1.4) + 0.5 * matched).clamp(max=1) * sensor
    noise = dice.normal(size) * (1 - correlated).sqrt() + blurred * correlated.sqrt()

    # The noise is never estimated below half a step, so coarse steps may hide less than that.
    hidden = torch.where(step > 1.6, dice.uniform(0.3, 1), 1.0)
    analogue = clean + noise * (1 - step**2 / 12).sqrt() * hidden
    phase = dice.uniform()
    stepped = ((analogue / step + phase).round() - phase) * step
    return torch.where(quantised, stepped, clean + noise * dice.uniform(0.96, 1.04))


def _blurred_noise(dice: Dice, size: int, width: int) -> Tensor:
    """Of unit variance, after two passes of a box filter."""
    white = dice.normal(size + 2 * width - 2)[:, None]
    blurred = avg_pool2d(avg_pool2d(white, width, 1), width, 1)[:, 0]
    return blurred * (3 * width**3 / (2 * width**2 + 1))


def _holes(dice: Dice, size: int) -> Tensor:
    scattered = dice.uniform(size=size) < dice.uniform(0, 0.35) * dice.chance(0.2)
    fine, coarse = (dice.smooth_field(max(size // width, 2), size) for width in (4, 16))
    blobs = torch.where(dice.chance(0.5), fine, coarse) > dice.uniform(0.4, 1.6)
    return scattered | (blobs & dice.chance(0.15))
