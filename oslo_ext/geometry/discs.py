"""Square tiles of the sphere with a halo that holds a disc around each of their pixels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .faces import Places, locate, pixel_numbers
from .grid import Grid

# Steps along a face's x or y that one mean pixel size can span, in any direction: at most 1.52,
# across the polar seams, where the pixels are most sheared.
_STEPS_PER_PIXEL_SIZE = 1.55
_LARGEST_SIDE = 240  # of a tile without its halo: what the CPU kernel stages at once


class DiscTiles(NamedTuple):
    """csrc/common/bilateral.h's SphereTiles."""

    sources: Tensor  # (tiles, 1, height, width): the grid's row in each cell, or -1
    targets: Tensor  # the same without the halo, and with each pixel only once
    positions: Tensor  # (tiles, 3, height, width): from the tile's middle, in mean pixel sizes


def pixel_angle(nside: int) -> float:
    """The mean pixel size, in radians."""
    return math.sqrt(math.pi / 3) / nside


def disc_reach(nside: int, radius: float) -> int:
    """The cells to look along x and y for every pixel within `radius` mean pixel sizes."""
    reach = int(min(radius * _STEPS_PER_PIXEL_SIZE + 0.5, 4 * nside))
    return reach if reach <= nside else 4 * nside


def disc_tiles(grid: Grid, reach: int, dtype: torch.dtype) -> DiscTiles:
    nside = grid.nside
    if reach > nside:  # a halo cannot go past the next face, so lay out all twelve as one tile
        x, y = torch.arange(4 * nside), torch.arange(3 * nside)[None, :, None]
        places = torch.broadcast_tensors(y // nside * 4 + x // nside, x % nside, y % nside)
        inner, reach = torch.ones(places[0].shape, dtype=torch.bool), 0
    else:
        places, inner = _haloed_tiles(grid, reach)
    face, x, y = places[0].clamp(min=0), places[1], places[2]
    rows = grid.rows(face, x, y).long().where(places[0] >= 0, -1)
    height, width = rows.shape[1:]
    targets = rows.where(inner, -1)[:, None, reach : height - reach, reach : width - reach]

    import healpy  # slow to import, and planar filters do without it

    vectors = torch.empty(len(rows), 3, *rows.shape[1:], dtype=dtype)
    for some in torch.arange(len(rows)).split(64):  # bounds the float64 temporaries
        ring = pixel_numbers(nside, "ring", face[some], x[some], y[some]).numpy()
        exact = torch.stack([*map(torch.from_numpy, healpy.pix2vec(nside, ring))], 1)
        middle = exact[..., rows.shape[1] // 2, rows.shape[2] // 2, None, None]
        vectors[some] = ((exact - middle) / pixel_angle(nside)).to(dtype)
    return DiscTiles(rows[:, None].int().contiguous(), targets.int().contiguous(), vectors)


def _haloed_tiles(grid: Grid, reach: int) -> tuple[Places, Tensor]:
    """The place of each cell of the tiles that hold a pixel, and whether it is inside the halo."""
    nside = grid.nside
    across = -(-nside // max(_LARGEST_SIDE, 4 * reach) if grid.is_whole else -nside // 64)
    size = -(-nside // across)
    if grid.is_whole:
        tiles = torch.arange(12 * across**2)
    else:
        face, x, y = grid.places()
        tiles = ((face * across + y // size) * across + x // size).unique()
    tiles, steps = tiles[:, None, None], torch.arange(-reach, size + reach)
    x, y = tiles % across * size + steps, tiles // across % across * size + steps[:, None]
    within = (steps >= 0) & (steps < size)
    inner = (within & (x < nside)) & (within[:, None] & (y < nside))
    return locate(nside, tiles // across**2, x, y)[0], inner
