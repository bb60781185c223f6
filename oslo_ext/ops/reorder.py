"""Moves a whole sphere from one pixel order to another. The way back is the adjoint."""

from typing import Any

import torch
from torch import Tensor

from ..geometry.conv.passes import reorder_table
from ..geometry.grid import Grid
from . import native, tables
from .layout import empty_signal, has_copy_kernels, pixel_major
from .registry import LinearOp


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


class Reorder(LinearOp, name="reorder", kernel=_kernel, output=_output):
    @staticmethod
    def adjoint(*grids: Any) -> tuple[Any, ...]:
        return grids[::-1]
