"""PGM, PPM and PFM, with values as stored: libraries rescale them by the last header field."""

import re
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..raster import Format, Raster, UnusableFile, check_size

_COMMENT = rb"#[^\r\n]*+"
_FIELD = rb"(?:\s|" + _COMMENT + rb")++([^\s#]++)"


def _parse(data: bytes) -> tuple[bytes, tuple[int, ...], bytes, int]:
    """The kind, the array's shape, the last field, and where the values start."""
    header = re.match(rb"P(.)" + _FIELD * 3 + rb"\s", data)
    if not header or not (header[2].isdigit() and header[3].isdigit()):
        raise OSError("the header is not whole")
    width, height = int(header[2]), int(header[3])
    check_size(width, height)
    shape = (height, width, 3) if header[1] in b"36F" else (height, width)
    return header[1], shape, header[4], header.end()


def _binary(data: bytes, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    if len(data) - start == size + 1 and data[start - 1 : start + 1] == b"\r\n":
        start += 1  # the header's lines end as on Windows
    if len(data) - start < size:
        raise EOFError(f"{len(data) - start} bytes of values, not {size}")
    if data[start + size :].strip():
        raise UnusableFile("it holds more values than its header says")
    stored = np.frombuffer(data, dtype, size // dtype.itemsize, start)
    return stored.reshape(shape).astype(dtype.newbyteorder("="))


def _header(kind: str, comments: list[bytes], pixels: np.ndarray, last: str) -> bytes:
    size = f"{pixels.shape[1]} {pixels.shape[0]}"
    return b"\n".join([f"P{kind}".encode(), *comments, size.encode(), last.encode(), b""])


def _read_integers(path: Path) -> Raster:
    data = path.read_bytes()
    kind, shape, last, start = _parse(data)
    if not last.isdigit() or not 0 < int(last) < 65536:
        raise OSError("the largest value in the header must be 1 to 65535")
    dtype = np.dtype("u1" if int(last) < 256 else ">u2")
    if kind in b"56":
        pixels = _binary(data, start, shape, dtype)
    else:
        pixels = np.array(re.sub(_COMMENT, b"", data[start:]).split(), np.uint16)
        if pixels.size != np.prod(shape):
            raise EOFError(f"{pixels.size} values, not {np.prod(shape)}")
    if pixels.max() > int(last):
        raise UnusableFile(f"it has values above {int(last)}, the largest that its header allows")
    comments = re.findall(_COMMENT, data[:start])
    return Raster(
        pixels.reshape(shape).astype(dtype.newbyteorder("="), copy=False),
        white=int(last),
        native=comments,
        native_names=["the header's comments"] * bool(comments),
    )


def _write_integers(raster: Raster, file: BinaryIO) -> None:
    pixels = raster.pixels
    white = raster.white or np.iinfo(pixels.dtype).max
    header = _header("6" if pixels.ndim == 3 else "5", raster.native or [], pixels, str(white))
    file.write(header + pixels.astype(pixels.dtype.newbyteorder(">")).tobytes())


def _float_type(scale: str) -> np.dtype:
    return np.dtype("<f4" if float(scale) < 0 else ">f4")


def _read_floats(path: Path) -> Raster:
    data = path.read_bytes()
    _, shape, last, start = _parse(data)
    scale = last.decode("latin-1")
    return Raster(
        _binary(data, start, shape, _float_type(scale))[::-1].copy(),  # the last row comes first
        native=scale,
        native_names=[f"the PFM scale field ({scale})"] * (abs(float(scale)) != 1),
    )


def _write_floats(raster: Raster, file: BinaryIO) -> None:
    pixels, scale = raster.pixels, raster.native or "-1.0"
    header = _header("F" if pixels.ndim == 3 else "f", [], pixels, scale)
    file.write(header + pixels[::-1].astype(_float_type(scale)).tobytes())


PNM = Format(
    "PGM/PPM",
    (".pgm", ".ppm", ".pnm"),
    rb"P[2356][\s#]",
    _read_integers,
    _write_integers,
    ("uint8", "uint16"),
)
PFM = Format("PFM", (".pfm",), rb"P[fF]\s", _read_floats, _write_floats, ("float32",))
