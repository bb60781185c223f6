"""Neighbours and children, from healpy alone. Row -1 is a pixel that the grid lacks."""

from functools import lru_cache
from itertools import product

import healpy
import numpy as np
import torch
from torch import Tensor

from ..geometry.grid import Grid


def ring_numbers(grid: Grid) -> np.ndarray:
    nside, pixels = grid.nside, grid.pixels.numpy()
    face, row, column = np.unravel_index(pixels, (12, nside, nside))
    if grid.order == "xy":
        return healpy.xyf2pix(nside, column, row, face)
    if grid.order == "pad_xy":
        return healpy.xyf2pix(nside, nside - 1 - row, nside - 1 - column, face)
    return healpy.nest2ring(nside, pixels) if grid.order == "nested" else pixels


def rows_of(grid: Grid, ring: np.ndarray) -> np.ndarray:
    rows = np.full(12 * grid.nside**2 + 1, -1)  # the last entry answers healpy's -1
    rows[ring_numbers(grid)] = np.arange(grid.npix)
    return rows[ring]


def window_numbers(nside: int, ring: np.ndarray) -> np.ndarray:
    """(9, len(ring)): the pixels around these, in the order of a flattened 3x3 weight."""
    sw, w, nw, n, ne, e, se, s = healpy.get_all_neighbours(nside, ring)
    return np.stack([s, se, e, sw, ring, ne, w, nw, n])


def window_rows(grid: Grid, ring: np.ndarray) -> np.ndarray:
    return rows_of(grid, window_numbers(grid.nside, ring))


@lru_cache(maxsize=8)
def padded_faces(nside: int, width: int, corners: str) -> np.ndarray:
    """(2, 12, n + 2 width, n + 2 width): by y and x, the two RING numbers that a cell averages."""
    n, last = nside, nside - 1
    face, y, x = np.indices((12, n, n))
    faces = healpy.xyf2pix(n, x, y, face)
    padded = np.full((2, 12, 3 * n, 3 * n), -1)

    def block(face: int, dx: int, dy: int) -> np.ndarray:
        return padded[:, face, (1 + dy) * n : (2 + dy) * n, (1 + dx) * n : (2 + dx) * n]

    for face, dx, dy in product(range(12), (-1, 0, 1), (-1, 0, 1)):
        # At nside 2, the one neighbour of a corner pixel tells the next face and how it is turned.
        corner = healpy.xyf2pix(2, int(dx > 0), int(dy > 0), face)
        beyond = window_numbers(2, np.array([corner]))[3 * (1 + dy) + 1 + dx, 0]
        if beyond < 0:
            continue
        other = healpy.pix2xyf(2, beyond)[2]
        small = healpy.xyf2pix(2, np.arange(2), np.arange(2)[:, None], other)
        at = int(dy < 0), int(dx < 0)
        turns = next(turns for turns in range(4) if np.rot90(small, turns)[at] == beyond)
        block(face, dx, dy)[:] = np.rot90(faces[other], turns)

    for k in range(4 if corners == "fill" else 0):
        east, west = (k + 1) % 4, (k - 1) % 4
        for polar in 0, 8:
            block(polar + k, 1, -1)[:] = faces[polar + east]
            block(polar + k, -1, 1)[:] = faces[polar + west]
        north, south = block(4 + k, 1, 1), block(4 + k, -1, -1)[:, ::-1, ::-1]
        for a, b in product(range(min(width, n)), repeat=2):
            if a > b:
                north[:, b, a] = faces[k, n - a + b, a]
                south[:, b, a] = faces[8 + west, a - b - 1, last - a]
            elif b > a:
                north[:, b, a] = faces[west, b, n - b + a]
                south[:, b, a] = faces[8 + k, last - b, b - a - 1]
            else:
                north[:, b, a] = faces[k, last, a], faces[west, a, last]
                south[:, b, a] = faces[8 + k, last - a, 0], faces[8 + west, 0, last - a]
    padded = np.pad(padded, [(0, 0)] * 2 + [(width, width)] * 2, constant_values=-1)
    return padded[..., n:-n, n:-n].copy()


def child_numbers(fine: Grid) -> np.ndarray:
    """(4, parents): the RING numbers of the children of `fine.coarser()`."""
    x, y, face = healpy.pix2xyf(fine.nside // 2, ring_numbers(fine.coarser()))
    child = np.arange(4)[:, None]
    return healpy.xyf2pix(fine.nside, 2 * x + (child & 1), 2 * y + (child >> 1), face)


def gather(x: Tensor, rows: np.ndarray, fill: float = 0) -> Tensor:
    padded = torch.nn.functional.pad(x, (0, 1), value=fill)
    return padded[..., torch.from_numpy(rows).to(x.device)]
