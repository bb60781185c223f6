"""Training batches: clean patches, and the same with noise and holes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...data.depth import sensors
from ...data.depth.scenes import Dice, RealScenes, generated_scenes, slopes

SENSOR_SHARE = 0.5  # of the patches; the others get white noise
_SENSORS = {  # each one's part of that share, as the shipped weights for sensors were trained
    sensors.structured_light: 0.25,
    sensors.block_matching: 0.2,
    sensors.whole_pixel_stereo: 0.12,
    sensors.time_of_flight: 0.13,
    sensors.coarser_scale: 0.3,
}
_STEPS_AT_ONCE = {"cpu": 1, "cuda": 64}  # on a GPU, one step's kernels are too small to fill it


class DepthBatches:
    """`batches(step)` gives (noisy, clean), each (count, 1, size, size), in units of the noise."""

    def __init__(
        self,
        maps: Sequence[np.ndarray],
        count: int,
        size: int,
        device: torch.device,
        seed: int = 0,
        sensor_share: float = SENSOR_SHARE,
    ) -> None:
        self._real, self._count, self._size = RealScenes(maps, device), count, size
        self._generator, self._steps = torch.Generator(device), _STEPS_AT_ONCE[device.type]
        self._shares = {sensors.white_noise: 1 - sensor_share}
        self._shares |= {sensor: share * sensor_share for sensor, share in _SENSORS.items()}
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
        counts = np.random.default_rng(seed).multinomial(total, list(self._shares.values()))
        white = int(counts[0])
        scenes = torch.cat([*self._scenes(white, False), *self._scenes(total - white, True)])
        pairs = [
            sensor(clean, Dice(generator, len(clean)))
            for sensor, clean in zip(self._shares, scenes.split(counts.tolist()), strict=True)
            if len(clean)
        ]
        noisy, truth = (torch.cat(parts) for parts in zip(*pairs, strict=True))
        noisy = noisy.masked_fill(sensors.holes(Dice(generator, total), size), math.nan)
        shape = (self._count, self._steps, 1, size, size)  # so that every step gets every kind
        return noisy.view(shape).transpose(0, 1), truth.view(shape).transpose(0, 1)

    def _scenes(self, count: int, for_sensors: bool) -> list[Tensor]:
        """Real and generated patches, shuffled, as a list of one tensor or none."""
        if not count:
            return []
        generator, generated = self._generator, math.ceil(count * (0.5 if for_sensors else 0.25))
        parts = [generated_scenes(Dice(generator, generated), self._size)]
        if count > generated:
            parts.append(self._real(Dice(generator, count - generated), self._size, for_sensors))
        if for_sensors:  # their noise is so light that most surfaces are steep beside it
            parts = [part + slopes(Dice(generator, len(part)), self._size) for part in parts]
        order = torch.randperm(count, generator=generator, device=generator.device)
        return [torch.cat(parts)[order]]
