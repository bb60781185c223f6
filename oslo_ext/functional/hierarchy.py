"""Pooling, upsampling, pixel-shuffle and reordering."""

from torch import Tensor

from ..geometry.grid import Grid
from ..ops.hierarchy import Hierarchy
from ..ops.registry import run
from ..ops.reorder import Reorder
from .signals import batched, grid_of, require_tensor, shaped_like, upsampling_grids


def _down(x: Tensor, mode: str, grid: Grid | None) -> Tensor:
    signal = batched(x)
    fine = grid_of(signal, grid)
    return shaped_like(x, run(Hierarchy, signal, None, mode, fine.coarser().key, fine.key, False))


def _up(x: Tensor, mode: str, grid: Grid | None) -> Tensor:
    signal = batched(x)
    coarse, fine = upsampling_grids(signal, grid)
    return shaped_like(x, run(Hierarchy, signal, None, mode, coarse.key, fine.key, True))


def sphere_avg_pool2d(x: Tensor, grid: Grid | None = None) -> Tensor:
    """The mean of each parent's children, on `grid.coarser()`."""
    return _down(x, "mean", grid)


def sphere_max_pool2d(x: Tensor, grid: Grid | None = None) -> Tensor:
    """The largest of each parent's children, on `grid.coarser()`."""
    return _down(x, "max", grid)


def sphere_pixel_unshuffle(x: Tensor, grid: Grid | None = None) -> Tensor:
    """Child j of channel c becomes channel 4c + j on `grid.coarser()`; an absent child gives 0."""
    return _down(x, "shuffle", grid)


def sphere_pixel_shuffle(x: Tensor, grid: Grid | None = None) -> Tensor:
    """Channel 4c + j becomes child j of channel c. `grid` is the result's."""
    if batched(x).shape[1] % 4:
        raise ValueError(f"pixel-shuffle needs a multiple of 4 channels, not {x.shape[-2]}")
    return _up(x, "shuffle", grid)


def sphere_upsample(x: Tensor, grid: Grid | None = None) -> Tensor:
    """Copies each pixel to its children. `grid` is the result's."""
    return _up(x, "sum", grid)


def reorder(x: Tensor, source: str, target: str) -> Tensor:
    """A whole sphere, with pixels on the last dimension, from one order name to another."""
    require_tensor(x)
    npix = x.shape[-1]
    keys = Grid.whole(npix, source).key, Grid.whole(npix, target).key
    # Each layout is kept: where pixels are adjacent, every channel moves as a sample of its own.
    channels = max(x.shape[-2], 1) if x.dim() > 1 and x.stride(-2) == 1 else 1
    return run(Reorder, x.reshape(-1, channels, npix), *keys).reshape(x.shape)
