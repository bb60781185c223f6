"""The convolution, its adjoint and its weight gradient.

The three are each other's derivatives, so derivatives of any order exist. A weight is
(out_channels, in_channels / groups, *stencil.window). `stencil` is the key of a Stencil. `source`
and `target` are the keys of the grids that it leads from and to; the adjoint runs from `target` to
`source`. Signals have any one of the forms that `layout.empty_like_form` names.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ...geometry.conv.passes import bands, conv_passes
from ...geometry.conv.stencils import Stencil
from ...geometry.grid import Grid, npix_of
from .. import native, tables
from ..layout import aligned_rows, channels_innermost, empty_like_form, kernel_rows, pixel_major
from ..registry import Op, attach_derivative, define_op, keep_grids, run
from .kernel_choice import Work, choose_conv_kernel, uses_tensor_cores


class _Band(NamedTuple):
    """The plan for some rows of a weight."""

    rows: slice | None  # None is all
    plan: Any  # csrc/common/conv.h's ConvPlan
    passes: int
    is_sparse: bool
    borrowed: list[Tensor]


def _plan(
    stencil: str, source: str, target: str, adjoint: bool, device: torch.device
) -> list[_Band]:
    def build() -> tuple[list[_Band], list[Tensor]]:
        window, grids = Stencil.from_key(stencil), (Grid.from_key(source), Grid.from_key(target))
        sizes = [grid.npix for grid in (grids[::-1] if adjoint else grids)]
        plan, parts = [], bands(window)
        for rows in parts:
            passes = conv_passes(
                window, rows, *grids, adjoint, device, native.backend(device) == "cuda"
            )
            views = [
                (
                    to_dlpack(one.sources),
                    to_dlpack(one.targets),
                    one.taps.astype("int8").tobytes(),
                    None if one.means is None else to_dlpack(one.means),
                )
                for one in passes
            ]
            bound = native.module.ConvPlan(views, *sizes)
            borrowed = [table for one in passes for table in one if isinstance(table, Tensor)]
            sparse = bool((passes[0].taps < 0).all((2, 3)).any())
            some = rows if len(parts) > 1 else None
            plan.append(_Band(some, bound, len(passes), sparse, borrowed))
        return plan, [table for band in plan for table in band.borrowed]

    return tables.cached((stencil, source, target, adjoint), device, build)


def _each_group(groups: int, *tensors: tuple[Tensor | None, int]) -> Iterable[Any]:
    """For each group, its part of every (tensor, dimension of channels)."""
    return zip(
        *([None] * groups if whole is None else whole.chunk(groups, dim) for whole, dim in tensors),
        strict=True,
    )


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
    groups: int,
) -> Tensor:
    channels = weight.shape[1] * groups if adjoint else weight.shape[0]
    read, written = (target, source) if adjoint else (source, target)
    return empty_like_form(x, npix_of(read), channels, npix_of(written))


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
    groups: int,
) -> Tensor:
    result = _conv_output(x, weight, bias, residual, stencil, source, target, adjoint, relu, groups)
    if result.numel() == 0:
        return result
    device = x.device
    plan = _plan(stencil, source, target, adjoint, device)
    work: Work = "sparse convolution" if any(band.is_sparse for band in plan) else "convolution"
    kernel = choose_conv_kernel(device, x.dtype, work).kernel
    prepare = aligned_rows if uses_tensor_cores(kernel) else pixel_major
    fuses_relu = relu and len(plan) == 1 and plan[0].passes == 1
    if weight.stride(2) != weight.shape[3] * weight.stride(3):
        weight = weight.contiguous()

    def convolve(
        x: Tensor, weight: Tensor, bias: Tensor | None, added: Tensor | None, out: Tensor
    ) -> None:
        x = prepare(x)
        for rows, bound, *_ in plan:
            taps = weight if rows is None else weight[:, :, rows]
            native.launch("conv", x, taps, adjoint, bias, added, out, bound, fuses_relu, kernel)
            bias, added = None, out

    read, written = (target, source) if adjoint else (source, target)
    npix = npix_of(written)
    x, out = kernel_rows(x, npix_of(read)), kernel_rows(result, npix)
    bias = None if bias is None else bias.contiguous()
    added = None if residual is None else pixel_major(kernel_rows(residual, npix))
    if groups == 1:
        convolve(x, weight, bias, added, out)
    else:
        parts = (pixel_major(x), 1), (weight, 0), (bias, 0), (added, 1), (out, 1)
        for group in _each_group(groups, *parts):
            convolve(*group)
    return result.relu_() if relu and not fuses_relu else result


def _weight_grad_output(
    x: Tensor,
    grad_out: Tensor,
    stencil: str,
    source: str,
    target: str,
    dtype: torch.dtype,
    groups: int,
) -> Tensor:
    window = Stencil.from_key(stencil).window
    return x.new_empty(grad_out.shape[1], x.shape[1] // groups, *window, dtype=dtype)


def _weight_grad_kernel(
    x: Tensor,
    grad_out: Tensor,
    stencil: str,
    source: str,
    target: str,
    dtype: torch.dtype,
    groups: int,
) -> Tensor:
    grad = _weight_grad_output(x, grad_out, stencil, source, target, dtype, groups)
    if x.numel() == 0 or grad.numel() == 0:
        return grad.zero_()
    device = x.device
    plan = _plan(stencil, source, target, False, device)
    kernel = choose_conv_kernel(device, x.dtype, "weight gradient").kernel
    prepare = aligned_rows if uses_tensor_cores(kernel) else pixel_major

    def correlate(x: Tensor, grad_out: Tensor, grad: Tensor) -> None:
        x, grad_out = prepare(x), prepare(grad_out)
        for rows, bound, *_ in plan:
            taps = grad if rows is None else grad[:, :, rows]
            native.launch("conv_weight_grad", x, grad_out, taps, bound, kernel)

    x, grad_out = kernel_rows(x, npix_of(source)), kernel_rows(grad_out, npix_of(target))
    if groups == 1:
        correlate(x, grad_out, grad)
    else:
        for group in _each_group(
            groups, (pixel_major(x), 1), (pixel_major(grad_out), 1), (grad, 0)
        ):
            correlate(*group)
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
        groups: int,
    ) -> Tensor:
        return _conv(x, weight, bias, residual, stencil, source, target, adjoint, relu, groups)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, _, stencil, source, target, ctx.adjoint, relu, ctx.groups = inputs
        ctx.geometry = stencil, source, target
        keep_grids(ctx, source, target)
        ctx.save_for_backward(x, weight, output if relu else None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rectified = ctx.saved_tensors
        grad_x = grad_weight = grad_bias = None
        if rectified is not None:
            grad = torch.ops.aten.threshold_backward(grad, rectified, 0)
        grad = channels_innermost(grad, grad.dtype)
        if ctx.needs_input_grad[0]:
            grad_x = run(
                Conv, grad, weight, None, None, *ctx.geometry, not ctx.adjoint, False, ctx.groups
            )
        if ctx.needs_input_grad[1]:
            signals = (grad, x) if ctx.adjoint else (x, grad)
            grad_weight = run(WeightGrad, *signals, *ctx.geometry, weight.dtype, ctx.groups)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum((0, *range(2, grad.dim())), dtype=weight.dtype)
        grad_residual = grad if ctx.needs_input_grad[3] else None
        return grad_x, grad_weight, grad_bias, grad_residual, *[None] * 6


class WeightGrad(Op):
    @staticmethod
    def forward(
        x: Tensor,
        grad_out: Tensor,
        stencil: str,
        source: str,
        target: str,
        dtype: torch.dtype,
        groups: int,
    ) -> Tensor:
        return _weight_grad(x, grad_out, stencil, source, target, dtype, groups)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.geometry, ctx.groups = inputs[2:5], inputs[6]
        keep_grids(ctx, *inputs[3:5])
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, grad_out = ctx.saved_tensors
        for_x = run(Conv, grad_out, grad, None, None, *ctx.geometry, True, False, ctx.groups)
        for_grad_out = run(Conv, x, grad, None, None, *ctx.geometry, False, False, ctx.groups)
        return for_x, for_grad_out, *[None] * 5


attach_derivative("conv", Conv)
attach_derivative("conv_weight_grad", WeightGrad)
