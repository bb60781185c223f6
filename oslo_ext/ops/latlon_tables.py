"""Tables between a latitude-longitude grid and a Grid. They are made on first use, and kept."""

import hashlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..geometry import regridding, rings
from ..geometry.grid import Grid
from ..geometry.latlon import LatLon
from ..geometry.shared import Shared
from . import native, tables, taps
from .point_tables import WIDTHS, along_rings, band_taps, sphere_table, within
from .taps import Table

METHODS = (*WIDTHS, "conservative")
_CPU = torch.device("cpu")


class Regridding(Shared):
    """One map, in one direction. It owns its tables, which may outgrow the cache of plans."""

    users_name = "LatLonToSphere or SphereToLatLon"

    def __init__(self, latlon: LatLon, grid: Grid, method: str, to_sphere: bool) -> None:
        self.latlon, self.grid, self.method, self.to_sphere = latlon, grid, method, to_sphere
        digest = hashlib.sha256(f"{grid.key} {method} {to_sphere} {latlon.shape}".encode())
        for axis in latlon.rows, latlon.columns:
            digest.update((axis.sign * axis.centres).data)
        self.key = digest.hexdigest()[:32]
        self._tables: dict[tuple[Any, ...], Table] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, latlon: LatLon, grid: Grid, method: str, to_sphere: bool) -> "Regridding":
        return cls(latlon, grid, method, to_sphere).shared()

    def __reduce__(self) -> tuple[Any, ...]:
        return Regridding.of, (self.latlon, self.grid, self.method, self.to_sphere)

    def table(self, x: Tensor, adjoint: bool = False) -> Table:
        """For signals of `x`'s device and dtype."""
        device, dtype = x.device, taps.weight_dtype(x)
        key = device, dtype, native.backend(device) == "cuda", adjoint
        if key not in self._tables:
            forward = self.table(x) if adjoint else None
            with self._lock:
                if key not in self._tables:
                    self._tables[key], _ = tables.built(
                        lambda: (self._build(device, dtype, forward), []), device
                    )
        return self._tables[key]

    def _build(self, device: torch.device, dtype: torch.dtype, forward: Table | None) -> Table:
        (numbers, rows), cells = along_rings(self.grid), math.prod(self.latlon.shape)
        if forward is not None:
            table = taps.transposed(forward, cells if self.to_sphere else len(rows))
            if not self.to_sphere:  # along a ring, taps lie side by side in a row
                table = taps.rearranged(table, rows.to(device))
        elif self.to_sphere or self.method == "conservative":
            exact = torch.float64 if self.method == "conservative" else dtype
            table = taps.joined(self._taps_of_pixels(numbers, dtype), exact)._replace(
                targets=rows.clone()
            )
            if self.method == "conservative":
                table = taps.normalised(table if self.to_sphere else taps.transposed(table, cells))
        else:
            table = taps.joined(self._taps_of_cells(rows), dtype)
        table = table._replace(weights=table.weights.to(dtype)).to(device)
        return taps.in_teams(table) if native.backend(device) == "cuda" else table

    def _taps_of_pixels(self, numbers: Tensor, dtype: torch.dtype) -> Iterator[regridding.Taps]:
        nside = self.grid.nside
        ring, phase = rings.numbered(nside, numbers.long())
        counts = ring.bincount(minlength=4 * nside)[1:]
        for band in regridding.bands(self.latlon, nside, counts, self.method, band_taps(_CPU)):
            pixels = rings.RingPixels(ring[band.start : band.stop], phase[band.start : band.stop])
            if self.method == "conservative":
                yield regridding.overlaps(self.latlon, nside, pixels)
            else:
                yield regridding.interpolation(self.latlon, nside, pixels, self.method, dtype)

    def _taps_of_cells(self, rows: Tensor) -> Iterator[regridding.Taps]:
        nside, width = self.grid.nside, WIDTHS[self.method]
        polar_latitude = rings.latitude(nside, torch.tensor(min(regridding.SHORT_RINGS, nside)))
        every = torch.arange(math.prod(self.latlon.shape))
        for cells in every.split(band_taps(_CPU) // width):
            points = self.latlon.lonlat(cells)
            table = sphere_table(nside, "ring", self.method, points, None, torch.float64)
            sources, weights = table.sources.view(-1, width), table.weights.view(-1, width)
            if self.method == "bilinear" and (polar := points[1].abs() > polar_latitude).any():
                polar_sources, weights[polar] = regridding.polar_bilinear(nside, *points[:, polar])
                sources[polar] = polar_sources.int()
            if self.grid.is_whole:
                yield rows.index_select(0, table.sources).view(-1, width), weights
            else:
                holders = sphere_table(nside, "ring", "nearest", points, None, torch.float64)
                table = within(self.grid, table, holders.sources)
                yield table.sources.view(-1, width), table.weights.view(-1, width)
