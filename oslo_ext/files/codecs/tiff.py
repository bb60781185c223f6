"""TIFF, through tifffile. OpenCV misreads separate planes and alpha, and keeps no tags."""

import io
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from ..raster import Format, Raster, UnusableFile, check_size, split_alpha
from .tiff_tags import (
    ASCII,
    BYTE,
    UNDEFINED,
    Tag,
    byte_order,
    drop_far_notes,
    read_tags,
    write_tags,
)

_XMP, _ICC, _DESCRIPTION, _LAYERS, _SUBDIRECTORIES = 700, 34675, 270, 37724, 330
_NO_DATA = 42113  # GDAL's
# The tags that say how the pixels are stored, or where.
_STORAGE = {254, 255, 256, 257, 258, 259, 262, 263, 266, 273, 277, 278, 279, 280, 281, 284, 317}
_STORAGE |= {320, 322, 323, 324, 325, 330, 338, 339, 340, 341, 347, 513, 514, 529, 530, 531, 532}


def _channels(page: tifffile.TiffPage) -> np.ndarray:
    decoded_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression == 7  # JPEG
    colours = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.PALETTE: 1, PHOTOMETRIC.RGB: 3}.get(
        PHOTOMETRIC.RGB if decoded_to_rgb else PHOTOMETRIC(page.photometric)
    )
    if colours is None:
        raise UnusableFile(
            f"it is a {PHOTOMETRIC(page.photometric).name} TIFF: save it as RGB or grey"
        )
    if page.samplesperpixel > colours + 1 or page.imagedepth > 1:
        raise UnusableFile("it has more channels than grey or RGB with alpha: save those alone")
    if page.photometric == PHOTOMETRIC.PALETTE and page.samplesperpixel > 1:
        raise UnusableFile("it has both a palette and alpha: save it as RGB with alpha")
    channels = page.asarray()
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = np.asarray(page.colormap).T
        return (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)[channels]
    if page.bitspersample != 8 * channels.itemsize:
        raise UnusableFile(f"it is a {page.bitspersample}-bit TIFF: save it with 8, 16 or 32 bits")
    return np.moveaxis(channels, 0, -1) if page.axes.startswith("S") else channels


def _read(path: Path) -> Raster:
    with tifffile.TiffFile(path) as tiff, path.open("rb") as file:
        page = tiff.pages.first
        if page.is_dng or (page.is_reduced and page.subifds):  # the first image is only a preview
            raise UnusableFile("it is a camera's raw file: export it as a 16-bit TIFF first")
        check_size(page.imagewidth, page.imagelength)
        if any(
            not (other.aspage().is_reduced or other.aspage().is_mask) for other in tiff.pages[1:]
        ):
            raise UnusableFile(f"it holds {len(tiff.pages)} images: save them as separate files")
        if max(np.add(page.dataoffsets, page.databytecounts)) > tiff.filehandle.size:
            raise EOFError("the pixels run past the end of the file")
        channels = _channels(page)

        tags = read_tags(file)
        lost = ["the layers"] * (_LAYERS in tags)
        lost += ["the thumbnails or masks"] * (len(tiff.pages) > 1 or _SUBDIRECTORIES in tags)
        lost += ["the maker's notes"] * drop_far_notes(tags)
        xmp, icc = (getattr(tags.get(code), "data", b"") for code in (_XMP, _ICC))
        stale = {_DESCRIPTION} if page.is_shaped else set()  # tifffile's own note of the layout
        for code in _STORAGE | stale | {_XMP, _ICC, _LAYERS}:
            tags.pop(code, None)
        exif = io.BytesIO()
        if tags:
            write_tags(exif, tags, tiff.byteorder)
        return Raster(
            *split_alpha(channels),
            exif=exif.getvalue(),
            xmp=xmp,
            icc=icc,
            native=page.extrasamples,
            native_names=["the mark that its colours are premultiplied by alpha"]
            * (EXTRASAMPLE.ASSOCALPHA in page.extrasamples),
            lost=lost,
        )


def _read_depth(path: Path) -> Raster:
    raster = _read(path)
    tag = read_tags(io.BytesIO(raster.exif)).get(_NO_DATA)
    if not isinstance(tag, Tag):
        return raster
    return replace(raster, no_data=float(tag.data.strip(b"\0").replace(b",", b".")))


def _write(raster: Raster, file: BinaryIO) -> None:
    order, plain = byte_order(raster.exif), io.BytesIO()
    tifffile.imwrite(
        plain,
        raster.interleaved(),
        photometric="rgb" if raster.pixels.ndim == 3 else "minisblack",
        extrasamples=None if raster.alpha is None else raster.native or [EXTRASAMPLE.UNASSALPHA],
        compression="adobe_deflate",
        predictor=raster.pixels.dtype.kind != "f",
        byteorder=order,
        bigtiff=False,
        metadata=None,
        software=False,
    )
    described = read_tags(io.BytesIO(raster.exif))
    tags = read_tags(plain) | {code: tag for code, tag in described.items() if code not in _STORAGE}
    if raster.no_data is not None:
        text = str(raster.no_data).removesuffix(".0").encode() + b"\0"
        tags[_NO_DATA] = Tag(ASCII, len(text), text)
    for code, type, data in ((_XMP, BYTE, raster.xmp), (_ICC, UNDEFINED, raster.icc)):
        if data:
            tags[code] = Tag(type, len(data), data)
    write_tags(file, tags, order, plain.getbuffer())


TIFF = Format(
    "TIFF",
    (".tif", ".tiff"),
    rb"II[*+]\0|MM\0[*+]",
    _read,
    _write,
    ("int8", "int16", "int32", "uint32", "uint8", "uint16", "float16", "float32", "float64"),
    alpha=True,
    metadata_bytes=2**31,
    read_depth=_read_depth,
)
