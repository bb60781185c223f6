"""The depthwise convolution, its adjoint, and the gradients of its weight and bias.

They are each other's derivatives, so derivatives of any order exist. A weight is
(channels, 1, size, size). `stencil`, `source` and `target` are keys, as in conv.py.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ...geometry.conv.depthwise import adjoint_seams, depthwise_pass
from ...geometry.conv.stencils import Stencil
from ...geometry.grid import Grid, npix_of
from .. import native, tables
from ..layout import empty_signal, pixel_major
from ..registry import Op, attach_derivative, define_op, keep_grids, run


def plan_of(stencil: str, source: str, target: str, adjoint: bool, device: torch.device) -> Any:
    """The pass's tables, and the adjoint's seams or None."""

    def build() -> tuple[Any, list[Tensor]]:
        window, grids = Stencil.from_key(stencil), (Grid.from_key(source), Grid.from_key(target))
        *indices, stride = depthwise_pass(window, *grids, adjoint, device)
        seams = [*adjoint_seams(window, *grids, device)] if adjoint else []
        rows = [grid.npix for grid in (grids[::-1] if adjoint else grids)]
        bound = (*map(to_dlpack, indices), stride, *rows)
        return (bound, tuple(map(to_dlpack, seams)) or None), indices + seams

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


_depthwise = define_op("depthwise", _kernel, _output)
_depthwise_grad = define_op("depthwise_grad", _grad_kernel, _grad_outputs)


class Depthwise(Op):
    @staticmethod
    def forward(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stencil: str,
        source: str,
        target: str,
        adjoint: bool,
    ) -> Tensor:
        return _depthwise(x, weight, bias, stencil, source, target, adjoint)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, stencil, source, target, ctx.adjoint = inputs
        ctx.geometry = stencil, source, target
        keep_grids(ctx, source, target)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = run(Depthwise, grad, weight, None, *ctx.geometry, not ctx.adjoint)
        if ctx.needs_input_grad[1]:
            signals = (grad, x) if ctx.adjoint else (x, grad)
            grad_weight, grad_bias = run(DepthwiseGrad, *signals, *ctx.geometry, weight.dtype)
        if not ctx.needs_input_grad[2]:
            grad_bias = None
        elif ctx.adjoint or grad_bias is None:
            grad_bias = grad.sum((0, 2), dtype=weight.dtype)
        return grad_x, grad_weight, grad_bias, None, None, None, None


class DepthwiseGrad(Op):
    """The gradients of the weight and of the bias."""

    @staticmethod
    def forward(
        x: Tensor, grad_out: Tensor, stencil: str, source: str, target: str, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        return _depthwise_grad(x, grad_out, stencil, source, target, dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.geometry = inputs[2:5]
        keep_grids(ctx, *inputs[3:5])
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, weight: Tensor, bias: Tensor) -> tuple[Tensor | None, ...]:
        x, grad_out = ctx.saved_tensors
        for_x = run(Depthwise, grad_out, weight, None, *ctx.geometry, True)
        for_grad_out = run(Depthwise, x, weight, bias, *ctx.geometry, False)
        return for_x, for_grad_out, None, None, None, None


attach_derivative("depthwise", Depthwise)
attach_derivative("depthwise_grad", DepthwiseGrad)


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
