"""Upsampling, pixel-shuffle and reordering."""

from torch import Tensor

from ..geometry.grid import MAX_NSIDE, Grid
from ..ops.bilinear import Bilinear
from ..ops.hierarchy import Hierarchy
from ..ops.registry import run
from ..ops.reorder import Reorder
from .signals import batched, grid_of, require_tensor, shaped_like, upsampling_grids

Scale = float | tuple[float, float]


def sphere_pixel_unshuffle(x: Tensor, grid: Grid | None = None) -> Tensor:
    """Child j of channel c becomes channel 4c + j on `grid.coarser()`; an absent child gives 0."""
    signal = batched(x)
    fine = grid_of(signal, grid)
    return shaped_like(
        x, run(Hierarchy, signal, None, "shuffle", fine.coarser().key, fine.key, False)
    )


def sphere_pixel_shuffle(x: Tensor, grid: Grid | None = None) -> Tensor:
    """Channel 4c + j becomes child j of channel c. `grid` is the result's."""
    signal = batched(x)
    if signal.shape[1] % 4:
        raise ValueError(f"pixel-shuffle needs a multiple of 4 channels, not {signal.shape[1]}")
    coarse, fine = upsampling_grids(signal, grid)
    return shaped_like(x, run(Hierarchy, signal, None, "shuffle", coarse.key, fine.key, True))


def upsampling_doublings(scale_factor: Scale, mode: str) -> int:
    """Checks nn.Upsample's arguments, and returns how many times nside doubles."""
    if mode not in ("nearest", "nearest-exact", "bilinear"):
        raise ValueError(f'mode={mode!r} is not supported: use "nearest" or "bilinear"')
    for doublings in range(MAX_NSIDE.bit_length()):
        factor = 2**doublings
        if scale_factor in (factor, (factor, factor), [factor, factor]):
            return doublings
    raise ValueError(f"scale_factor={scale_factor} is not supported: use one power of two")


def sphere_upsample(
    x: Tensor, grid: Grid | None = None, *, scale_factor: Scale = 2, mode: str = "nearest"
) -> Tensor:
    """torch's `interpolate` on each face with its halo. `grid` is the result's.

    "nearest" copies each pixel to its children. "bilinear" weighs the four nearest pixels, or those
    of them that are there.
    """
    signal = batched(x)
    grids = upsampling_grids(signal, grid, upsampling_doublings(scale_factor, mode))
    if mode == "bilinear":
        return shaped_like(x, run(Bilinear, signal, grids[0].key, grids[-1].key, False))
    for step in range(1, len(grids)):
        signal = run(Hierarchy, signal, None, "sum", grids[step - 1].key, grids[step].key, True)
    return shaped_like(x, signal)


def reorder(x: Tensor, source: str, target: str) -> Tensor:
    """A whole sphere, with pixels on the last dimension, from one order name to another."""
    require_tensor(x)
    npix = x.shape[-1]
    keys = Grid.whole(npix, source).key, Grid.whole(npix, target).key
    # Each layout is kept: where pixels are adjacent, every channel moves as a sample of its own.
    channels = max(x.shape[-2], 1) if x.dim() > 1 and x.stride(-2) == 1 else 1
    return run(Reorder, x.reshape(-1, channels, npix), *keys).reshape(x.shape)
