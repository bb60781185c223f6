"""The depth paper's table: PSNR, with a peak of 255, after unclipped Gaussian noise."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from statistics import fmean

import cv2
import numpy as np
import torch

from ..data.depth.scenes import Dice, generated_scenes
from ..data.draws import with_noise
from ..functional.bilateral import bilateral_filter
from ..jobs.depth import denoise_depth
from ..metrics import decibels
from ..models.pcnn import PCNN
from ..models.srcnn import DepthDenoiser

Filter = Callable[[np.ndarray], np.ndarray]

_TUNING_SIZE = 384
_VALIDATION_SIGMA, _VALIDATION_SIZE = 20, 512


def psnr(result: np.ndarray, clean: np.ndarray) -> float:
    return decibels(float(np.mean(np.square(result - clean), dtype=np.float64)), 255)


def _gaussian(noisy: np.ndarray, width: float) -> np.ndarray:
    return cv2.GaussianBlur(noisy, (0, 0), width)


def _median(noisy: np.ndarray, size: int) -> np.ndarray:
    # OpenCV's wide medians take only 8 bits. A median of rounded values is the rounded median.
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


def tuning_crops(maps: Iterable[np.ndarray], scored: Iterable[np.ndarray]) -> list[np.ndarray]:
    """A crop from anywhere in each of `maps`. They are first resized to the width of the maps to be
    `scored`, so that their edges are as dense."""
    width = round(fmean(depth.shape[1] for depth in scored))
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


def shipped_networks() -> dict[str, DepthDenoiser | None]:
    """The rows of the table. None leaves the choice to `denoise_depth`."""
    shipped, twin = PCNN.pretrained(), PCNN.pretrained(bilateral=False)
    papers = {"SRCNN": shipped.first, "PCNN": twin, "PCNN with bilateral": shipped}
    return {**papers, "PCNN for sensors": PCNN.for_sensors(), "the default": None}


def as_filter(model: DepthDenoiser | None, sigma: float | None, device: torch.device) -> Filter:
    """`denoise_depth` with every pixel valid, since noise may push a depth below zero."""
    return lambda noisy: denoise_depth(
        noisy, sigma, np.ones(noisy.shape, bool), model=model, device=device
    )


def scores(method: Filter, maps: Iterable[np.ndarray], sigma: float) -> list[float]:
    """The PSNR on each clean map. Every method gets the same noise."""
    return [psnr(method(with_noise(clean, sigma, seed)), clean) for seed, clean in enumerate(maps)]


class Validation:
    """Scores a network during training, on the middle of one map, which stays on the device."""

    def __init__(self, depth: np.ndarray, device: torch.device) -> None:
        self._peak = 255 / _VALIDATION_SIGMA  # the networks work in units of the noise
        top, left = (max(length - _VALIDATION_SIZE, 0) // 2 for length in depth.shape)
        middle = depth[top : top + _VALIDATION_SIZE, left : left + _VALIDATION_SIZE]
        clean = torch.from_numpy(middle * (self._peak / depth.max())).float()[None, None]
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
        self._noisy, self._clean = (clean + noise).to(device), clean.to(device)

    def psnr(self, model: DepthDenoiser) -> float:
        error = model.denoise(self._noisy) - self._clean
        return decibels(error.square().mean().item(), self._peak)
