"""The depthwise convolution, its adjoint, and the gradients of its weight and bias.

They are each other's derivatives, so derivatives of any order exist. A weight is
(channels, 1, size, size). `stencil`, `source` and `target` are keys, as in conv.py.
"""

from typing import Any

import torch
from torch import Tensor

from ...geometry.conv.depthwise import adjoint_seams, depthwise_pass
from ...geometry.conv.stencils import Stencil
from ...geometry.grid import Grid, npix_of
from .. import native, tables
from ..layout import converted_once, empty_signal, pixel_major
from ..registry import Op, Tensors, factor_pairs, run


def plan_of(stencil: str, source: str, target: str, adjoint: bool, device: torch.device) -> Any:
    """The pass's tables, and the adjoint's seams or None."""

    def build() -> tuple[Any, list[Tensor]]:
        window, grids = Stencil.from_key(stencil), (Grid.from_key(source), Grid.from_key(target))
        *indices, stride = depthwise_pass(window, *grids, adjoint, device)
        seams = [*adjoint_seams(window, *grids, device)] if adjoint else []
        rows = [grid.npix for grid in (grids[::-1] if adjoint else grids)]
        bound = (*indices, stride, *rows)
        return (bound, tuple(seams) or None), indices + seams

    return tables.cached(("depthwise", stencil, source, target, adjoint), device, build)


def _output(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stencil: str,
    source: str,
    target: str,
    adjoint: bool,
) -> Tensor:
    return empty_signal(x, x.shape[1], npix_of(source if adjoint else target))


def _kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stencil: str,
    source: str,
    target: str,
    adjoint: bool,
) -> Tensor:
    out = _output(x, weight, bias, stencil, source, target, adjoint)
    if out.numel():
        bias = None if bias is None else bias.contiguous()
        plan = plan_of(stencil, source, target, adjoint, x.device)
        native.launch("depthwise", pixel_major(x), weight.contiguous(), bias, out, *plan)
    return out


def _grad_outputs(
    x: Tensor, grad_out: Tensor, stencil: str, source: str, target: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    channels, window = x.shape[1], Stencil.from_key(stencil).window
    return x.new_empty(channels, 1, *window, dtype=dtype), x.new_empty(channels, dtype=dtype)


def _grad_kernel(
    x: Tensor, grad_out: Tensor, stencil: str, source: str, target: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    weight, bias = _grad_outputs(x, grad_out, stencil, source, target, dtype)
    if x.numel() == 0:
        return weight.zero_(), bias.zero_()
    forward = plan_of(stencil, source, target, False, x.device)[0]
    native.launch("depthwise_grad", pixel_major(x), pixel_major(grad_out), weight, bias, forward)
    return weight, bias


class Depthwise(Op, name="depthwise", kernel=_kernel, output=_output):
    @staticmethod
    def saved(inputs: tuple[Any, ...], output: Tensor) -> Tensors:
        return inputs[:2]

    @classmethod
    def backward(cls, ctx: Any, grad: Tensor) -> Tensors:
        (x, weight), (*keys, adjoint) = ctx.saved_tensors, ctx.settings
        grad_x = grad_weight = grad_bias = None
        grad = converted_once(grad)
        if ctx.needs_input_grad[0]:
            grad_x = run(cls, grad, weight, None, *keys, not adjoint)
        if ctx.needs_input_grad[1]:
            signals = (grad, x) if adjoint else (x, grad)
            grad_weight, grad_bias = run(DepthwiseGrad, *signals, *keys, weight.dtype)
        if not ctx.needs_input_grad[2]:
            grad_bias = None
        elif adjoint or grad_bias is None:
            grad_bias = grad.sum((0, 2), dtype=weight.dtype)
        return grad_x, grad_weight, grad_bias

    @classmethod
    def jvp(cls, ctx: Any, x: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        first, *others = factor_pairs(ctx.saved_tensors, x, weight)
        total = run(cls, *first, bias, *ctx.settings)
        return total + run(cls, *others[0], None, *ctx.settings) if others else total


class DepthwiseGrad(Op, name="depthwise_grad", kernel=_grad_kernel, output=_grad_outputs):
    """The gradients of the weight and of the bias."""

    @staticmethod
    def saved(inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> Tensors:
        return inputs[:2]

    @classmethod
    def backward(cls, ctx: Any, weight: Tensor | None, bias: Tensor) -> Tensors:
        (x, grad_out), keys = ctx.saved_tensors, ctx.settings[:3]
        if weight is None:
            return None, bias[:, None].expand_as(grad_out)
        for_x = run(Depthwise, grad_out, weight, None, *keys, True)
        return for_x, run(Depthwise, x, weight, bias, *keys, False)

    @classmethod
    def jvp(cls, ctx: Any, x: Tensor | None, grad_out: Tensor | None) -> tuple[Any, Tensor]:
        terms = [
            run(cls, *pair, *ctx.settings) for pair in factor_pairs(ctx.saved_tensors, x, grad_out)
        ]
        bias = terms[-1][1]
        return sum(term[0] for term in terms), torch.zeros_like(bias) if grad_out is None else bias


def depthwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stencil: str,
    source: str,
    target: str,
    adjoint: bool,
) -> Tensor:
    """`Depthwise` with a channel multiplier, from torch's weights for as many groups as `x` has
    channels: (channels * multiplier, 1, size, size), or (channels, multiplier, size, size) for the
    adjoint."""
    if adjoint and weight.shape[1] > 1:
        weight = weight.flatten(0, 1)[:, None]
    if weight.shape[0] != x.shape[1]:
        x = x.mT.repeat_interleave(weight.shape[0] // x.shape[1], 2).mT
    return run(Depthwise, x, weight, bias, stencil, source, target, adjoint)
