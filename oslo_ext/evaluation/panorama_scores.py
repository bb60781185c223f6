"""The panorama score: WS-PSNR after denoising, on reduced photos with noise added."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..data.draws import with_noise
from ..data.photos import read_panorama
from ..metrics import ws_psnr

SCORE_WIDTH = 2048


def with_white_noise(clean: np.ndarray, sigma: float, seed: int) -> np.ndarray:
    """`sigma` is on the 0 to 255 scale. Nothing is clipped."""
    return with_noise(clean, sigma / 255, seed)


def panorama_score(
    clean: np.ndarray, sigma: float, seed: int, denoise: Callable[[np.ndarray], np.ndarray]
) -> float:
    """In dB, for one float photo in [0, 1]."""
    return ws_psnr(denoise(with_white_noise(clean, sigma, seed)).clip(0, 1), clean, peak=1)


def score_photos(
    paths: Sequence[Path],
    sigmas: Sequence[float],
    denoise: Callable[..., np.ndarray],
    *,
    estimate: bool = False,
    progress: bool = False,
) -> dict[str, list[float]]:
    """Each photo's score at each sigma, by its name. With `estimate`, `denoise` gets sigma=None."""
    scores = {}
    for seed, path in enumerate(tqdm(paths, leave=False, disable=None if progress else True)):
        clean = read_panorama(path, SCORE_WIDTH)
        scores[path.name] = [
            panorama_score(
                clean, sigma, seed, partial(denoise, sigma=None if estimate else sigma / 255)
            )
            for sigma in sigmas
        ]
    return scores
