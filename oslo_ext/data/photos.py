"""Folders of clean photos, for training or for scoring."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from ..files.formats import SUFFIXES
from ..files.photo import read_photo

_DRAWS_FOR_EACH_NEW_PHOTO = 32


def list_photos(folder: str | os.PathLike[str]) -> list[Path]:
    paths = sorted(
        path
        for path in Path(folder).iterdir()
        if path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and path.is_file()
    )
    if not paths:
        raise ValueError(f"{folder} holds no photos")
    return paths


def _read_rgb(path: Path) -> np.ndarray:
    photo = read_photo(path)
    if photo.pixels.dtype.kind == "f":
        raise ValueError(f"{path}: a photo of 8 or 16 bits is needed")
    pixels = photo.pixels.astype(np.float32) / photo.white
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def read_panorama(path: Path, max_width: int) -> np.ndarray:
    """float32 RGB in [0, 1], reduced by area averaging if it is wider than `max_width`."""
    pixels = _read_rgb(path)
    height, width = pixels.shape[:2]
    if abs(width - 2 * height) > 2:
        raise ValueError(f"{path}: a whole panorama, twice as wide as high, is needed")
    if width > max_width:
        pixels = cv2.resize(pixels, (max_width, max_width // 2), interpolation=cv2.INTER_AREA)
    return pixels


def read_flat_photo(path: Path, max_side: int) -> np.ndarray:
    """As `read_panorama`, for a photo of any shape."""
    pixels = _read_rgb(path)
    if (factor := max_side / max(pixels.shape[:2])) < 1:
        size = [max(round(side * factor), 1) for side in pixels.shape[1::-1]]
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return pixels


class PhotoStream:
    """`stream(n)` is a uint8 photo that depends on n alone. The photos come from a window of `held`
    that moves slowly through the folder, so that few are decoded and memory does not grow with it.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        read: Callable[[Path], np.ndarray],
        held: int,
        device: torch.device,
        seed: int,
    ) -> None:
        order = np.random.default_rng(seed).permutation(len(paths))

        @lru_cache(held)
        def load(index: int) -> Tensor:
            return torch.from_numpy(read(paths[order[index]])).to(device).mul(255).round().byte()

        self._load, self._count, self._window = load, len(paths), min(len(paths), held - 2)

    def __call__(self, number: int) -> Tensor:
        oldest = number // _DRAWS_FOR_EACH_NEW_PHOTO if self._count > self._window else 0
        return self._load((oldest + (number - oldest) % self._window) % self._count)
