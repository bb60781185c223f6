"""Pooling over any window, on the depthwise convolution's tables.

`stencil`, `source` and `target` are keys, as in conv.py.
"""

from typing import Any

import torch
from torch import Tensor

from ..geometry.conv.depthwise import short_windows
from ..geometry.conv.stencils import Stencil
from ..geometry.grid import Grid, npix_of
from . import native, tables
from .conv.depthwise import Depthwise, plan_of
from .layout import empty_signal, pixel_major
from .registry import LinearOp, Op, Tensors, run


def box_weight(x: Tensor, size: int, divisor: int) -> Tensor:
    """The depthwise weight that sums a window and divides it, no less precise than float32."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_full((x.shape[1], 1, size, size), 1 / divisor, dtype=dtype)


def _mean_output(x: Tensor, stencil: str, source: str, target: str, adjoint: bool) -> Tensor:
    return empty_signal(x, x.shape[1], npix_of(source if adjoint else target))


def _mean_kernel(x: Tensor, stencil: str, source: str, target: str, adjoint: bool) -> Tensor:
    window = Stencil.from_key(stencil)
    weight = box_weight(x, window.size, window.size**2)

    def build() -> tuple[Any, list[Tensor]]:
        rows, counts = short_windows(window, Grid.from_key(source), Grid.from_key(target), x.device)
        factors = window.size**2 / counts.to(weight.dtype)[:, None]
        return (rows, factors), [rows, factors]

    def make_up_for_missing_pixels(pooled: Tensor) -> Tensor:
        key = "short windows", stencil, source, target, weight.dtype
        rows, factors = tables.cached(key, x.device, build)
        pooled.mT.index_copy_(1, rows, pooled.mT.index_select(1, rows).mul_(factors))
        return pooled

    if adjoint:
        x = make_up_for_missing_pixels(empty_signal(x, *x.shape[1:]).copy_(x))
    out = Depthwise.kernel(x, weight, None, stencil, source, target, adjoint)
    return out if adjoint else make_up_for_missing_pixels(out)


def _max_outputs(
    x: Tensor, stencil: str, source: str, target: str, with_winners: bool
) -> tuple[Tensor, Tensor]:
    channels, npix = x.shape[1], npix_of(target)
    winners = x.new_empty(x.shape[0], npix if with_winners else 0, channels, dtype=torch.int32)
    return empty_signal(x, channels, npix), winners.mT


def _max_kernel(
    x: Tensor, stencil: str, source: str, target: str, with_winners: bool
) -> tuple[Tensor, Tensor]:
    out, winners = _max_outputs(x, stencil, source, target, with_winners)
    _launch_max(x, out, winners if with_winners else None, (stencil, source, target), False)
    return out, winners


def _max_adjoint_output(
    x: Tensor, winners: Tensor, stencil: str, source: str, target: str
) -> Tensor:
    return empty_signal(x, x.shape[1], npix_of(source))


def _max_adjoint_kernel(
    x: Tensor, winners: Tensor, stencil: str, source: str, target: str
) -> Tensor:
    out = _max_adjoint_output(x, winners, stencil, source, target)
    _launch_max(x, out, winners.mT.contiguous().mT, (stencil, source, target), True)
    return out


def _launch_max(
    x: Tensor, out: Tensor, winners: Tensor | None, keys: tuple[str, str, str], adjoint: bool
) -> None:
    if out.numel():
        size, plan = Stencil.from_key(keys[0]).size, plan_of(*keys, adjoint, x.device)
        native.launch("max_pool", pixel_major(x), out, winners, size, *plan)


class MeanPool(LinearOp, name="mean_pool", kernel=_mean_kernel, output=_mean_output):
    """The mean of the pixels that each window has, or the adjoint of that."""


def _at_winners(x: Tensor, winners: Tensor) -> Tensor:
    return x.gather(2, winners.clamp(min=0).long()).masked_fill(winners < 0, 0)


class MaxPool(Op, name="max_pool", kernel=_max_kernel, output=_max_outputs):
    """Each window's largest value, and the int32 row that holds it. Without `with_winners` those
    rows are left out, and a derivative must find them again."""

    @staticmethod
    def saved(inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> Tensors:
        return [output[1] if inputs[-1] else inputs[0]]

    @classmethod
    def _winners(cls, ctx: Any) -> Tensor:
        (saved,), (*keys, with_winners) = ctx.saved_tensors, ctx.settings
        return saved if with_winners else run(cls, saved.detach(), *keys, True)[1]

    @classmethod
    def backward(cls, ctx: Any, grad: Tensor, _: None) -> Tensors:
        return [run(MaxPoolAdjoint, grad, cls._winners(ctx), *ctx.settings[:3])]

    @classmethod
    def jvp(cls, ctx: Any, tangent: Tensor) -> tuple[Tensor, None]:
        return _at_winners(tangent, cls._winners(ctx)), None


class MaxPoolAdjoint(
    Op, name="max_pool_adjoint", kernel=_max_adjoint_kernel, output=_max_adjoint_output
):
    """Adds each value to its winner's row."""

    @staticmethod
    def saved(inputs: tuple[Any, ...], output: Tensor) -> Tensors:
        return [inputs[1]]

    @classmethod
    def backward(cls, ctx: Any, grad: Tensor) -> Tensors:
        return [_at_winners(grad, *ctx.saved_tensors)]

    @classmethod
    def jvp(cls, ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return run(cls, tangent, *ctx.saved_tensors, *ctx.settings)
