"""Pooling and pixel-shuffle. `grid` is always the finer one."""

import numpy as np
import torch
from torch import Tensor

from ..geometry.grid import Grid
from .indices import child_numbers, gather, rows_of


def _children(x: Tensor, grid: Grid | None, fill: float = 0) -> Tensor:
    grid = grid or Grid.whole(x.shape[-1])
    return gather(x, rows_of(grid, child_numbers(grid)), fill)


def sphere_avg_pool2d(x: Tensor, grid: Grid | None = None) -> Tensor:
    return _children(x, grid).sum(2) / _children(torch.ones_like(x), grid).sum(2)


def sphere_max_pool2d(x: Tensor, grid: Grid | None = None) -> Tensor:
    return _children(x, grid, -torch.inf).max(2).values


def sphere_pixel_unshuffle(x: Tensor, grid: Grid | None = None) -> Tensor:
    return _children(x, grid).flatten(1, 2)


def sphere_pixel_shuffle(x: Tensor, grid: Grid | None = None) -> Tensor:
    grid = grid or Grid.whole(4 * x.shape[-1])
    in_row_order = np.argsort(rows_of(grid, child_numbers(grid)), axis=None)[-grid.npix :]
    return gather(x.unflatten(1, (-1, 4)).flatten(2), in_row_order)


def sphere_upsample(x: Tensor, grid: Grid | None = None) -> Tensor:
    return sphere_pixel_shuffle(x.repeat_interleave(4, 1), grid)
