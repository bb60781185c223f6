"""The convolution, its adjoint and its weight gradient.

The three are each other's derivatives, so derivatives of any order exist. A weight is
(out_channels, in_channels, *stencil.window). `source` and `target` are the keys of the grids that
the stencil leads from and to; the adjoint runs from `target` to `source`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ..geometry.grid import Grid, npix_of
from ..geometry.plans import adjoint_plan, forward_plan
from ..geometry.stencils import STENCILS
from . import native, tables
from .kernel_choice import choose_conv_kernel, uses_tensor_cores
from .layout import aligned_rows, empty_signal, pixel_major
from .registry import Op, attach_derivative, define_op, keep_grids, run


def _passes(stencil: str, source: str, target: str, adjoint: bool, device: torch.device) -> Any:
    def build() -> tuple[Any, list[Tensor]]:
        grids = Grid.from_key(source), Grid.from_key(target)
        plan = (adjoint_plan if adjoint else forward_plan)(STENCILS[stencil], *grids, device)
        rows = [grid.npix for grid in (grids[::-1] if adjoint else grids)]
        passes = [(to_dlpack(s), to_dlpack(t), taps.tobytes(), *rows, None) for s, t, taps in plan]
        return passes, [table for one in plan for table in (one.sources, one.targets)]

    return tables.cached((stencil, source, target, adjoint), device, build)


def _conv_output(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stencil: str,
    source: str,
    target: str,
    adjoint: bool,
    relu: bool,
) -> Tensor:
    return empty_signal(x, weight.shape[int(adjoint)], npix_of(source if adjoint else target))


def _conv_kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stencil: str,
    source: str,
    target: str,
    adjoint: bool,
    relu: bool,
) -> Tensor:
    out = _conv_output(x, weight, bias, residual, stencil, source, target, adjoint, relu)
    if out.numel() == 0:
        return out
    kernel = choose_conv_kernel(x.device, x.dtype).kernel
    native.launch(
        "conv",
        aligned_rows(x) if uses_tensor_cores(kernel) else pixel_major(x),
        weight if weight.stride(2) == weight.shape[3] * weight.stride(3) else weight.contiguous(),
        adjoint,
        None if bias is None else bias.contiguous(),
        None if residual is None else pixel_major(residual),
        out,
        _passes(stencil, source, target, adjoint, x.device),
        relu,
        kernel,
    )
    return out


def _weight_grad_output(
    x: Tensor, grad_out: Tensor, stencil: str, source: str, target: str, dtype: torch.dtype
) -> Tensor:
    return x.new_empty(grad_out.shape[1], x.shape[1], *STENCILS[stencil].window, dtype=dtype)


def _weight_grad_kernel(
    x: Tensor, grad_out: Tensor, stencil: str, source: str, target: str, dtype: torch.dtype
) -> Tensor:
    grad = _weight_grad_output(x, grad_out, stencil, source, target, dtype)
    if x.numel() == 0 or grad.numel() == 0:
        return grad.zero_()
    kernel = choose_conv_kernel(x.device, x.dtype).kernel
    prepare = aligned_rows if uses_tensor_cores(kernel) else pixel_major
    (only,) = _passes(stencil, source, target, False, x.device)
    native.launch("conv_weight_grad", prepare(x), prepare(grad_out), grad, only, kernel)
    return grad


_conv = define_op("conv", _conv_kernel, _conv_output)
_weight_grad = define_op("conv_weight_grad", _weight_grad_kernel, _weight_grad_output)


class Conv(Op):
    """relu(convolution + bias + residual)."""

    @staticmethod
    def forward(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        stencil: str,
        source: str,
        target: str,
        adjoint: bool,
        relu: bool,
    ) -> Tensor:
        return _conv(x, weight, bias, residual, stencil, source, target, adjoint, relu)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, _, stencil, source, target, ctx.adjoint, relu = inputs
        ctx.geometry = stencil, source, target
        keep_grids(ctx, source, target)
        ctx.save_for_backward(x, weight, output if relu else None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rectified = ctx.saved_tensors
        grad_x = grad_weight = grad_bias = None
        if rectified is not None:
            grad = torch.ops.aten.threshold_backward(grad, rectified, 0)
        if ctx.needs_input_grad[0]:
            grad_x = run(Conv, grad, weight, None, None, *ctx.geometry, not ctx.adjoint, False)
        if ctx.needs_input_grad[1]:
            signals = (grad, x) if ctx.adjoint else (x, grad)
            grad_weight = run(WeightGrad, *signals, *ctx.geometry, weight.dtype)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum((0, 2), dtype=weight.dtype)
        grad_residual = grad if ctx.needs_input_grad[3] else None
        return grad_x, grad_weight, grad_bias, grad_residual, None, None, None, None, None


class WeightGrad(Op):
    @staticmethod
    def forward(
        x: Tensor, grad_out: Tensor, stencil: str, source: str, target: str, dtype: torch.dtype
    ) -> Tensor:
        return _weight_grad(x, grad_out, stencil, source, target, dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.geometry = inputs[2:5]
        keep_grids(ctx, *inputs[3:5])
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, grad_out = ctx.saved_tensors
        for_x = run(Conv, grad_out, grad, None, None, *ctx.geometry, True, False)
        for_grad_out = run(Conv, x, grad, None, None, *ctx.geometry, False, False)
        return for_x, for_grad_out, None, None, None, None


attach_derivative("conv", Conv)
attach_derivative("conv_weight_grad", WeightGrad)
