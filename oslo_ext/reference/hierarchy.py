"""Pooling, upsampling and pixel-shuffle. `grid` is always the finer one."""

import healpy
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..geometry.grid import Grid
from .indices import child_numbers, gather, padded_faces, ring_numbers, rows_of


def _faces(x: Tensor, grid: Grid, width: int, fill: float = 0) -> Tensor:
    """(batch, channels * 12, height, width): each face with its halo."""
    return gather(x, rows_of(grid, padded_faces(grid.nside, width, "zero")[0]), fill).flatten(1, 2)


def _signal(faces: Tensor, grid: Grid) -> Tensor:
    x, y, face = healpy.pix2xyf(grid.nside, ring_numbers(grid))
    return gather(faces.unflatten(1, (-1, 12)).flatten(2), (face * grid.nside + y) * grid.nside + x)


def _coarser(grid: Grid, factor: int) -> Grid:
    return grid if factor == 1 else _coarser(grid.coarser(), factor // 2)


def _halo(size: int, stride: int, dilation: int = 1) -> int:
    return 0 if size == stride else dilation * ((size - 1) // 2)


def sphere_avg_pool2d(
    x: Tensor,
    grid: Grid | None = None,
    *,
    kernel_size: int = 2,
    stride: int | None = None,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
) -> Tensor:
    fine, step = grid or Grid.whole(x.shape[-1]), stride or kernel_size

    def sums(x: Tensor) -> Tensor:
        faces = _faces(x, fine, _halo(kernel_size, step))
        pooled = functional.avg_pool2d(faces, kernel_size, step, divisor_override=1)
        return _signal(pooled, _coarser(fine, step))

    counts = kernel_size**2 if count_include_pad else sums(torch.ones_like(x)).clamp(min=1)
    return sums(x) / (divisor_override or counts)


def sphere_max_pool2d(
    x: Tensor,
    grid: Grid | None = None,
    *,
    kernel_size: int = 2,
    stride: int | None = None,
    dilation: int = 1,
) -> Tensor:
    grid, stride = grid or Grid.whole(x.shape[-1]), stride or kernel_size
    faces = _faces(x, grid, _halo(kernel_size, stride, dilation), -torch.inf)
    pooled = functional.max_pool2d(faces, kernel_size, stride, dilation=dilation)
    return _signal(pooled, _coarser(grid, stride))


def sphere_pixel_unshuffle(x: Tensor, grid: Grid | None = None) -> Tensor:
    grid = grid or Grid.whole(x.shape[-1])
    return gather(x, rows_of(grid, child_numbers(grid))).flatten(1, 2)


def sphere_pixel_shuffle(x: Tensor, grid: Grid | None = None) -> Tensor:
    grid = grid or Grid.whole(4 * x.shape[-1])
    in_row_order = np.argsort(rows_of(grid, child_numbers(grid)), axis=None)[-grid.npix :]
    return gather(x.unflatten(1, (-1, 4)).flatten(2), in_row_order)


def sphere_upsample(
    x: Tensor, grid: Grid | None = None, *, scale_factor: int = 2, mode: str = "nearest"
) -> Tensor:
    fine, scale = grid or Grid.whole(scale_factor**2 * x.shape[-1]), scale_factor

    def enlarged(x: Tensor) -> Tensor:
        faces = functional.interpolate(_faces(x, _coarser(fine, scale), 1), None, scale, mode)
        return _signal(faces[..., scale:-scale, scale:-scale], fine)

    return enlarged(x) / enlarged(torch.ones_like(x))
