"""The depth paper's table: PSNR, with a peak of 255, after unclipped Gaussian noise."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product

import cv2
import numpy as np
import torch

from ..data.depth_scenes import Dice, generated_scenes
from ..data.draws import with_noise
from ..functional.bilateral import bilateral_filter
from ..metrics import decibels

Filter = Callable[[np.ndarray], np.ndarray]

_TUNING_SIZE = 384


def psnr(result: np.ndarray, clean: np.ndarray) -> float:
    return decibels(float(np.mean(np.square(result - clean), dtype=np.float64)), 255)


def _gaussian(noisy: np.ndarray, width: float) -> np.ndarray:
    return cv2.GaussianBlur(noisy, (0, 0), width)


def _median(noisy: np.ndarray, size: int) -> np.ndarray:
    # OpenCV's wide medians take 8 bits. Rounding and clipping first does as much to the result.
    return cv2.medianBlur(noisy.round().clip(0, 255).astype(np.uint8), size).astype(np.float32)


def _mean(noisy: np.ndarray, size: int) -> np.ndarray:
    return cv2.blur(noisy, (size, size))


def _bilateral(noisy: np.ndarray, sigma_space: float, sigma_range: float) -> np.ndarray:
    image, size = torch.from_numpy(noisy)[None], 2 * math.ceil(2.5 * sigma_space) + 1
    return bilateral_filter(image, size, sigma_space, sigma_range, window="disc")[0].numpy()


def tuned_filters(tuning: list[np.ndarray], sigma: float) -> dict[str, partial[np.ndarray]]:
    """Each classical filter, with the settings that do best on these clean maps."""
    noisy = [with_noise(clean, sigma, seed) for seed, clean in enumerate(tuning)]

    def score(candidate: Filter) -> float:
        return sum(psnr(candidate(one), clean) for one, clean in zip(noisy, tuning, strict=True))

    widths, sizes = (0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 5), range(3, 23, 2)
    pairs = product((1, 1.5, 2, 2.5, 3, 4, 5), (1.5, 2, 2.5, 3, 4, 6))
    candidates = {
        "Gaussian": [partial(_gaussian, width=width) for width in widths],
        "median": [partial(_median, size=size) for size in sizes],
        "mean": [partial(_mean, size=size) for size in sizes],
        "bilateral": [partial(_bilateral, sigma_space=s, sigma_range=r * sigma) for s, r in pairs],
    }
    return {name: max(choices, key=score) for name, choices in candidates.items()}


def tuning_crops(maps: Iterable[np.ndarray], width: int) -> list[np.ndarray]:
    """A crop from anywhere in each map, resized to `width` so that edges are as dense as in the
    maps to be scored."""
    crops, random = [], np.random.default_rng(0)
    for depth in maps:
        size = (width, max(round(len(depth) * width / depth.shape[1]), 1))
        resized = cv2.resize(depth, size, interpolation=cv2.INTER_NEAREST)
        top, left = (random.integers(max(n - _TUNING_SIZE, 0) + 1) for n in resized.shape)
        crops.append(resized[top : top + _TUNING_SIZE, left : left + _TUNING_SIZE].copy())
    return crops


def generated_crops(count: int = 12) -> list[np.ndarray]:
    """Tuning maps for when there are no real ones."""
    scenes = generated_scenes(Dice(torch.Generator().manual_seed(0), count), _TUNING_SIZE).numpy()
    return [64 + 128 * (one - one.min()) / (np.ptp(one) or 1) for one in scenes]


def middle(depth: np.ndarray, size: int) -> np.ndarray:
    top, left = (max(length - size, 0) // 2 for length in depth.shape)
    return depth[top : top + size, left : left + size].copy()
