"""HEALPix maps in FITS tables, gzipped or not. Only the values of the map's columns change."""

import gzip
import io
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from astropy.io import fits

from ..atomic import atomic_path
from .formats import is_sky_map, reading
from .raster import UnusableFile
from .sky_columns import hits_column, signal_columns, variance_column

MAX_NSIDE = 4096
# What a gzipped file may inflate to.
_MAX_BYTES = 16 << 30
_MAX_PIXEL_BYTES = 1024  # in a HEALPix table, for each pixel of its sphere
_MAX_OTHER_BYTES = 256 << 20  # outside those tables
_MAX_HEADER_BYTES = 8 << 20  # in all headers together
_UNSEEN = -1.6375e30
_ORDERS = {"RING": "ring", "NESTED": "nested", "NEST": "nested"}
_BLOCK_BYTES = 2880
_CARD_BYTES = 80


@dataclass(frozen=True)
class SkyMapFile:
    """One HEALPix table, and the file that it lies in."""

    path: Path
    hdus: fits.HDUList
    table: fits.BinTableHDU
    order: str
    nside: int
    columns: list[str]  # those that hold a map to denoise
    pixels: np.ndarray | None  # the pixel of each stored value, unless all are stored in order

    @property
    def maps(self) -> list[str]:
        """Every column that has a number for each stored pixel."""
        count = 12 * self.nside**2 if self.pixels is None else len(self.pixels)
        return [name for name in _value_columns(self.table) if self.table.data[name].size == count]

    def stored(self, column: str) -> np.ndarray:
        """One column in the order of its rows, as floats, with NaN wherever there is no data."""
        stored = np.ravel(self.table.data[column])
        holes = ~np.isfinite(stored) | np.isclose(stored, _UNSEEN)
        null = self.table.columns[column].null
        for mark in (self.table.header.get("BAD_DATA"), null):
            if isinstance(mark, int | float):
                holes |= stored == mark
        if null is not None:  # the standard's TNULL is an unscaled value; astropy's is scaled
            holes |= np.ravel(self._unscaled(column)) == null
        values = stored.astype(np.result_type(stored.dtype, np.float32))
        values[holes] = np.nan
        return values

    def store(self, column: str, values: np.ndarray) -> bool:
        """Takes new values in the order of `stored`, and says if any differs once it is rounded to
        the column's type. Holes keep the marks that they have."""
        stored, old = self.table.data[column], self.stored(column)
        new = (~np.isnan(old) & (values != old)).reshape(stored.shape)
        values, old = values.reshape(stored.shape)[new], stored[new]
        if not np.isfinite(values).all():
            raise ValueError(f"the new values of {column} are not finite where the old ones are")
        if (dtype := self._unscaled(column).dtype).kind != "f":
            form, limits = self.table.columns[column], np.iinfo(dtype)
            scale, zero = float(form.bscale or 1), float(form.bzero or 0)
            steps = np.rint((values.astype(float) - zero) / scale).clip(limits.min, limits.max)
            values = np.where(steps == form.null, old, steps * scale + zero)
        stored[new] = values
        return bool((stored[new] != old).any())

    def values(self, column: str) -> np.ndarray:
        """As `stored`, on the whole sphere."""
        stored = self.stored(column)
        if self.pixels is None:
            return stored
        sphere = np.full(12 * self.nside**2, np.nan, stored.dtype)
        sphere[self.pixels] = stored
        return sphere

    def update(self, column: str, values: np.ndarray) -> None:
        """As `store`, from the whole sphere."""
        self.store(column, values if self.pixels is None else values[self.pixels])

    def variance(self, column: str) -> np.ndarray | None:
        """That of a column's noise, in the order of `stored`, if another column states it."""
        found = variance_column(column, self.maps)
        stated = self._if_filled(found and found[0])
        with np.errstate(over="ignore"):
            return None if found is None or stated is None else stated.astype(float) ** found[1]

    def hits(self) -> np.ndarray | None:
        """How often each pixel was observed, in the order of `stored`, if a column says."""
        return self._if_filled(hits_column(self.maps))

    def _if_filled(self, column: str | None) -> np.ndarray | None:
        """Its positive values, and NaN for others. A column with none is a placeholder."""
        if column is None:
            return None
        values = self.stored(column)
        return np.where(values > 0, values, np.nan) if (values > 0).any() else None

    def _unscaled(self, column: str) -> np.ndarray:
        """As in the file, before TSCAL and TZERO."""
        return self.table.data.view(np.ndarray)[column]


def _open(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path) if gzipped else path.open("rb"))


def _is_healpix(header: fits.Header) -> bool:
    return header.get("XTENSION") == "BINTABLE" and ("ORDERING" in header or "PIXTYPE" in header)


def _too_large(what: str, limit: int) -> UnusableFile:
    return UnusableFile(f"{what} past the limit of {limit / 2**20:g} MiB: unpack it with gunzip")


def _header_bytes(file: BinaryIO, limit: float) -> bytes:
    """The next header, or nothing if what follows is not one."""
    blocks = [file.read(_BLOCK_BYTES)]
    if not blocks[0].startswith((b"SIMPLE  ", b"XTENSION")):
        return b""
    cards = range(0, _BLOCK_BYTES, _CARD_BYTES)
    while not any(blocks[-1].startswith(b"END     ", start) for start in cards):
        if not blocks[-1]:
            raise EOFError("a header has no end")
        if len(blocks) * _BLOCK_BYTES > limit:
            raise _too_large("its headers inflate", _MAX_HEADER_BYTES)
        blocks.append(file.read(_BLOCK_BYTES))
    return b"".join(blocks)


def _checked_bytes(file: BinaryIO) -> bytes:
    """The file's HDUs, each checked before it is read. astropy would take a cut file for a short
    one, and inflate whatever it is given."""
    gzipped, end = isinstance(file, gzip.GzipFile), 0
    headers_left, others_left = (
        (_MAX_HEADER_BYTES, _MAX_OTHER_BYTES) if gzipped else (math.inf,) * 2
    )
    while text := _header_bytes(file, headers_left):
        header, headers_left = fits.Header.fromstring(text), headers_left - len(text)
        size, nside = header.data_size, 0
        if size < 0:
            raise ValueError("a header gives a negative size")
        if _is_healpix(header) and (nside := int(header.get("NSIDE", MAX_NSIDE))) > MAX_NSIDE:
            raise UnusableFile(f"nside {nside} is past the limit of {MAX_NSIDE}: reduce it first")
        others_left -= max(size - 12 * nside**2 * _MAX_PIXEL_BYTES, 0)
        if min(others_left, headers_left) < 0:
            raise _too_large("what it holds beside its maps inflates", _MAX_OTHER_BYTES)
        if gzipped and end + size > _MAX_BYTES:
            raise _too_large("it inflates", _MAX_BYTES)
        if size:
            file.seek(size - 1, io.SEEK_CUR)
            if not file.read(1):
                raise EOFError("the data ends early")
            file.read(-size % _BLOCK_BYTES)
        end = file.tell()
    if not end:
        raise UnusableFile("it is not a FITS file")
    file.seek(0)
    return file.read(end) + bytes(-end % _BLOCK_BYTES)


def _order(header: fits.Header) -> str:
    ordering = str(header.get("ORDERING", "")).strip().upper()
    if ordering == "NUNIQ":
        raise UnusableFile("it is a multi-order map: flatten it to one nside first")
    if ordering not in _ORDERS:
        raise UnusableFile(f"its ORDERING is {ordering!r}: set it to 'RING' or 'NESTED'")
    return _ORDERS[ordering]


def _index_column(table: fits.BinTableHDU) -> str | None:
    """The column of pixel numbers, in a table that has one."""
    names = table.columns.names
    explicit = str(table.header.get("INDXSCHM")).upper() == "EXPLICIT"
    return next((name for name in names if name.upper() == "PIXEL"), names[0] if explicit else None)


def _value_columns(table: fits.BinTableHDU) -> list[str]:
    index, names = _index_column(table), table.columns.names
    return [name for name in names if name != index and table.data[name].dtype.kind in "fiu"]


def _chosen_columns(tables: list[list[str]], wanted: Sequence[str]) -> list[list[str]]:
    """The columns to denoise in each table, from the names of its columns of numbers."""
    every = [*dict.fromkeys(name for names in tables for name in names)]
    if not every:
        raise UnusableFile("its table has no column of numbers")
    upper = [name.upper() for name in wanted]
    for name in wanted:
        if name.upper() not in map(str.upper, every):
            raise UnusableFile(f"it has no column {name}: choose from {', '.join(every)}")
    if wanted:
        return [[name for name in names if name.upper() in upper] for names in tables]
    if signal_columns(every):
        return [signal_columns(names) for names in tables]
    if all(len(names) != 1 for names in tables):
        raise UnusableFile(
            f"no column is named as a signal is: choose from {', '.join(every)} with --columns"
        )
    return [names if len(names) == 1 else [] for names in tables]


def _pixels(table: fits.BinTableHDU, nside: int) -> np.ndarray | None:
    if (name := _index_column(table)) is None:
        return None
    numbers = np.ravel(table.data[name])
    if not len(numbers):
        raise UnusableFile("its table has no rows")
    if not ((numbers >= 0) & (numbers < 12 * nside**2) & (numbers % 1 == 0)).all():
        raise UnusableFile(f"its {name} column has numbers that are no pixels at nside {nside}")
    if not np.diff(np.sort(numbers)).all():
        raise UnusableFile(f"its {name} column names a pixel twice: merge those rows first")
    return numbers.astype(np.int64)


def _sky_map(
    path: Path, hdus: fits.HDUList, table: fits.BinTableHDU, columns: list[str]
) -> SkyMapFile:
    order, counts = _order(table.header), {table.data[name].size for name in columns}
    if "NSIDE" not in table.header and _index_column(table):
        raise UnusableFile("its table lists pixels, but its header has no NSIDE")
    nside = int(table.header.get("NSIDE", math.isqrt(max(counts) // 12)))
    pixels = _pixels(table, nside)
    if counts != {12 * nside**2 if pixels is None else len(pixels)} or not 0 < nside <= MAX_NSIDE:
        raise UnusableFile(f"its columns hold {max(counts)} values, which do not fit nside {nside}")
    if order == "nested" and nside.bit_count() != 1:
        raise UnusableFile(f"a NESTED map's nside is a power of two, not {nside}")
    return SkyMapFile(path, hdus, table, order, nside, columns, pixels)


def read_sky_maps(path: str | os.PathLike[str], columns: Sequence[str] = ()) -> list[SkyMapFile]:
    """Each HEALPix table of a FITS file that has one of `columns`, or by default a signal."""
    path = Path(path)
    with reading(path, "FITS"), _open(path) as file:
        data = io.BytesIO(_checked_bytes(file))
        hdus = fits.open(data, lazy_load_hdus=False, do_not_scale_image_data=True)
        tables = [hdu for hdu in hdus if _is_healpix(hdu.header)]
        if not tables:
            raise UnusableFile(
                "it holds no HEALPix map: no table has ORDERING = 'RING' or 'NESTED'"
            )
        if len(tables) == 1:  # a bad ORDERING is a more useful error than a missing column
            _order(tables[0].header)
        chosen = _chosen_columns([_value_columns(table) for table in tables], columns)
        return [_sky_map(path, hdus, *pair) for pair in zip(tables, chosen, strict=True) if pair[1]]


def read_sky_map(path: str | os.PathLike[str], columns: Sequence[str] = ()) -> SkyMapFile:
    """The first of `read_sky_maps`."""
    return read_sky_maps(path, columns)[0]


def check_sky_map_output(path: Path) -> None:
    if not is_sky_map(path):
        raise ValueError(f"{path}: a sky map is written as .fits or .fits.gz")


def write_sky_map(path: str | os.PathLike[str], sky: SkyMapFile) -> None:
    """Writes every HDU of the file that `sky` came from, whole or not at all."""
    path = Path(path)
    check_sky_map_output(path)
    for table in sky.hdus:
        if not _is_healpix(table.header):
            continue
        if "CHECKSUM" in table.header:
            table.add_checksum()
        elif "DATASUM" in table.header:
            table.add_datasum()
    encoded = io.BytesIO()
    sky.hdus.writeto(encoded, output_verify="ignore")
    data = encoded.getbuffer()
    with atomic_path(path, sky.path) as partial:
        partial.write_bytes(gzip.compress(data, 4) if path.suffix.lower() == ".gz" else data)
