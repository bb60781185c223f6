"""Scores the panorama denoiser on noisy photos that each have a clean twin."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..files.gpano import view_of
from ..files.photo import is_linear, read_photo
from ..geometry.view import View
from ..metrics import decibels

_ENDINGS = {"_noisy": "_clean", "_real": "_mean"}
_NARROW = View(-1, 1, -1, 1)


def find_pairs(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each noisy photo's clean twin, told by their names. Empty if the photos are not pairs."""
    by_stem = {path.stem: path for path in paths}
    pairs = {
        path: by_stem[twin]
        for path in paths
        for noisy, clean in _ENDINGS.items()
        if path.stem.endswith(noisy) and (twin := path.stem.removesuffix(noisy) + clean) in by_stem
    }
    if pairs and (alone := set(paths) - {*pairs, *pairs.values()}):
        raise ValueError(
            f"{min(alone)} has no twin, but others in its folder do: name each pair NAME_noisy and "
            "NAME_clean, or NAME_real and NAME_mean"
        )
    return pairs


def score_pairs(
    pairs: dict[Path, Path],
    sigmas: Sequence[float | None],
    denoise: Callable[..., np.ndarray],
    progress: bool = False,
) -> dict[str, list[float]]:
    """By each noisy photo's name: its WS-PSNR, then its result's at each sigma, where white is 255.
    A photo whose view is unknown is taken as a narrow one, so its pixels all count alike."""
    scores = {}
    for path, twin in tqdm(pairs.items(), leave=False, disable=None if progress else True):
        noisy, clean = read_photo(path), read_photo(twin)
        if noisy.pixels.shape != clean.pixels.shape:
            raise ValueError(f"{path} is {noisy.pixels.shape}, but its twin {clean.pixels.shape}")
        try:
            view = view_of(noisy)
        except ValueError:
            view = _NARROW
        images = [noisy.pixels] + [
            denoise(noisy.pixels, s and s * noisy.white / 255, view=view, linear=is_linear(noisy))
            for s in sigmas
        ]
        scores[path.name] = [
            _score(x, clean.pixels, noisy.white, clean.white, view) for x in images
        ]
    return scores


def _score(image: np.ndarray, clean: np.ndarray, white: float, peak: float, view: View) -> float:
    errors = [np.square(a / white - b / peak).mean() for a, b in zip(image, clean, strict=True)]
    latitudes = np.linspace(view.north, view.south, 2 * len(image) + 1)[1::2]
    return decibels(float(np.average(errors, weights=np.cos(np.radians(latitudes)))), 1)
