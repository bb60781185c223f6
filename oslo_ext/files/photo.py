"""Photos: 8-bit, 16-bit or floating point, grey or RGB."""

import os
from pathlib import Path

import numpy as np

from .codecs.exr import EXR
from .codecs.netpbm import PNM
from .codecs.radiance import RADIANCE
from .image import ImageFile

_FAR_PAST_WHITE = 4


def read_photo(path: str | os.PathLike[str]) -> ImageFile:
    """The photo in a file. Its `pixels` are upright, RGB or grey, and of the file's own type."""
    photo = ImageFile.read(path)
    dtype = photo.stored.pixels.dtype
    if dtype.kind != "f" and dtype.name not in ("uint8", "uint16"):
        raise ValueError(f"{path}: its values are {dtype}: a photo has uint8, uint16 or float ones")
    return photo


def is_linear(photo: ImageFile) -> bool:
    """Whether the values are light itself, as those of Radiance and OpenEXR are. Other formats with
    floats do not say, but display values stay near 0 to 1 even with noise."""
    pixels = photo.stored.pixels
    if photo.format in (RADIANCE, EXR):
        return True
    return pixels.dtype.kind == "f" and bool(((pixels > _FAR_PAST_WHITE) & (pixels < np.inf)).any())


def output_dtype(photo: ImageFile, path: Path) -> np.dtype:
    """The type that `path` will hold: the photo's own, or the format's nearest to it."""
    format, dtype = photo.output_format(path), photo.stored.pixels.dtype
    if dtype.name in format.dtypes:
        return dtype
    alike = [name for name in format.dtypes if np.dtype(name).kind == dtype.kind]
    if not alike:
        kind = "floating-point" if dtype.kind == "f" else "integer"
        raise ValueError(
            f"{path}: {format.name} cannot hold the {kind} values of {photo.path.name}: "
            f"use {photo.format.suffixes[0]}"
        )
    return np.dtype(alike[-1])


def write_photo(path: str | os.PathLike[str], pixels: np.ndarray, like: ImageFile) -> list[str]:
    """Writes `like` again with other pixels. Returns what `path` could not hold."""
    like.check_type(pixels)
    path = Path(path)
    format, dtype, alpha = like.output_format(path), output_dtype(like, path), like.stored.alpha
    lost = [f"all but {8 * dtype.itemsize} bits of each value"] * (dtype.itemsize < pixels.itemsize)
    if format is RADIANCE and like.format is not RADIANCE:
        lost = ["all but 8 bits of each value"]
        lost += ["the negative, NaN or infinite values"] * (
            not 0 <= pixels.min() <= pixels.max() < np.inf
        )
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            pixels = pixels.astype(dtype, copy=False)
        if not (finite := np.isfinite(pixels)).all() and np.isfinite(like.pixels[~finite]).any():
            raise ValueError(f"{path}: not written, since finite values became NaN or infinite")
        alpha = alpha if alpha is None or dtype == like.stored.pixels.dtype else alpha.astype(dtype)
    elif format is PNM:
        pixels = np.minimum(pixels, like.white)
    elif (white := np.iinfo(dtype).max) != like.white:
        levels = np.rint(np.arange(65536) * (white / like.white)).clip(0, white).astype(dtype)
        pixels, alpha = levels[pixels], None if alpha is None else levels[alpha]
    return like.write(path, pixels, alpha) + lost
