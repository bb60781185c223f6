"""Cuts a map into sections that are denoised apart, so that cost follows the known pixels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import healpy
import numpy as np
import torch
from torch import Tensor

from ...geometry.faces import Places, pixel_numbers, pixel_places
from ...geometry.grid import Grid
from ..blocks import MARGIN

_CELL = 4  # a section is made of squares this wide, so that small holes lie within it
_ROWS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Section:
    """A part of the sky that is denoised at once.

    Attributes:
        grid: NESTED, with the map's nside rounded up to one that the network can use. Each of the
            map's faces lies in a corner of the larger one.
        rows: where each of its pixels stands in the map, or -1.
        core: false in the margin, which another section denoises.
        turn: for polarisation, the angle that turns Q + iU into a frame that is smooth here.
    """

    grid: Grid
    rows: np.ndarray
    core: np.ndarray
    turn: np.ndarray | None


def known_places(grid: Grid, known: np.ndarray, stride: int = 1) -> Iterator[Places]:
    """The places of every `stride`-th known pixel, a part of the map at a time."""
    numbers = None if grid.is_whole else grid.pixels
    for start in range(0, len(known), _ROWS_AT_ONCE):
        rows = start + np.flatnonzero(known[start : start + _ROWS_AT_ONCE])[::stride]
        index = torch.from_numpy(rows)
        yield pixel_places(grid.nside, grid.order, index if numbers is None else numbers[index])


def rows_at(grid: Grid, face: Tensor, x: Tensor, y: Tensor) -> np.ndarray:
    """As `grid.rows`, and -1 beyond the face."""
    within = [along.clamp(0, grid.nside - 1) for along in (x, y)]
    return grid.rows(face, *within).where((within[0] == x) & (within[1] == y), -1).numpy()


class Sections:
    """Polarisation is cut at the equator too, since no frame is smooth at both poles."""

    def __init__(
        self, grid: Grid, known: np.ndarray, least_nside: int, max_pixels: int, polarised: bool
    ) -> None:
        self.grid, self.polarised = grid, polarised
        self.nside = nside = 1 << (max(grid.nside, least_nside, _CELL) - 1).bit_length()
        self.cells = _known_cells(grid, known, nside)
        # Tiles are the squares of cells in which margins are counted.
        self.side = side = min(MARGIN, max(nside // 4, _CELL))
        self.tiles, self.tile_of_cell = np.unique(
            self.cells // (side // _CELL) ** 2, return_inverse=True
        )
        self.owners = np.zeros_like(self.tiles)  # the section of each tile; odd ones are southern
        if len(self.cells) * _CELL**2 > max_pixels:
            self.owners += self.tiles // 4 ** int(math.log(max(max_pixels / side**2, 1), 4)) * 2
        if polarised:
            x, y, face = healpy.pix2xyf(nside // side, self.tiles, nest=True)
            self.owners += (face >= 8) | (face >= 4) & ((x + y + 1) * side < grid.nside)

    def __len__(self) -> int:
        return len(np.unique(self.owners))

    def __iter__(self) -> Iterator[Section]:
        for owner in np.unique(self.owners):
            own = self.owners == owner
            around = healpy.get_all_neighbours(self.nside // self.side, self.tiles[own], nest=True)
            chosen = (own | np.isin(self.tiles, around))[self.tile_of_cell]
            numbers = (self.cells[chosen, None] * _CELL**2 + np.arange(_CELL**2)).ravel()
            grid = Grid(self.nside, pixels=None if len(numbers) == 12 * self.nside**2 else numbers)
            places = grid.places()
            core = own[self.tile_of_cell[chosen]].repeat(_CELL**2)
            turn = self._longitudes(*places) * (-2 if owner % 2 else 2) if self.polarised else None
            yield Section(grid, rows_at(self.grid, *places), core, turn)

    def _longitudes(self, face: Tensor, x: Tensor, y: Tensor) -> np.ndarray:
        nside = self.grid.nside
        x, y = x.clamp(max=nside - 1), y.clamp(max=nside - 1)
        return healpy.pix2ang(nside, pixel_numbers(nside, "ring", face, x, y).numpy())[1]


def _known_cells(grid: Grid, known: np.ndarray, nside: int) -> np.ndarray:
    """The NESTED numbers, ascending, of the cells that hold a known pixel."""
    if grid.is_whole and grid.nside == nside and known.all():
        return np.arange(grid.npix // _CELL**2)
    found = [
        pixel_numbers(nside // _CELL, "nested", face, x // _CELL, y // _CELL).unique()
        for face, x, y in known_places(grid, known)
    ]
    return torch.cat(found).unique().numpy()
