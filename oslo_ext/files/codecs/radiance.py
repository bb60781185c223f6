"""Radiance RGBE, with its header's lines (the exposure among them) kept."""

import re
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np

from ..raster import Format, Raster, UnusableFile, check_size

_PLAIN_HEADER = b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe"


def _sized(header: bytes, height: int, width: int) -> bytes:
    return header + f"\n\n-Y {height} +X {width}\n".encode()


def _read(path: Path) -> Raster:
    header, _, rest = path.read_bytes().partition(b"\n\n")
    if b"FORMAT=32-bit_rle_xyze" in header:
        raise UnusableFile("it holds XYZ colours: convert it to RGB first")
    size = re.match(rb"([-+][XY]) +(\d+) +([-+][XY]) +(\d+) *\n", rest)
    if not size:
        raise OSError("the header gives no size")
    if (size[1], size[3]) != (b"-Y", b"+X"):
        raise UnusableFile("it is stored flipped or turned: save it in the usual -Y +X order")
    height, width = int(size[2]), int(size[4])
    check_size(width, height)
    pixels = imagecodecs.rgbe_decode(_sized(_PLAIN_HEADER, height, width) + rest[size.end() :])
    extra_lines = set(header.splitlines()[1:]) - set(_PLAIN_HEADER.splitlines())
    names = ["the Radiance header's lines"] * bool(extra_lines)
    return Raster(pixels, native=header, native_names=names)


def _write(raster: Raster, file: BinaryIO) -> None:
    height, width = raster.pixels.shape[:2]
    pixels = np.broadcast_to(np.atleast_3d(raster.pixels), (height, width, 3))
    pixels = np.nan_to_num(pixels, posinf=2.0**126).clip(0)  # RGBE has no sign, NaN or infinity
    # The encoder truncates to 8 bits under the shared exponent, which would darken: round first.
    _, exponent = np.frexp(pixels.max(axis=2, keepdims=True))
    pixels = np.ldexp(np.rint(np.ldexp(pixels, 8 - exponent)), exponent - 8)
    body = bytes(imagecodecs.rgbe_encode(np.ascontiguousarray(pixels))).split(b"\n", 4)[4]
    file.write(_sized(raster.native or _PLAIN_HEADER, height, width) + body)


RADIANCE = Format("Radiance", (".hdr", ".pic"), rb"#\?", _read, _write, ("float32",), exact=False)
