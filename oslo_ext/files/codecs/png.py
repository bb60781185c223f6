"""PNG, through libpng. Pillow would cut 16-bit colour to 8 bits."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import imagecodecs
from PIL.PngImagePlugin import putchunk

from ..raster import Format, Raster, UnusableFile, check_size, split_alpha
from .jpeg import XMP_MARK

_HEADER_END = 33  # the signature and the IHDR chunk
_XMP_KEY = b"XML:com.adobe.xmp\0"
_RAW_KEYS = (b"Raw profile type xmp\0", b"Raw profile type exif\0", b"Raw profile type APP1\0")
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_COLOUR = {b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI"}
# Chunks tied to the palette or to the stored bits, which the decoder has already applied.
_APPLIED = {b"IHDR", b"PLTE", b"IDAT", b"tRNS", b"sBIT", b"hIST", b"bKGD", b"iDOT"}
_MAX_INFLATED = 2**26


def _chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 8
    while True:
        size, kind = struct.unpack_from(">I4s", data, start)
        if kind == b"IEND":
            return
        if kind != b"IDAT":
            yield kind, data[start + 8 : start + 8 + size]
        start += size + 12


def _inflate(data: bytes) -> bytes:
    return zlib.decompressobj().decompress(data, _MAX_INFLATED)


def _text(kind: bytes, body: bytes) -> bytes:
    """Of a tEXt, zTXt or iTXt chunk. ImageMagick's raw profiles are a name, a length, and hex."""
    key, _, text = body.partition(b"\0")
    if kind == b"iTXt":
        compressed, text = text[0], text[2:].split(b"\0", 2)[2]
    else:
        compressed, text = kind == b"zTXt", text[kind == b"zTXt" :]
    text = _inflate(text) if compressed else text
    return bytes.fromhex(text.split(None, 2)[2].decode()) if key.startswith(b"Raw") else text


def _read(path: Path) -> Raster:
    data = path.read_bytes()
    check_size(*struct.unpack_from(">II", data, 16))
    channels = imagecodecs.png_decode(data)
    exif = xmp = icc = b""
    kept, lost = [], []
    for kind, body in _chunks(data):
        if kind in _APPLIED:
            continue
        if kind == b"acTL":
            raise UnusableFile("it is an animation: save its frames as separate files")
        if kind == b"eXIf":
            exif = body.removeprefix(b"Exif\0\0")
        elif kind == b"iCCP":
            icc = _inflate(body.partition(b"\0")[2][1:])
        elif kind in _TEXT and body.startswith(_XMP_KEY):
            xmp = _text(kind, body)
        elif kind[3:].islower() or kind in _COLOUR or kind in (b"tIME", b"pCAL", b"sCAL"):
            kept.append((kind, body))  # a small last letter marks a chunk as safe to copy
        else:
            lost.append(f"the PNG's {kind.decode('latin-1')} chunk")
    for kind, body in kept.copy():  # ImageMagick's EXIF and XMP, if the standard chunks are absent
        if kind in _TEXT and body.startswith(_RAW_KEYS):
            with suppress(ValueError, IndexError, zlib.error):  # a broken one stays plain text
                profile = _text(kind, body).removeprefix(b"Exif\0\0")
                if profile.startswith((b"II", b"MM")):
                    exif = exif or profile
                else:
                    xmp = xmp or profile.removeprefix(XMP_MARK)
                if profile.removeprefix(XMP_MARK) in (exif, xmp):
                    kept.remove((kind, body))
    names = [f"the PNG's {kind.decode('latin-1')} chunk" for kind in dict(kept)]
    return Raster(*split_alpha(channels), None, exif, xmp, icc, kept, names, lost)


def _read_depth(path: Path) -> Raster:
    """A transparent grey level marks holes. The decoder has made an alpha channel of it."""
    raster, chunks = _read(path), dict(_chunks(path.read_bytes()))
    bits, colour_type = chunks[b"IHDR"][8:10]
    if raster.alpha is None or bits < 8 or colour_type not in (0, 2):  # grey, RGB
        return raster
    return replace(raster, alpha=None, no_data=int.from_bytes(chunks[b"tRNS"][:2]))


def _write(raster: Raster, file: BinaryIO) -> None:
    encoded = memoryview(imagecodecs.png_encode(raster.interleaved(), level=3))
    file.write(encoded[:_HEADER_END])
    if raster.icc:
        putchunk(file, b"iCCP", b"ICC profile\0\0" + zlib.compress(raster.icc))
    if raster.exif:
        putchunk(file, b"eXIf", raster.exif)
    if raster.xmp:
        putchunk(file, b"iTXt", _XMP_KEY + bytes(4) + raster.xmp)
    key = raster.no_data
    if raster.alpha is None and key is not None and key in range(256**raster.pixels.itemsize):
        channels = 1 if raster.pixels.ndim == 2 else 3
        putchunk(file, b"tRNS", int(key).to_bytes(2) * channels)
    for kind, body in raster.native or []:
        putchunk(file, kind, body)
    file.write(encoded[_HEADER_END:])


PNG = Format(
    "PNG",
    (".png",),
    rb"\x89PNG",
    _read,
    _write,
    ("uint8", "uint16"),
    alpha=True,
    metadata_bytes=2**31 - 64,
    max_side=1_000_000,
    read_depth=_read_depth,
)
