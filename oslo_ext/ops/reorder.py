"""Moves a whole sphere from one pixel order to another. The way back is the adjoint."""

from typing import Any

import torch
from torch import Tensor

from ..geometry.conv.passes import reorder_table
from ..geometry.grid import Grid
from . import native, tables
from .layout import empty_signal, has_copy_kernels, pixel_major
from .registry import Op, attach_derivative, define_op, run


def _output(x: Tensor, source: str, target: str) -> Tensor:
    return empty_signal(x, x.shape[1], x.shape[2])


def _kernel(x: Tensor, source: str, target: str) -> Tensor:
    def build() -> tuple[Tensor, list[Tensor]]:
        table = reorder_table(Grid.from_key(source), Grid.from_key(target), x.device)
        return table, [table]

    out, rows = _output(x, source, target), tables.cached((source, target), x.device, build)
    if has_copy_kernels(x):
        native.launch("reorder", pixel_major(x), out, rows)
    else:
        torch.index_select(x.mT, 1, rows, out=out.mT)
    return out


_reorder = define_op("reorder", _kernel, _output)


class Reorder(Op):
    @staticmethod
    def forward(x: Tensor, source: str, target: str) -> Tensor:
        return _reorder(x, source, target)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.source, ctx.target = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return run(Reorder, grad, ctx.target, ctx.source), None, None


attach_derivative("reorder", Reorder)
