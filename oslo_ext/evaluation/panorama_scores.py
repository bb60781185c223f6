"""The panorama score: WS-PSNR after denoising, on reduced photos with noise added."""

from collections.abc import Callable

import numpy as np

from ..data.draws import with_noise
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
