"""HEALPix maps in FITS tables, gzipped or not. Only the values of the map's columns change."""

import gzip
import io
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from astropy.io import fits

from ..atomic import atomic_path
from .formats import is_sky_map, reading
from .raster import UnusableFile

MAX_NSIDE = 4096
_UNSEEN = -1.6375e30
_ORDERS = {"RING": "ring", "NESTED": "nested", "NEST": "nested"}
_BLOCK_BYTES = 2880
# Hit counts, masks and errors, by the names of WMAP's, Planck's and HEALPix's own files.
_NO_SIGNAL = re.compile(r"N_?OBS|N?_?HITS?|.*MASK|.*_COV|VARIANCE|SERROR|WEIGHTS?", re.IGNORECASE)


@dataclass(frozen=True)
class SkyMapFile:
    hdus: fits.HDUList
    table: fits.BinTableHDU
    order: str
    nside: int
    columns: list[str]  # those that hold a map to denoise
    pixels: np.ndarray | slice  # the pixel that each stored value belongs to

    def values(self, column: str) -> np.ndarray:
        """One column on the whole sphere, as floats, with NaN wherever there is no data."""
        stored = np.ravel(self.table.data[column])
        holes = ~np.isfinite(stored) | np.isclose(stored, _UNSEEN)
        null = self.table.columns[column].null
        for mark in (self.table.header.get("BAD_DATA"), null):
            if isinstance(mark, int | float):
                holes |= stored == mark
        if null is not None:  # the standard has it before scaling, and astropy writes it after
            holes |= np.ravel(self._unscaled(column)) == null
        sphere = np.full(12 * self.nside**2, np.nan, np.result_type(stored.dtype, np.float32))
        sphere[self.pixels] = np.where(holes, np.nan, stored)
        return sphere

    def update(self, column: str, values: np.ndarray) -> None:
        """Takes new `values` for a column. Its holes keep the marks that they have."""
        stored = self.table.data[column]
        known = ~np.isnan(self.values(column)[self.pixels]).reshape(stored.shape)
        values = values[self.pixels].reshape(stored.shape)[known]
        if (dtype := self._unscaled(column).dtype).kind != "f":
            form, limits = self.table.columns[column], np.iinfo(dtype)
            scale, zero = float(form.bscale or 1), float(form.bzero or 0)
            steps = np.rint((values.astype(float) - zero) / scale).clip(limits.min, limits.max)
            values = np.where(steps == form.null, stored[known], steps * scale + zero)
        stored[known] = values

    def _unscaled(self, column: str) -> np.ndarray:
        """As in the file, before TSCAL and TZERO."""
        return self.table.data.view(np.ndarray)[column]


def _open(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path) if gzipped else path.open("rb"))


def _checked_bytes(file: BinaryIO) -> tuple[bytes, int]:
    """The file's bytes and the index of its map. astropy would take a cut file for a short one."""
    index, tables = 0, []
    while file.read(8) in (b"SIMPLE  ", b"XTENSION"):
        file.seek(-8, io.SEEK_CUR)
        header = fits.Header.fromfile(file)
        if header.get("XTENSION") == "BINTABLE":
            if (nside := int(header.get("NSIDE", 0))) > MAX_NSIDE:
                raise UnusableFile(
                    f"nside {nside} is past the limit of {MAX_NSIDE}: reduce it first"
                )
            tables += [index] * ("ORDERING" in header or "PIXTYPE" in header)
        if header.data_size:
            file.seek(header.data_size - 1, io.SEEK_CUR)
            if not file.read(1):
                raise EOFError("the data ends early")
            file.read(-header.data_size % _BLOCK_BYTES)
        index += 1
    if not index:
        raise UnusableFile("it is not a FITS file")
    if not tables:
        raise UnusableFile("it holds no HEALPix map: no table has ORDERING = 'RING' or 'NESTED'")
    if len(tables) > 1:
        raise UnusableFile(f"it holds {len(tables)} HEALPix tables: save them as separate files")
    file.seek(0)
    data = file.read()
    return data + bytes(-len(data) % _BLOCK_BYTES), tables[0]


def _order(header: fits.Header) -> str:
    ordering = str(header.get("ORDERING", "")).strip().upper()
    if ordering == "NUNIQ":
        raise UnusableFile("it is a multi-order map: flatten it to one nside first")
    if ordering not in _ORDERS:
        raise UnusableFile(f"its ORDERING is {ordering!r}: set it to 'RING' or 'NESTED'")
    return _ORDERS[ordering]


def _chosen_columns(table: fits.BinTableHDU, names: list[str], wanted: Sequence[str]) -> list[str]:
    kinds = {name: table.data[name].dtype.kind for name in names}
    numeric = {name.upper(): name for name in names if kinds[name] in "fiu"}
    if not numeric:
        raise UnusableFile("its table has no column of numbers")
    for name in wanted:
        if name.upper() not in numeric:
            raise UnusableFile(
                f"it has no column {name}: choose from {', '.join(numeric.values())}"
            )
    signals = [name for name in numeric.values() if not _NO_SIGNAL.fullmatch(name)]
    signals = signals or [*numeric.values()]
    # Beside floats, integers are hit counts or flags.
    floats = [name for name in signals if kinds[name] == "f"]
    return [*dict.fromkeys(numeric[name.upper()] for name in wanted)] or floats or signals


def read_sky_map(path: str | os.PathLike[str], columns: Sequence[str] = ()) -> SkyMapFile:
    """The HEALPix table in a FITS file: the named columns, or else those that hold a signal."""
    path = Path(path)
    with reading(path, "FITS"), _open(path) as file:
        data, index = _checked_bytes(file)
        hdus = fits.open(io.BytesIO(data), lazy_load_hdus=False, do_not_scale_image_data=True)
        table = hdus[index]
        header, names = table.header, list(table.columns.names)
        order = _order(header)
        explicit = header.get("INDXSCHM") == "EXPLICIT" or names[0].upper() == "PIXEL"
        chosen = _chosen_columns(table, names[1:] if explicit else names, columns)
        counts = {table.data[name].size for name in chosen}
        nside = int(header.get("NSIDE", math.isqrt(max(counts) // 12)))
        pixels = np.ravel(table.data[names[0]]).astype(np.int64) if explicit else slice(None)
        expected = pixels.size if isinstance(pixels, np.ndarray) else 12 * nside**2
        if counts != {expected} or not 0 < nside <= MAX_NSIDE:
            raise UnusableFile(
                f"its columns hold {max(counts)} values, which do not fit nside {nside}"
            )
        if order == "nested" and nside.bit_count() != 1:
            raise UnusableFile(f"a NESTED map's nside is a power of two, not {nside}")
        if isinstance(pixels, np.ndarray) and ((pixels < 0) | (pixels >= 12 * nside**2)).any():
            raise UnusableFile(
                f"its {names[0]} column has numbers that are no pixels at nside {nside}"
            )
    return SkyMapFile(hdus, table, order, nside, chosen, pixels)


def check_sky_map_output(path: Path) -> None:
    if not is_sky_map(path):
        raise ValueError(f"{path}: a sky map is written as .fits or .fits.gz")


def write_sky_map(path: str | os.PathLike[str], sky: SkyMapFile) -> None:
    """Writes every HDU, whole or not at all, and gzipped if the name says so."""
    path = Path(path)
    check_sky_map_output(path)
    if "CHECKSUM" in sky.table.header:
        sky.table.add_checksum()
    elif "DATASUM" in sky.table.header:
        sky.table.add_datasum()
    encoded = io.BytesIO()
    sky.hdus.writeto(encoded, output_verify="ignore")
    data = encoded.getbuffer()
    with atomic_path(path) as partial:
        partial.write_bytes(gzip.compress(data, 4) if path.suffix.lower() == ".gz" else data)
