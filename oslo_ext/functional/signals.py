"""The argument checks that every function on spherical signals shares."""

import torch
from torch import Tensor

from ..geometry.grid import Grid
from ..ops.layout import as_signal
from ..ops.registry import FLOATING


def require_tensor(x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(x).__name__}: use torch.as_tensor")


def require_floating(x: Tensor) -> None:
    if x.dtype not in FLOATING:
        raise TypeError(f"a signal must be floating point, not {x.dtype}: convert it with .float()")


def require_signal(x: Tensor) -> None:
    require_tensor(x)
    if x.dim() not in (2, 3, 4):
        raise ValueError(
            "a spherical signal is (batch, channels, pixels), (batch, channels, time, pixels) or "
            f"(channels, pixels), not {tuple(x.shape)}"
        )
    require_floating(x)


def batched(x: Tensor) -> Tensor:
    """`x` as (batch, channels, pixels), checked. Each time step becomes a sample."""
    require_signal(x)
    return x[None] if x.dim() == 2 else as_signal(x, x.shape[-1])


def shaped_like(x: Tensor, out: Tensor) -> Tensor:
    """Undoes `batched(x)` on a result."""
    if x.dim() == 4:
        steps = out.movedim(1, -1)
        return steps.view(x.shape[0], x.shape[2], *steps.shape[1:]).movedim(-1, 1)
    return out if x.dim() == 3 else out[0]


def grid_of(x: Tensor, grid: Grid | None) -> Grid:
    """The grid that `x` lies on: the one given, checked, or else the whole NESTED sphere."""
    if grid is None:
        return Grid.whole(x.shape[-1])
    if not isinstance(grid, Grid):
        raise TypeError(f"grid must be an oslo_ext.Grid, not {type(grid).__name__}")
    if x.shape[-1] != grid.npix:
        raise ValueError(
            f"the signal has {x.shape[-1]} pixels on its last dimension, but {grid} has "
            f"{grid.npix}: pass the grid that it lies on (after pooling, grid.coarser())"
        )
    return grid


def upsampling_grids(x: Tensor, grid: Grid | None, doublings: int = 1) -> list[Grid]:
    """The grids from that of `x` to the result's. `grid` is the result's, or else that of `x`."""
    if isinstance(grid, Grid) and grid.nside % 2**doublings == 0:
        grids = [grid]
        for _ in range(doublings):
            grids.insert(0, grids[0].coarser())
        if grids[0].npix == x.shape[-1]:
            return grids
    grids = [grid_of(x, grid)]
    for _ in range(doublings):
        grids.append(grids[-1].finer())
    return grids


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would make of `x` in a convolution, or None where it is left alone."""
    kind = "cpu" if x.is_cpu else "cuda" if x.is_cuda else None
    if kind is None or x.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
