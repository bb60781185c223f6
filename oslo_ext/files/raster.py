"""An image as a file stores it, and the description of a file format."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..atomic import atomic_path

MAX_PIXELS = 16384 * 8192
PAST_THE_LIMIT = f"past the limit of {MAX_PIXELS:,} pixels (16384x8192): reduce the image first"


class UnusableFile(ValueError):
    """The file is sound, but holds something that cannot be denoised."""


@dataclass(frozen=True)
class Raster:
    """Pixels in the file's own type and orientation, with everything else that it holds."""

    pixels: np.ndarray  # (H, W) or (H, W, 3) RGB
    alpha: np.ndarray | None = None
    white: int | None = None  # the largest value allowed, where the file states one
    exif: bytes = b""  # from the TIFF header on
    xmp: bytes = b""
    icc: bytes = b""
    native: Any = None  # data that only this format's codec understands, and can write again
    native_names: list[str] = field(default_factory=list)  # that data's names, for warnings
    lost: list[str] = field(default_factory=list)  # what no output will hold
    no_data: float | None = None  # the value that marks a depth map's holes, if the file names one
    crop: tuple[int, int, int] | None = None  # a larger frame's width and height, and our top in it

    def interleaved(self) -> np.ndarray:
        """The pixels with alpha, if any, as their last channel."""
        if self.alpha is None:
            return np.ascontiguousarray(self.pixels)
        return np.dstack([self.pixels, self.alpha])


@dataclass(frozen=True)
class Format:
    """A file format, and what it can hold."""

    name: str
    suffixes: tuple[str, ...]
    signature: bytes  # a regular expression for the file's first bytes
    read: Callable[[Path], Raster]
    encode: Callable[[Raster, BinaryIO], None]
    dtypes: tuple[str, ...]  # the widest integer type, and the widest float type, come last
    exact: bool = True  # whether every value is stored as it is
    alpha: bool = False
    metadata_bytes: int = 0  # the room for each of EXIF and XMP; a format with none has no ICC
    max_side: int = MAX_PIXELS
    read_depth: Callable[[Path], Raster] | None = None  # where a depth map is read differently

    def write(self, raster: Raster, path: Path, source: Path | None = None) -> None:
        """Whole or not at all. It is encoded in memory, since some encoders ignore a full disk."""
        encoded = io.BytesIO()
        self.encode(raster, encoded)
        with atomic_path(path, source) as partial:
            partial.write_bytes(encoded.getbuffer())


def check_size(width: int, height: int) -> None:
    """Refuses an image by its header, before any of it is decoded."""
    if width < 1 or height < 1:
        raise UnusableFile(f"the image is empty ({width}x{height})")
    if width * height > MAX_PIXELS:
        raise UnusableFile(f"{width}x{height} is {PAST_THE_LIMIT}")


def split_alpha(channels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Grey or RGB pixels, and alpha if there is any, from one to four interleaved channels."""
    channels = np.atleast_3d(channels)
    count = channels.shape[2]
    pixels = channels[..., 0] if count < 3 else channels[..., :3]
    return pixels, channels[..., -1] if count in (2, 4) else None
