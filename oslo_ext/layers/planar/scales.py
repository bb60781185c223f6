"""Finds the grid of a signal inside a network from its number of pixels."""

import operator

from torch import Tensor

from ...geometry.grid import MAX_NSIDE, Grid


class Scales:
    """A grid, and those that halving and doubling its nside lead to."""

    def __init__(self, grid: Grid | None) -> None:
        if not isinstance(grid, Grid | None):
            raise TypeError(f"grid must be an oslo_ext.Grid, not {type(grid).__name__}")
        self.grid = grid = grid or Grid(1)
        self.described = "the whole sphere" if grid == Grid(1) else str(grid)
        doublings = range((MAX_NSIDE // grid.nside).bit_length())
        self.nsides = {grid.npix * 4**count: grid.nside << count for count in doublings}
        while grid.nside % 2 == 0:
            grid = grid.coarser()
            self.nsides.setdefault(grid.npix, grid.nside)

    def has(self, npix: int) -> bool:
        return operator.index(npix) in self.nsides

    def is_signal(self, x: Tensor) -> bool:
        return x.dim() == 4 and x.shape[2] == 1 and self.has(x.shape[3])

    def at(self, nside: int) -> Grid:
        grid, nside = self.grid, operator.index(nside)  # or the compiler might make it a symbol
        while grid.nside > nside:
            grid = grid.coarser()
        while grid.nside < nside:
            grid = grid.finer()
        return grid

    def grid_of(self, x: Tensor) -> Grid:
        if not self.is_signal(x):
            raise ValueError(
                f"its input {tuple(x.shape)} is not (batch, channels, 1, pixels) on "
                f"{self.described}. For (batch, channels, pixels) pass x[:, :, None]; for part of "
                "the sky give to_sphere its grid"
            )
        return self.at(self.nsides[operator.index(x.shape[3])])

    def coarser(self, grid: Grid, factor: int) -> Grid:
        """Where a stride leads. It must be a grid that `grid_of` will find again."""
        for _ in range(factor.bit_length() - 1):
            grid = grid.coarser()
        if grid.npix > 1 and self.nsides[grid.npix] != grid.nside:
            raise ValueError(
                f"{self.described} has {grid.npix} pixels at nside {grid.nside} and also at nside "
                f"{self.nsides[grid.npix]}, so signals on the two cannot be told apart: use a "
                "larger part of the sky"
            )
        return grid
