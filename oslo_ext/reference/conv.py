"""Equation 1 of the SphereDRUNet paper."""

import torch
from torch import Tensor

from ..geometry.grid import Grid
from .indices import child_numbers, gather, ring_numbers, rows_of, window_rows


def sphere_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1, grid: Grid | None = None
) -> Tensor:
    grid = grid or Grid.whole(x.shape[-1])
    centres = ring_numbers(grid)[None] if stride == 1 else child_numbers(grid)
    size = weight.shape[-1]
    rows = window_rows(grid, centres[0]) if size == 3 else rows_of(grid, centres[: size**2])
    out = torch.einsum("oit,bitn->bon", weight.flatten(2), gather(x, rows))
    return out if bias is None else out + bias[:, None]
