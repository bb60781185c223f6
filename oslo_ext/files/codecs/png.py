"""PNG, through libpng. Pillow would cut 16-bit colour to 8 bits."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import imagecodecs
from PIL.PngImagePlugin import putchunk

from ..raster import Format, Raster, UnusableFile, check_size, split_alpha

_HEADER_END = 33  # the signature and the IHDR chunk
_XMP_KEY = b"XML:com.adobe.xmp\0"
_COLOUR = {b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI"}
# Those tied to the palette or to the stored bits, which the decoder has already applied.
_APPLIED = {b"IHDR", b"PLTE", b"IDAT", b"tRNS", b"sBIT", b"hIST", b"bKGD", b"iDOT"}
_MAX_INFLATED = 2**26


def _chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 8
    while True:
        size, kind = struct.unpack_from(">I4s", data, start)
        if kind == b"IEND":
            return
        if kind not in _APPLIED:
            yield kind, data[start + 8 : start + 8 + size]
        start += size + 12


def _inflate(data: bytes) -> bytes:
    return zlib.decompressobj().decompress(data, _MAX_INFLATED)


def _read(path: Path) -> Raster:
    data = path.read_bytes()
    check_size(*struct.unpack_from(">II", data, 16))
    channels = imagecodecs.png_decode(data)
    exif = xmp = icc = b""
    kept, lost = [], []
    for kind, body in _chunks(data):
        if kind == b"acTL":
            raise UnusableFile("it is an animation: save its frames as separate files")
        if kind == b"eXIf":
            exif = body.removeprefix(b"Exif\0\0")
        elif kind == b"iCCP":
            icc = _inflate(body.partition(b"\0")[2][1:])
        elif kind == b"iTXt" and body.startswith(_XMP_KEY):
            compressed, text = body[len(_XMP_KEY)], body[len(_XMP_KEY) + 2 :].split(b"\0", 2)[2]
            xmp = _inflate(text) if compressed else text
        elif kind[3:].islower() or kind in _COLOUR or kind in (b"tIME", b"pCAL", b"sCAL"):
            kept.append((kind, body))  # a small last letter marks a chunk as safe to copy
        else:
            lost.append(f"the PNG's {kind.decode('latin-1')} chunk")
    names = [f"the PNG's {kind.decode('latin-1')} chunk" for kind in dict(kept)]
    return Raster(*split_alpha(channels), None, exif, xmp, icc, kept, names, lost)


def _write(raster: Raster, file: BinaryIO) -> None:
    encoded = memoryview(imagecodecs.png_encode(raster.interleaved(), level=3))
    file.write(encoded[:_HEADER_END])
    if raster.icc:
        putchunk(file, b"iCCP", b"ICC profile\0\0" + zlib.compress(raster.icc))
    if raster.exif:
        putchunk(file, b"eXIf", raster.exif)
    if raster.xmp:
        putchunk(file, b"iTXt", _XMP_KEY + bytes(4) + raster.xmp)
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
)
