"""Depth maps, in the type and the units that their files have."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .image import ImageFile

SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".pnm", ".pfm", ".npy", ".exr")


@dataclass(frozen=True)
class DepthFile:
    values: np.ndarray  # (H, W) as stored: a PFM's scale field is kept, and not applied
    image: ImageFile


def read_depth(path: str | os.PathLike[str]) -> DepthFile:
    """The depth map in a file. Three equal channels count as one; colours are refused."""
    image = ImageFile.read(path)
    values = image.pixels
    if values.ndim == 3:
        grey = np.ascontiguousarray(values[..., 0])
        if not all(np.array_equal(grey, values[..., other], equal_nan=True) for other in (1, 2)):
            raise ValueError(
                f"{path}: it is a colour picture, not a depth map: export the depth values "
                "themselves, such as a 16-bit grey PNG"
            )
        values = grey
    return DepthFile(values, image)


def check_depth_output(depth: DepthFile, path: Path) -> None:
    """Refuses a format that would change the values."""
    format, dtype = depth.image.output_format(path), depth.values.dtype
    if not format.exact or dtype.name not in format.dtypes:
        remedy = ".png, .tif or .npy" if dtype.name in ("uint8", "uint16") else ".npy"
        raise ValueError(f"{path}: {format.name} cannot hold {dtype} depths exactly: use {remedy}")


def write_depth(path: str | os.PathLike[str], values: np.ndarray, like: DepthFile) -> list[str]:
    """Writes `like` again with other values. Returns what `path` could not hold."""
    like.image.check_type(values)
    path = Path(path)
    check_depth_output(like, path)
    stored = like.image.stored
    if stored.white:
        values = np.minimum(values, stored.white)
    if stored.pixels.ndim == 3:
        values = np.dstack([values] * 3)
    return like.image.write(path, values, stored.alpha)
