"""Cuts a grid into blocks, and lays the blocks out in the tiles that kernels compute.

A block is a rectangle of pixels that lie `step` apart in one face. The largest is a whole tile.
Where faces, or the sub-images of a dilation, are too small to fill one, a tile holds many lines of
eight pixels, or single pixels. Blocks side by side cannot share a halo, so they need more planes.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .faces import Places
from .grid import Grid

TILE_WIDTH, TILE_HEIGHT = 8, 32


class Block(NamedTuple):
    width: int
    height: int

    @property
    def per_tile(self) -> int:
        return TILE_WIDTH * TILE_HEIGHT // (self.width * self.height)

    @property
    def reach(self) -> tuple[int, int]:
        """The width of its halo along x and y."""
        return int(self.width > 1), int(self.height > 1)

    def origins(self, grid: Grid, step: int, device: torch.device) -> Places:
        """The first place of each block that holds a pixel of `grid`."""
        n = grid.nside

        def start(at: Tensor, size: int) -> Tensor:
            return at & -size if step == 1 else at - at % (step * size) + at % step

        if grid.is_whole:
            xs, ys = (start(torch.arange(n), size).unique().to(device) for size in self)
            face, y, x = torch.cartesian_prod(torch.arange(12, device=device), ys, xs).T
            return face, x, y
        face, x, y = grid.places()
        codes = (face * n + start(y, self.height)) * n + start(x, self.width)
        codes = codes.unique_consecutive().unique().to(device)
        return codes // n**2, codes % n, codes // n % n

    def tiled(self, rows: Tensor) -> Tensor:
        """A table (blocks, height, width), with or without the halo, as tiles padded with -1."""
        if self.per_tile == 1:
            return rows
        rows = pad(rows, (0, 0, 0, 0, 0, -len(rows) % self.per_tile), value=-1)
        return rows.reshape(len(rows) // self.per_tile, TILE_HEIGHT, -1)


TILE, LINE, PIXEL = Block(TILE_WIDTH, TILE_HEIGHT), Block(TILE_WIDTH, 1), Block(1, 1)
