"""Pooling, with torch's arguments. A pixel that is not there counts as torch's padding does."""

from typing import Any

import torch
from torch import Tensor

from ..geometry.conv.stencils import Stencil
from ..geometry.grid import Grid
from ..ops.conv.depthwise import Depthwise
from ..ops.hierarchy import Hierarchy
from ..ops.layout import as_signal
from ..ops.pooling import MaxPool, MeanPool, box_weight
from ..ops.registry import run
from .conv import Size, stencil_of
from .signals import batched, grid_of, require_tensor, shaped_like, upsampling_grids

_CHILDREN = Stencil(2, 2)


def pooling_window(
    kernel_size: Size, stride: Size | None, dilation: Size = 1
) -> tuple[Stencil, int]:
    """The window, and how many times it is applied: a patch wider than 2 is 2x2 again and again."""
    if stride is None:
        stride = kernel_size
    stencil, halvings = stencil_of(kernel_size, stride, dilation, "zero")
    return stencil, halvings + 1


def _grids(signal: Tensor, grid: Grid | None, stencil: Stencil, times: int) -> list[str]:
    """The keys of the grids that pooling passes through."""
    grids = [grid_of(signal, grid)]
    for _ in range(times):
        grids.append(grids[-1] if stencil.stride == 1 else grids[-1].coarser())
    return [one.key for one in grids]


def _to_parents(signal: Tensor, mode: str, grids: list[str]) -> Tensor:
    for step in range(1, len(grids)):
        signal = run(Hierarchy, signal, None, mode, grids[step], grids[step - 1], False)
    return signal


def sphere_avg_pool2d(
    x: Tensor,
    grid: Grid | None = None,
    *,
    kernel_size: Size = 2,
    stride: Size | None = None,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window: by default, of each parent's children, on `grid.coarser()`.

    Unlike torch's, it leaves missing pixels out of the count unless `count_include_pad`.
    """
    stencil, times = pooling_window(kernel_size, stride)
    signal = batched(x)
    grids = _grids(signal, grid, stencil, times)
    if divisor_override == 0:
        raise ValueError("divisor_override must not be zero")
    divisor = divisor_override or (stencil.size ** (2 * times) if count_include_pad else None)
    is_whole = grid is None or grid.is_whole
    if stencil != _CHILDREN and divisor is not None:
        weight = box_weight(signal, stencil.size, divisor)
        out = run(Depthwise, signal, weight, None, stencil.key, *grids, False)
    elif stencil != _CHILDREN:
        out = run(MeanPool, signal, stencil.key, *grids, False)
    elif (is_whole and divisor_override is None) or (times == 1 and divisor is None):
        out = _to_parents(signal, "mean", grids)
    else:  # where families differ in size, a mean of means would be wrong
        wide = signal.to(torch.promote_types(x.dtype, torch.float32))
        counts = divisor or _to_parents(wide.new_ones(1, 1, x.shape[-1]), "sum", grids)
        out = (_to_parents(wide, "sum", grids) / counts).to(x.dtype)
    return shaped_like(x, out)


def sphere_max_pool2d(
    x: Tensor,
    grid: Grid | None = None,
    *,
    kernel_size: Size = 2,
    stride: Size | None = None,
    dilation: Size = 1,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window: by default, of each parent's children, on `grid.coarser()`.

    With `return_indices` it also returns where each value stood on the last dimension of `x`.
    """
    return max_pool_windows(x, grid, *pooling_window(kernel_size, stride, dilation), return_indices)


def max_pool_windows(
    x: Tensor, grid: Grid | None, stencil: Stencil, times: int, return_indices: bool
) -> Any:
    """`sphere_max_pool2d` for any stencil."""
    out, indices = batched(x), None
    grids = _grids(out, grid, stencil, times)
    if stencil == _CHILDREN and not return_indices:
        return shaped_like(x, _to_parents(out, "max", grids))
    with_winners = return_indices or (x.requires_grad and torch.is_grad_enabled())
    for step in range(times):
        out, winners = run(MaxPool, out, stencil.key, *grids[step : step + 2], with_winners)
        if return_indices:
            indices = winners.long() if indices is None else indices.gather(2, winners.long())
    return (
        shaped_like(x, out) if indices is None else (shaped_like(x, out), shaped_like(x, indices))
    )


def sphere_max_unpool2d(
    x: Tensor,
    indices: Tensor,
    grid: Grid | None = None,
    *,
    kernel_size: Size = 2,
    stride: Size | None = None,
) -> Tensor:
    """Puts each value where `sphere_max_pool2d` found it, among zeros. `grid` is the result's."""
    stencil, times = pooling_window(kernel_size, stride)
    signal = batched(x)
    require_tensor(indices)
    if indices.shape != x.shape or indices.dtype != torch.int64:
        raise ValueError(
            f"indices must be int64 and of the signal's shape {tuple(x.shape)}, "
            f"not {indices.dtype} {tuple(indices.shape)}"
        )
    npix = upsampling_grids(signal, grid, times * (stencil.stride - 1))[-1].npix
    rows = indices[None] if x.dim() == 2 else as_signal(indices, x.shape[-1])
    zeros = signal.new_zeros(signal.shape[0], npix, signal.shape[1])
    return shaped_like(x, zeros.scatter(1, rows.mT, signal.mT).mT)
