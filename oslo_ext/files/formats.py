"""The image formats: which one a file is in, and which one a name asks for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .codecs.exr import EXR
from .codecs.jpeg import JPEG
from .codecs.netpbm import PFM, PNM
from .codecs.npy import NPY
from .codecs.png import PNG
from .codecs.radiance import RADIANCE
from .codecs.tiff import TIFF
from .codecs.webp import WEBP
from .raster import Format, Raster, UnusableFile

FORMATS = (JPEG, PNG, TIFF, WEBP, RADIANCE, EXR, PNM, PFM, NPY)
_BY_SUFFIX = {suffix: format for format in FORMATS for suffix in format.suffixes}
SUFFIXES = tuple(_BY_SUFFIX)
SKY_MAP_SUFFIXES = tuple(name + end for name in (".fits", ".fit", ".fts") for end in ("", ".gz"))


def is_sky_map(path: Path) -> bool:
    return path.name.lower().endswith(SKY_MAP_SUFFIXES)


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turns a decoder's failure into a ValueError that names the file and the cause."""
    try:
        yield
    except UnusableFile as error:
        raise ValueError(f"{path}: {error}") from error
    except Exception as error:  # bytes that make no sense raise all sorts in the libraries
        if isinstance(error, ImportError | MemoryError) or getattr(error, "errno", None):
            raise
        raise ValueError(
            f"{path}: the {kind} file is truncated or damaged ({error}): copy or export it again"
        ) from error


def read_raster(path: Path, *, depth: bool = False) -> tuple[Raster, Format]:
    """The image in a file, whose format is told by its content, whatever its name."""
    with path.open("rb") as file:
        start = file.read(16)
    for format in FORMATS:
        if re.match(format.signature, start, re.DOTALL):
            with reading(path, format.name):
                raster = (format.read_depth if depth and format.read_depth else format.read)(path)
                if raster.pixels.dtype.name not in format.dtypes:
                    raise UnusableFile(
                        f"its values are {raster.pixels.dtype}: save them as float32"
                    )
                return raster, format
    if not start:
        raise ValueError(f"{path}: the file is empty")
    names = ", ".join(format.name for format in FORMATS)
    raise ValueError(f"{path}: it is not an image in a known format: convert it to one of {names}")


def format_named_by(path: Path) -> Format:
    """The format that an output's extension asks for."""
    if (suffix := path.suffix.lower()) not in _BY_SUFFIX:
        raise ValueError(f"{path}: give the output one of the extensions {' '.join(SUFFIXES)}")
    return _BY_SUFFIX[suffix]
