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
from .registry import Op, attach_derivative, define_op, keep_grids, run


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
    out = Depthwise.forward(x, weight, None, stencil, source, target, adjoint)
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


_mean_pool = define_op("mean_pool", _mean_kernel, _mean_output)
_max_pool = define_op("max_pool", _max_kernel, _max_outputs)
_max_adjoint = define_op("max_pool_adjoint", _max_adjoint_kernel, _max_adjoint_output)


class MeanPool(Op):
    """The mean of the pixels that each window has, or the adjoint of that."""

    @staticmethod
    def forward(x: Tensor, stencil: str, source: str, target: str, adjoint: bool) -> Tensor:
        return _mean_pool(x, stencil, source, target, adjoint)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.geometry, ctx.adjoint = inputs[1:4], inputs[4]
        keep_grids(ctx, *inputs[2:4])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return run(MeanPool, grad, *ctx.geometry, not ctx.adjoint), None, None, None, None


class MaxPool(Op):
    """Each window's largest value, and the int32 row that holds it. Without `with_winners` those
    rows are left out, and a gradient must find them again."""

    @staticmethod
    def forward(
        x: Tensor, stencil: str, source: str, target: str, with_winners: bool
    ) -> tuple[Tensor, Tensor]:
        return _max_pool(x, stencil, source, target, with_winners)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.geometry, ctx.with_winners = inputs[1:4], inputs[4]
        keep_grids(ctx, *inputs[2:4])
        ctx.set_materialize_grads(False)  # or the winners would get a gradient of zeros
        ctx.save_for_backward(output[1] if ctx.with_winners else inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors
        if grad is not None:
            winners = saved if ctx.with_winners else run(MaxPool, saved, *ctx.geometry, True)[1]
            grad = run(MaxPoolAdjoint, grad, winners, *ctx.geometry)
        return grad, None, None, None, None


class MaxPoolAdjoint(Op):
    """Adds each value to its winner's row."""

    @staticmethod
    def forward(x: Tensor, winners: Tensor, stencil: str, source: str, target: str) -> Tensor:
        return _max_adjoint(x, winners, stencil, source, target)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (winners,) = ctx.saved_tensors
        taken = grad.gather(2, winners.clamp(min=0).long())
        return taken.masked_fill(winners < 0, 0), None, None, None, None


attach_derivative("mean_pool", MeanPool)
attach_derivative("max_pool", MaxPool)
attach_derivative("max_pool_adjoint", MaxPoolAdjoint)
