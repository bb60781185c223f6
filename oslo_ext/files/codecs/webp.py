"""WebP, through Pillow. It is written without loss."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image
from PIL.WebPImagePlugin import WebPImageFile

from ..raster import Format, Raster, UnusableFile, check_size, split_alpha


def _read(path: Path) -> Raster:
    with WebPImageFile(path) as image:
        check_size(*image.size)
        if image.n_frames > 1:
            raise UnusableFile("it is an animation: save its frames as separate files")
        return Raster(
            *split_alpha(np.asarray(image)),
            exif=image.info.get("exif", b"").removeprefix(b"Exif\0\0"),
            xmp=image.info.get("xmp", b""),
            icc=image.info.get("icc_profile", b""),
        )


def _write(raster: Raster, file: BinaryIO) -> None:
    Image.fromarray(raster.interleaved()).save(
        file,
        "WEBP",
        lossless=True,
        exact=True,  # keeps the colours under transparent pixels
        quality=25,  # without loss, this and the method set only the effort
        method=2,
        exif=raster.exif,
        xmp=raster.xmp,
        icc_profile=raster.icc,
    )


WEBP = Format(
    "WebP",
    (".webp",),
    rb"RIFF....WEBP",
    _read,
    _write,
    ("uint8",),
    alpha=True,
    metadata_bytes=2**31,
    max_side=16383,
)
