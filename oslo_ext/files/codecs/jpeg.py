"""JPEG, through Pillow."""

import io
import struct
import warnings
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from ..raster import PAST_THE_LIMIT, Format, Raster, UnusableFile, check_size
from ..xmp import GPANO

_QUALITY = 95
_END_OF_IMAGE = b"\xff\xd9"
_JFIF, _EXIF, XMP_MARK = b"JFIF\0", b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_SEGMENT_BYTES = 65533
_JFIF_END = 20  # in what the encoder writes
_REWRITTEN = (b"Adobe", _EXIF, b"ICC_PROFILE\0")  # segments that are written afresh
# Segments that point at data after the picture, which is not copied.
_POINTERS = (b"MPF\0", b"urn:iso:std:iso:ts:21496")
_SIGNATURE_SEGMENT = "APP11"


def _segment(name: str, body: bytes) -> bytes:
    marker = 0xFFFE if name == "COM" else 0xFFE0 + int(name.removeprefix("APP"))
    return struct.pack(">HH", marker, len(body) + 2) + body


def _read(path: Path) -> Raster:
    data = path.read_bytes()
    stream = io.BytesIO(data)
    try:  # Pillow warns of sizes within our limit, and refuses only those past it
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = JpegImageFile(stream)
    except Image.DecompressionBombError as error:
        raise UnusableFile(f"it is {PAST_THE_LIMIT}") from error
    check_size(*image.size)
    if image.mode not in ("L", "RGB"):
        raise UnusableFile(f"it is a {image.mode} JPEG: convert it to RGB first")
    # libjpeg would take the zeros that pad an unfinished download for picture.
    end = data.find(_END_OF_IMAGE, stream.tell())
    if end < 0:
        raise EOFError("the picture has no end")

    # A tool that injects GPano tags may add a packet of its own, and leave the first.
    packets = [body for _, body in image.applist if body.startswith(XMP_MARK)]
    packet = max(packets, key=lambda body: GPANO.encode() in body, default=b"")
    kept, lost = [], []
    for name, body in image.applist:
        if name == _SIGNATURE_SEGMENT:
            lost = ["the content credentials or other APP11 data"]
        elif name == "COM" or not (body == packet or body.startswith(_REWRITTEN + _POINTERS)):
            kept.append((name, body))
    if trailer := data[end + 2 :].strip(b"\0\xff\r\n"):
        gain_map = any(mark in trailer for mark in (b"hdr-gain-map", b"HDRGainMap", _POINTERS[1]))
        other = f"{len(trailer):,} bytes after the picture (a preview, a video or a maker's data)"
        lost.append("the HDR gain map" if gain_map else other)

    return Raster(
        np.asarray(image),
        exif=image.info.get("exif", b"").removeprefix(_EXIF),
        xmp=packet.removeprefix(XMP_MARK),
        icc=image.info.get("icc_profile") or b"",
        native=kept,
        native_names=[f"the JPEG's {name} data" for name in dict(kept) if name != "APP0"],
        lost=lost,
    )


def _write(raster: Raster, file: BinaryIO) -> None:
    encoded = io.BytesIO()
    Image.fromarray(raster.pixels).save(
        encoded, "JPEG", quality=_QUALITY, subsampling="4:4:4", icc_profile=raster.icc
    )
    room = _SEGMENT_BYTES - len(_EXIF)  # some cameras' EXIF runs over several segments
    tags = [_EXIF + raster.exif[start : start + room] for start in range(0, len(raster.exif), room)]
    tags += [XMP_MARK + raster.xmp] * bool(raster.xmp)
    segments = [("APP1", body) for body in tags] + (raster.native or [])
    segments.sort(key=lambda segment: segment[0] != "APP0")
    # A file opens with JFIF or with EXIF. The encoder's own JFIF serves if there is neither.
    opened = raster.exif or any(body.startswith(_JFIF) for _, body in segments)
    file.write(encoded.getbuffer()[: 2 if opened else _JFIF_END])
    file.write(b"".join(_segment(*segment) for segment in segments))
    file.write(encoded.getbuffer()[_JFIF_END:])


JPEG = Format(
    "JPEG",
    (".jpg", ".jpeg", ".jpe", ".jfif"),
    rb"\xff\xd8\xff",
    _read,
    _write,
    ("uint8",),
    exact=False,
    metadata_bytes=_SEGMENT_BYTES - len(XMP_MARK),
    max_side=65500,
)
