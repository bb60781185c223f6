"""LatLon: a grid of rows at given latitudes and columns at given longitudes, in degrees."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .view import View

_SLACK = 1e-4  # degrees; files often hold coordinates in float32


@dataclass(frozen=True)
class Axis:
    """The cells along one axis. Their coordinates are kept times `sign`, so that they ascend.

    A position counts cells: the centre of cell i is at i.
    """

    sign: int
    centres: np.ndarray
    low: float  # the outer edges, which may be the outer centres
    high: float

    def __len__(self) -> int:
        return len(self.centres)

    @property
    def ends(self) -> tuple[float, float]:
        """The positions of the outer edges."""
        low_gap, high_gap = self.centres[0] > self.low, self.centres[-1] < self.high
        return -0.5 * low_gap, len(self) - 1 + 0.5 * high_gap

    @property
    def step(self) -> float:
        return float((self.high - self.low) / (self.ends[1] - self.ends[0]))

    def edges(self) -> Tensor:
        between = (self.centres[1:] + self.centres[:-1]) / 2
        return torch.from_numpy(np.r_[self.low, between, self.high])

    def covers(self, signed: Tensor) -> Tensor:
        return (signed > self.low - 1e-9) & (signed < self.high + 1e-9)

    def position(self, signed: Tensor) -> Tensor:
        """Linear between centres, and beyond the edges."""
        known, first = np.unique(np.r_[self.low, self.centres, self.high], return_index=True)
        positions = np.r_[self.ends[0], np.arange(len(self)), self.ends[1]][first]
        nodes, at = torch.from_numpy(np.stack([known, positions])).to(signed.device)
        before = (torch.searchsorted(nodes, signed) - 1).clamp(0, len(nodes) - 2)
        return at[before] + (signed - nodes[before]) * (at.diff() / nodes.diff())[before]

    def mirrored(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Reflects cell numbers at the outer edges. Also returns which were reflected."""
        low, high = (round(2 * end) for end in self.ends)  # in half cells
        length = high - low
        folded = (2 * cells - low) % (2 * length)
        return (low + length - (folded - length).abs()) >> 1, folded > length


@dataclass(frozen=True)
class LatLon:
    rows: Axis
    columns: Axis

    @classmethod
    def of(cls, lat: ArrayLike | Tensor, lon: ArrayLike | Tensor) -> "LatLon":
        """From the centres of the cells. The grid goes all round if no column is missing, and then
        it covers a pole that is at most a row away."""
        lat, lon = _coordinates("lat", lat), _coordinates("lon", lon)
        if abs(lat).max() > 90 + _SLACK:
            raise ValueError("lat must be from -90 to 90 degrees: are lat and lon swapped?")
        lat = np.where(abs(lat) > 90 - _SLACK, 90 * np.sign(lat), lat)
        lat_sign, lat = _ascending("lat", lat)
        lon_sign, lon = _ascending("lon", np.unwrap(lon, period=360))

        gap, first_step, last_step = 360 - (lon[-1] - lon[0]), *np.diff(lon)[[0, -1]]
        if gap < -_SLACK:
            raise ValueError(f"lon goes more than once round the sphere: {360 - gap:g} degrees")
        if gap < _SLACK:  # the last column repeats the first
            gap, lon[-1] = 0, lon[0] + 360
        wraps = gap < 1.5 * max(first_step, last_step)
        west, east = (gap / 2, gap / 2) if wraps else (first_step / 2, last_step / 2)

        def outer_edge(last: float, step: float) -> float:
            return 90 if wraps and last + step > 90 - _SLACK else min(last + step / 2, 90)

        low, high = -outer_edge(-lat[0], lat[1] - lat[0]), outer_edge(lat[-1], lat[-1] - lat[-2])
        return cls(
            Axis(lat_sign, lat, low, high), Axis(lon_sign, lon, lon[0] - west, lon[-1] + east)
        )

    @classmethod
    def of_image(cls, view: View, height: int, width: int) -> "LatLon":
        def axis(sign: int, low: float, high: float, count: int) -> Axis:
            return Axis(sign, low + (np.arange(count) + 0.5) * ((high - low) / count), low, high)

        return cls(axis(-1, -view.north, -view.south, height), axis(1, view.west, view.east, width))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def wraps(self) -> bool:
        return bool(self.columns.high - self.columns.low > 360 - 1e-9)

    def lonlat(self, cells: Tensor) -> Tensor:
        """(2, len(cells)), for cells numbered row by row."""
        lat, lon = (
            torch.from_numpy(axis.sign * axis.centres).to(cells.device)
            for axis in (self.rows, self.columns)
        )
        return torch.stack([lon[cells % len(lon)], lat[cells // len(lon)]])

    def signed_longitude(self, lon: Tensor) -> Tensor:
        """As `columns` keeps it, within half a turn of the middle column."""
        signed, middle = self.columns.sign * lon, (self.columns.low + self.columns.high) / 2
        return signed - 360 * ((signed - middle) / 360 + 0.5).floor()

    def cells(self, rows: Tensor, columns: Tensor) -> Tensor:
        """(points, J, I) cell numbers for (points, J) rows by (points, I) columns. Beyond its edges
        the grid goes on round the sphere or over a pole if it can, and is otherwise mirrored."""
        width, turn = len(self.columns), round(self.columns.ends[1] - self.columns.ends[0])
        columns = (columns % turn if self.wraps else self.columns.mirrored(columns)[0]).int()
        inside, is_reversed = self.rows.mirrored(rows)
        low_pole, high_pole = bool(self.rows.low < 1e-9 - 90), bool(self.rows.high > 90 - 1e-9)
        over_pole = is_reversed & torch.where(rows < 0, low_pole, high_pole)
        columns = columns[:, None]
        if self.wraps and over_pole.any():
            own = torch.from_numpy(self.columns.sign * self.columns.centres).to(rows.device)
            opposite = self.columns.position(self.signed_longitude(own + 180))
            opposite = ((opposite + 0.49).floor().int() % turn)[columns]
            columns = opposite.where(over_pole[:, :, None], columns)
        return (inside * width).int()[:, :, None] + columns


def _coordinates(name: str, given: ArrayLike | Tensor) -> np.ndarray:
    values = np.array(given.tolist() if isinstance(given, Tensor) else given, np.float64)
    if values.ndim != 1 or len(values) < 2 or not np.isfinite(values).all():
        raise ValueError(
            f"{name} must list two or more finite coordinates, one for each "
            f"{'row' if name == 'lat' else 'column'}; its shape is {values.shape}"
        )
    return values


def _ascending(name: str, values: np.ndarray) -> tuple[int, np.ndarray]:
    sign = 1 if values[1] > values[0] else -1
    if not (sign * np.diff(values) > 0).all():
        raise ValueError(f"{name} must rise or fall throughout, with no coordinate twice")
    return sign, sign * values
