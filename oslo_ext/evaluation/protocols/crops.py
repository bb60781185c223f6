"""Zoomed crops of the Mollweide projection, side by side."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...atomic import check_folder, check_free
from ...files.codecs.png import PNG
from ...files.raster import Raster
from .methods import MID_GREY
from .projections import mollweide_crop

_CENTRES = (0.3, 0.0), (0.2, 0.75)  # on the equator, and at 59 degrees south
_SIZE, _REACH = 320, 0.12
_SIGMA = 30


def crop_sigma(sigmas: Iterable[float]) -> float:
    """The one of these noise levels that the crops show."""
    return min(sigmas, key=lambda sigma: abs(sigma - _SIGMA))


def crop_sheet(images: Sequence[Tensor]) -> np.ndarray:
    """uint8 RGB, with a column for each centred image and a crop for each of the `_CENTRES`."""
    rows = [
        torch.cat([mollweide_crop(image.cpu(), _SIZE, centre, _REACH) for image in images], 2)
        for centre in _CENTRES
    ]
    pixels = ((torch.cat(rows, 1) + MID_GREY).clamp(0, 1) * 255).byte()
    return pixels.permute(1, 2, 0).contiguous().numpy()


class CropFiles:
    """Where the photos' crops go, checked before any work. Calling it writes one sheet."""

    def __init__(self, folder: Path, photos: Sequence[Path], overwrite: bool) -> None:
        check_folder(folder, create=True)
        if folder.exists() and folder.samefile(photos[0].parent):
            raise ValueError(f"{folder} holds the photos: choose another folder for the crops")
        self._folder = folder
        self._paths = {photo: folder / f"{photo.name}.crops.png" for photo in photos}
        for path in self._paths.values():
            check_free(path, overwrite)

    def __call__(self, photo: Path, sheet: np.ndarray) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        PNG.write(Raster(sheet), self._paths[photo])

    def legend(self, rows: Sequence[str], sigmas: Sequence[float]) -> str:
        columns = ", ".join(["clean", "noisy", *rows])
        return f"Crops in {self._folder} (sigma {crop_sigma(sigmas):g}, matched): {columns}"
