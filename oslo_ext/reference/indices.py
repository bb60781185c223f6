"""Neighbours and children, from healpy alone. Row -1 is a pixel that the grid lacks."""

import healpy
import numpy as np
import torch
from torch import Tensor

from ..geometry.grid import Grid


def ring_numbers(grid: Grid) -> np.ndarray:
    nside, pixels = grid.nside, grid.pixels.numpy()
    if grid.order == "xy":
        return healpy.xyf2pix(nside, pixels % nside, pixels // nside % nside, pixels // nside**2)
    return healpy.nest2ring(nside, pixels) if grid.order == "nested" else pixels


def rows_of(grid: Grid, ring: np.ndarray) -> np.ndarray:
    rows = np.full(12 * grid.nside**2 + 1, -1)  # the last entry answers healpy's -1
    rows[ring_numbers(grid)] = np.arange(grid.npix)
    return rows[ring]


def window_rows(grid: Grid, ring: np.ndarray) -> np.ndarray:
    """(9, len(ring)): the rows around these pixels, in the order of a flattened 3x3 weight."""
    sw, w, nw, n, ne, e, se, s = healpy.get_all_neighbours(grid.nside, ring)
    return rows_of(grid, np.stack([s, se, e, sw, ring, ne, w, nw, n]))


def child_numbers(fine: Grid) -> np.ndarray:
    """(4, parents): the RING numbers of the children of `fine.coarser()`."""
    x, y, face = healpy.pix2xyf(fine.nside // 2, ring_numbers(fine.coarser()))
    child = np.arange(4)[:, None]
    return healpy.xyf2pix(fine.nside, 2 * x + (child & 1), 2 * y + (child >> 1), face)


def gather(x: Tensor, rows: np.ndarray, fill: float = 0) -> Tensor:
    padded = torch.nn.functional.pad(x, (0, 1), value=fill)
    return padded[..., torch.from_numpy(rows).to(x.device)]
