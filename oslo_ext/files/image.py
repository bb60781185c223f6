"""An image file, upright in memory, that can be written again with other pixels."""

import io
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from . import xmp
from .codecs import exr
from .codecs.tiff_tags import Tag, byte_order, number, read_tags
from .formats import format_named_by, read_raster
from .raster import Format, Raster

# For each EXIF orientation: whether to swap rows with columns, then the step down and across.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_UNDONE_BY = {6: 8, 8: 6}
_ORIENTATION_TAG = 274


def _turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    swap, down, across = _TURNS.get(orientation, (False, 1, 1))
    return (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]


def _orientation(exif: bytes) -> int:
    """Broken EXIF has no tags, and viewers show its picture as it is stored."""
    tag = read_tags(io.BytesIO(exif)).get(_ORIENTATION_TAG)
    if not isinstance(tag, Tag):
        return 1
    return number(tag.data[: len(tag.data) // tag.items], byte_order(exif))


@dataclass(frozen=True)
class ImageFile:
    path: Path
    format: Format
    stored: Raster
    orientation: int

    @classmethod
    def read(cls, path: str | os.PathLike[str], *, depth: bool = False) -> "ImageFile":
        raster, format = read_raster(Path(path), depth=depth)
        return cls(Path(path), format, raster, _orientation(raster.exif))

    @cached_property
    def pixels(self) -> np.ndarray:
        """(H, W) or (H, W, 3) RGB, upright, in the file's own type, without alpha."""
        return np.ascontiguousarray(_turned(self.stored.pixels, self.orientation))

    @property
    def white(self) -> float:
        """The value of full brightness: 1 for floats, which may pass it."""
        dtype = self.stored.pixels.dtype
        return 1.0 if dtype.kind == "f" else self.stored.white or np.iinfo(dtype).max

    def check_type(self, values: np.ndarray) -> None:
        """Values of another type are on another scale. Floats of any width are alike."""
        dtype = self.stored.pixels.dtype
        if values.dtype.name != dtype.name and not values.dtype.kind == dtype.kind == "f":
            raise TypeError(f"{self.path} holds {dtype} values, not {values.dtype}: use astype")

    def output_format(self, path: Path) -> Format:
        """The format that `path` will be written in. Raises if it cannot hold this image."""
        same_name = path.suffix.lower() == self.path.suffix.lower()
        format = self.format if same_name else format_named_by(path)
        if max(self.stored.pixels.shape[:2]) > format.max_side:
            raise ValueError(
                f"{path}: {format.name} holds at most {format.max_side} pixels a side: use .tif"
            )
        if format is exr.EXR:
            exr.library()
        return format

    def write(self, path: Path, pixels: np.ndarray, alpha: np.ndarray | None) -> list[str]:
        """Writes upright `pixels` and stored `alpha`, whole or not at all. Lists what is lost."""
        format, source = self.output_format(path), self.stored
        lost = list(source.lost)
        packet = xmp.without(source.xmp, xmp.APPENDED_DATA)
        raster = replace(source, pixels=pixels, alpha=alpha, xmp=packet)
        if format is not self.format:
            lost += source.native_names
            raster = replace(raster, native=None, xmp=xmp.without(packet, xmp.EXTENDED_PACKET))
            if alpha is not None and not format.alpha:
                lost.append("the alpha channel")
                raster = replace(raster, alpha=None)
            if len(raster.exif) > format.metadata_bytes:
                lost.append("the EXIF tags")
                raster = replace(raster, exif=b"")
            if len(raster.xmp) > format.metadata_bytes:
                sphere = xmp.values(raster.xmp, xmp.GPANO)
                lost.append("the XMP tags" + ", which viewers need to show a sphere" * bool(sphere))
                raster = replace(raster, xmp=b"")
            if raster.icc and not format.metadata_bytes:
                lost.append("the ICC profile")
        if raster.exif:
            undo = _UNDONE_BY.get(self.orientation, self.orientation)
            raster = replace(raster, pixels=_turned(pixels, undo))
        elif raster.alpha is not None:
            raster = replace(raster, alpha=_turned(raster.alpha, self.orientation))
        format.write(raster, path, self.path)
        return lost
