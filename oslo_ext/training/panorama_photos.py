"""A folder of clean panoramas, for training or for scoring."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from ..files.formats import SUFFIXES
from ..files.photo import read_photo

_HELD = 48  # photos in memory at once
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


def read_panorama(path: Path, max_width: int) -> np.ndarray:
    """float32 RGB in [0, 1], reduced by area averaging if it is wider than `max_width`."""
    photo = read_photo(path)
    pixels = photo.pixels
    height, width = pixels.shape[:2]
    if abs(width - 2 * height) > 2 or pixels.dtype.kind == "f":
        raise ValueError(
            f"{path}: a whole panorama of 8 or 16 bits, twice as wide as high, is needed"
        )
    pixels = pixels.astype(np.float32) / photo.white
    if width > max_width:
        pixels = cv2.resize(pixels, (max_width, max_width // 2), interpolation=cv2.INTER_AREA)
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


class PhotoStream:
    """`stream(n)` is a uint8 photo that depends on n alone. The photos come from a window that
    moves slowly through the folder, so that few are decoded and memory does not grow with it."""

    def __init__(
        self, paths: Sequence[Path], max_width: int, device: torch.device, seed: int
    ) -> None:
        order = np.random.default_rng(seed).permutation(len(paths))

        @lru_cache(_HELD)
        def load(index: int) -> Tensor:
            photo = torch.from_numpy(read_panorama(paths[order[index]], max_width))
            return photo.to(device).mul(255).round().byte()

        self._load, self._count = load, len(paths)

    def __call__(self, number: int) -> Tensor:
        window = min(self._count, _HELD - 2)
        oldest = number // _DRAWS_FOR_EACH_NEW_PHOTO if self._count > window else 0
        return self._load((oldest + (number - oldest) % window) % self._count)
