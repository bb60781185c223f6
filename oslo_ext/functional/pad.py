"""Faces with their halo, on which any planar layer becomes a spherical one."""

from torch import Tensor

from ..geometry.grid import MAX_PIXELS, Grid
from ..geometry.halo import require_corner_rule
from ..ops.pad import Pad
from ..ops.registry import run
from .signals import batched, grid_of


def sphere_pad(x: Tensor, width: int, grid: Grid | None = None, *, corners: str = "zero") -> Tensor:
    """(batch, channels, pixels) as (batch, 12, channels, side, side), by y and then x, where side
    is nside + 2 width. The faces are channels-last, and a time dimension follows the batch.

    Args:
        width: of the halo. Cells more than nside outside the face are zero.
        corners: what the halo holds where only three faces meet: "zero" or NVIDIA's "fill". A pixel
            that `grid` lacks counts as zero.
    """
    signal = batched(x)
    grid = grid_of(signal, grid)
    require_corner_rule(corners)
    if width < 0:
        raise ValueError(f"width={width} must not be negative")
    side = grid.nside + 2 * width
    if 12 * side**2 > MAX_PIXELS:
        raise ValueError(f"twelve faces of nside {grid.nside} have too many cells for one tensor")
    cells = run(Pad, signal, grid.key, int(width), corners, False)
    leading = (*x.shape[:1], *x.shape[2:-1]) if x.dim() > 2 else ()
    return cells.mT.view(*leading, 12, side, side, signal.shape[1]).movedim(-1, -3)
