"""Cuts a grid into blocks, and lays the blocks out in the tiles that kernels compute.

A block is a rectangle of pixels that lie `step` apart in one face, usually a whole tile. Where
faces, or the sub-images of a dilation, would leave much of a tile empty, lower blocks are stacked
into one column, each with its halo, and that is cut into tiles. Lines of eight pixels and single
pixels need no gaps for a halo, but more planes.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..faces import Places
from ..grid import Grid

TILE_WIDTH, TILE_HEIGHT = 8, 32


class Block(NamedTuple):
    width: int
    height: int

    @property
    def reach(self) -> tuple[int, int]:
        """The width of its halo along x and y."""
        return int(self.width > 1), int(self.height > 1)

    def origins(self, grid: Grid, step: int, device: torch.device) -> Places:
        """The first place of each block that holds a pixel of `grid`."""
        n = grid.nside

        def start(at: Tensor, size: int) -> Tensor:
            if step == 1 and not size & (size - 1):
                return at & -size  # far quicker than dividing
            return at - at % (step * size) + at % step

        if grid.is_whole:
            xs, ys = (start(torch.arange(n), size).unique().to(device) for size in self)
            face, y, x = torch.cartesian_prod(torch.arange(12, device=device), ys, xs).T
            return face, x, y
        face, x, y = grid.places()
        codes = (face * n + start(y, self.height)) * n + start(x, self.width)
        codes = codes.unique_consecutive().unique().to(device)
        return codes // n**2, codes % n, codes // n % n

    def tiles_for(self, count: int) -> int:
        """The number of tiles that this many blocks need."""
        if self.height in (1, TILE_HEIGHT):
            return -(-count * self.width * self.height // (TILE_WIDTH * TILE_HEIGHT))
        return -(-(count * (self.height + 2) - 2) // TILE_HEIGHT)

    def tiled(self, rows: Tensor) -> Tensor:
        """A table (blocks, height, width), with or without the halo, as tiles padded with -1."""
        if self.height == TILE_HEIGHT:
            return rows
        tiles = self.tiles_for(len(rows))
        if self.height == 1:
            spare = tiles * TILE_HEIGHT * TILE_WIDTH // self.width - len(rows)
            return pad(rows, (0, 0, 0, 0, 0, spare), value=-1).reshape(tiles, TILE_HEIGHT, -1)
        halo = rows.shape[1] - self.height
        column = pad(rows, (0, 0, 0, 2 - halo), value=-1).flatten(0, 1)
        column = pad(column, (0, 0, 0, tiles * TILE_HEIGHT + halo - len(column)), value=-1)
        return column.unfold(0, TILE_HEIGHT + halo, TILE_HEIGHT).mT


TILE, LINE, PIXEL = Block(TILE_WIDTH, TILE_HEIGHT), Block(TILE_WIDTH, 1), Block(1, 1)
