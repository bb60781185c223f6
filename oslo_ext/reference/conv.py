"""torch's planar convolution on each face with its halo. At 3x3 it is equation 1 of the
SphereDRUNet paper."""

import healpy
import numpy as np
import torch
from torch import Tensor

from ..geometry.grid import Grid
from .indices import gather, padded_faces, ring_numbers, rows_of


def sphere_pad(x: Tensor, width: int, grid: Grid | None = None, *, corners: str = "zero") -> Tensor:
    grid = grid or Grid.whole(x.shape[-1])
    rows = rows_of(grid, padded_faces(grid.nside, width, corners))
    return gather(x, rows).mean(2).transpose(1, 2)


def sphere_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    grid: Grid | None = None,
    *,
    dilation: int = 1,
    groups: int = 1,
    corners: str = "zero",
) -> Tensor:
    grid, size = grid or Grid.whole(x.shape[-1]), weight.shape[-1]
    width = 0 if size == stride else dilation * ((size - 1) // 2)
    rows = rows_of(grid, padded_faces(grid.nside, width, corners))
    for _ in range(stride.bit_length() - 1):
        grid = grid.coarser()
    column, row, face = np.array(healpy.pix2xyf(grid.nside, ring_numbers(grid)))[..., None, None]
    steps = dilation * np.arange(size)
    first, second = rows[:, face, stride * row + steps[:, None], stride * column + steps]
    windows = gather(x, first) if corners == "zero" else (gather(x, first) + gather(x, second)) / 2
    by_group = weight.unflatten(0, (groups, -1)), windows.unflatten(1, (groups, -1))
    out = torch.einsum("goiyx,bginyx->bgon", *by_group).flatten(1, 2)
    return out if bias is None else out + bias[:, None]
