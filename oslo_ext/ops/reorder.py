"""Moves a whole sphere from one pixel order to another. The way back is the adjoint."""

from typing import Any

from torch import Tensor

from ..geometry.conv.passes import reorder_table
from ..geometry.grid import Grid
from . import tables
from .layout import copy_rows, empty_signal
from .registry import LinearOp


def _output(x: Tensor, source: str, target: str) -> Tensor:
    return empty_signal(x, x.shape[1], x.shape[2])


def _kernel(x: Tensor, source: str, target: str) -> Tensor:
    def build() -> tuple[Tensor, list[Tensor]]:
        table = reorder_table(Grid.from_key(source), Grid.from_key(target), x.device)
        return table, [table]

    out, rows = _output(x, source, target), tables.cached((source, target), x.device, build)
    return copy_rows(x, rows, out)


class Reorder(LinearOp, name="reorder", kernel=_kernel, output=_output):
    @staticmethod
    def adjoint(*grids: Any) -> tuple[Any, ...]:
        return grids[::-1]
