"""Copies a signal into faces with their halo, and the adjoint. Both are torch's own gathers."""

from typing import Any

import torch
from torch import Tensor

from ..geometry.grid import Grid
from ..geometry.padding import Copy, padding_copy
from . import tables
from .layout import empty_signal, pixel_major
from .registry import Op, attach_derivative, define_op, keep_grids, run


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
    rows, result = pixel_major(x).mT, out.mT
    torch.index_select(rows, 1, copy.rows, out=result).index_fill_(1, copy.cleared, 0)
    for targets, sources, shares in copy.adds:
        result.index_add_(1, targets, rows.index_select(1, sources).mul_(shares))
    return out


_pad = define_op("pad", _kernel, _output)


class Pad(Op):
    """(batch, channels, pixels) to (batch, channels, cells), by face, y and x."""

    @staticmethod
    def forward(x: Tensor, grid: str, width: int, corners: str, adjoint: bool) -> Tensor:
        return _pad(x, grid, width, corners, adjoint)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.halo, ctx.adjoint = inputs[1:4], inputs[4]
        keep_grids(ctx, inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return run(Pad, grad, *ctx.halo, not ctx.adjoint), None, None, None, None


attach_derivative("pad", Pad)
