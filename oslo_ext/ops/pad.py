"""Copies a signal into faces with their halo, and the adjoint."""

from torch import Tensor

from ..geometry.grid import Grid
from ..geometry.padding import Copy, padding_copy
from . import tables
from .layout import copy_rows, empty_signal, pixel_major
from .registry import LinearOp


def _output(x: Tensor, grid: str, width: int, corners: str, adjoint: bool) -> Tensor:
    known = Grid.from_key(grid)
    return empty_signal(
        x, x.shape[1], known.npix if adjoint else 12 * (known.nside + 2 * width) ** 2
    )


def _kernel(x: Tensor, grid: str, width: int, corners: str, adjoint: bool) -> Tensor:
    def build() -> tuple[Copy, list[Tensor]]:
        copy = padding_copy(Grid.from_key(grid), width, corners, adjoint, x.device)
        return copy, [copy.rows, copy.cleared, *(table for add in copy.adds for table in add)]

    out = _output(x, grid, width, corners, adjoint)
    copy = tables.cached(("pad", grid, width, corners, adjoint), x.device, build)
    x = pixel_major(x)
    rows, result = x.mT, copy_rows(x, copy.rows, out).mT
    result.index_fill_(1, copy.cleared, 0)
    for targets, sources, shares in copy.adds:
        result.index_add_(1, targets, rows.index_select(1, sources).mul_(shares))
    return out


class Pad(LinearOp, name="pad", kernel=_kernel, output=_output):
    """(batch, channels, pixels) to (batch, channels, cells), by face, y and x."""
