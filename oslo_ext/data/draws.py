"""Seeded random numbers and small constants for data that is made on a GPU without waiting."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


class Draws:
    """Settings are drawn on the host, and noise on the device."""

    def __init__(self, seed: Sequence[int], device: torch.device) -> None:
        self.host = np.random.default_rng(seed)
        self._generator = torch.Generator(device).manual_seed(int(self.host.integers(2**62)))

    def chance(self, probability: float) -> bool:
        return self.host.random() < probability

    def uniform(self, low: float, high: float) -> float:
        return float(self.host.uniform(low, high))

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._generator.device)


def with_noise(clean: np.ndarray, sigma: float, seed: int) -> np.ndarray:
    """Unclipped white Gaussian noise, with `sigma` in the array's own units."""
    noise = np.random.default_rng(seed).standard_normal(clean.shape, np.float32)
    return clean + noise * np.float32(sigma)


def constant(values: ArrayLike, device: torch.device, dtype: type = np.float32) -> Tensor:
    tensor = torch.from_numpy(np.array(values, dtype))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def mix_channels(matrix: ArrayLike, image: Tensor) -> Tensor:
    """`matrix` times each pixel of (3, height, width)."""
    columns = constant(matrix, image.device)[:, :, None, None].unbind(1)
    return (columns[0] * image[0]).addcmul_(columns[1], image[1]).addcmul_(columns[2], image[2])
