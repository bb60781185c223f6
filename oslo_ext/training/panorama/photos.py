"""The photos that a run makes its scenes from."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from ...data.draws import Draws
from ...data.photos import PhotoStream, read_flat_photo, read_panorama
from ...data.views import MOSAIC_PHOTOS, random_mosaic
from .pairs import Scene

_HELD_PANORAMAS, _HELD_FLAT_PHOTOS = 48, 320  # in memory at once


class TrainingPhotos:
    """Panoramas at most `width` wide, and flat photos with sides of at most half that."""

    def __init__(
        self,
        paths: Sequence[Path],
        flat_paths: Sequence[Path],
        width: int,
        device: torch.device,
        seed: int,
    ) -> None:
        read = partial(read_panorama, max_width=width)
        self.panorama = PhotoStream(paths, read, _HELD_PANORAMAS, device, seed)
        read = partial(read_flat_photo, max_side=width // 2)
        self.flat = PhotoStream(flat_paths, read, _HELD_FLAT_PHOTOS, device, seed)

    def mosaic(self, number: int, draws: Draws) -> Scene:
        some = [self.flat(number * MOSAIC_PHOTOS + index) for index in range(MOSAIC_PHOTOS)]
        draws.host.shuffle(some)
        return partial(random_mosaic, some)
