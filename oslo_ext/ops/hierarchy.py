"""Ops between four children and their parent: pooling and pixel-shuffle, with their adjoints."""

from typing import Any

from torch import Tensor

from ..geometry.conv.passes import children_table, parents_in_line
from ..geometry.grid import Grid, npix_of
from . import native, tables
from .layout import empty_signal, pixel_major
from .registry import LinearOp, Op, Tensors, run


def _output(x: Tensor, guide: Tensor | None, mode: str, coarse: str, fine: str, up: bool) -> Tensor:
    channels = x.shape[1]
    if mode == "shuffle":
        channels = channels // 4 if up else channels * 4
    return empty_signal(x, channels, npix_of(fine if up else coarse))


def _kernel(x: Tensor, guide: Tensor | None, mode: str, coarse: str, fine: str, up: bool) -> Tensor:
    def build() -> tuple[Any, list[Tensor]]:
        children = Grid.from_key(fine)
        table = children_table(Grid.from_key(coarse), children, x.device)
        return (table, children.npix, parents_in_line(table, children)), [table]

    out = _output(x, guide, mode, coarse, fine, up)
    if out.numel():
        x = pixel_major(x)
        family = tables.cached(("children", coarse, fine), x.device, build)
        guide = None if guide is None else pixel_major(guide)
        native.launch("hierarchy", *((x, out) if up else (out, x)), guide, *family, mode, up)
    return out


class Hierarchy(Op, name="hierarchy", kernel=_kernel, output=_output):
    """Children to parent, or with `up` the adjoint of that, by one of these modes:

    sum, mean  over the children present
    max        the child at which `guide`, or without one `x` itself, is largest
    shuffle    child j of channel c is the parent's channel 4c + j
    """

    @staticmethod
    def saved(inputs: tuple[Any, ...], output: Tensor) -> Tensors:
        x, guide, mode = inputs[:3]
        return [x if mode == "max" and guide is None else guide]

    @classmethod
    def backward(cls, ctx: Any, grad: Tensor) -> Tensors:
        return [run(cls, grad, _guide(ctx), *LinearOp.adjoint(*ctx.settings))]

    @classmethod
    def jvp(cls, ctx: Any, tangent: Tensor, _: Tensor | None) -> Tensor:
        return run(cls, tangent, _guide(ctx), *ctx.settings)


def _guide(ctx: Any) -> Tensor | None:
    (guide,) = ctx.saved_tensors
    return None if guide is None else guide.detach()
