"""Depth maps, in the type and the units that their files have."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .codecs.png import PNG
from .codecs.tiff import TIFF
from .image import ImageFile

SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".pnm", ".pfm", ".npy", ".exr")
_HOLDERS = {
    "uint8": ".png, .tif or .npy",
    "uint16": ".png, .tif or .npy",
    "float32": ".tif, .pfm, .exr or .npy",
}


@dataclass(frozen=True)
class DepthFile:
    # (H, W) as stored: a PFM's scale field is not applied. Masked where the file marks no data.
    values: np.ndarray
    image: ImageFile

    def as_float(self, holes: np.ndarray | bool = False) -> "DepthFile":
        """As if an integer file held float32 in the same units, with 0 in `holes`."""
        if self.values.dtype.kind == "f":
            return self
        stored, alpha = self.image.stored, self.image.stored.alpha
        if alpha is not None:
            alpha = (alpha / self.image.white).astype(np.float32)
        stored = replace(stored, pixels=stored.pixels.astype(np.float32), alpha=alpha, white=None)
        values = np.where(holes | np.ma.getmask(self.values), 0, self.values).astype(np.float32)
        no_data = None if stored.no_data is None else 0
        return DepthFile(values, replace(self.image, stored=replace(stored, no_data=no_data)))


def read_depth(path: str | os.PathLike[str]) -> DepthFile:
    """The depth map in a file. Three equal channels count as one; colours are refused."""
    image = ImageFile.read(path, depth=True)
    values = image.pixels
    if values.ndim == 3:
        grey = np.ascontiguousarray(values[..., 0])
        if not all(np.array_equal(grey, values[..., other], equal_nan=True) for other in (1, 2)):
            raise ValueError(
                f"{path}: it is a colour picture, not a depth map: export the depth values "
                "themselves, such as a 16-bit grey PNG, or pick them from a folder with --include"
            )
        values = grey
    if image.stored.no_data is not None:
        with np.errstate(over="ignore"):  # some float32 files name the largest float64
            values = np.ma.masked_array(values, values == image.stored.no_data)
    return DepthFile(values, image)


def check_depth_output(depth: DepthFile, path: Path) -> None:
    """Refuses a format that would change the values."""
    format, dtype = depth.image.output_format(path), depth.values.dtype
    if not format.exact or dtype.name not in format.dtypes:
        remedy = _HOLDERS.get(dtype.name, ".npy")
        raise ValueError(f"{path}: {format.name} cannot hold {dtype} depths exactly: use {remedy}")


def write_depth(path: str | os.PathLike[str], values: np.ndarray, like: DepthFile) -> list[str]:
    """Writes `like` again with other values. Returns what `path` could not hold."""
    like.image.check_type(values)
    path = Path(path)
    check_depth_output(like, path)
    stored, lost = like.image.stored, []
    values = np.asarray(values)
    if stored.no_data is not None:
        if stored.no_data > 0:  # a depth that lands on the mark would become a hole
            values = np.where(values == stored.no_data, like.values, values)
        if like.image.output_format(path) not in (PNG, TIFF):
            lost.append(f"the note that {stored.no_data:g} marks a hole")
    if stored.white:
        values = np.minimum(values, stored.white)
    if stored.pixels.ndim == 3:
        values = np.dstack([values] * 3)
    return like.image.write(path, values, stored.alpha) + lost
