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
from ..registry import Op, Tensors, factor_pairs, run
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


class Conv(Op, name="conv", kernel=_conv_kernel, output=_conv_output):
    """relu(convolution + bias + residual)."""

    @staticmethod
    def saved(inputs: tuple[Any, ...], output: Tensor) -> Tensors:
        relu = inputs[-2]
        return inputs[0], inputs[1], output if relu else None

    @classmethod
    def backward(cls, ctx: Any, grad: Tensor) -> Tensors:
        (x, weight, rectified), (*keys, adjoint, _, groups) = ctx.saved_tensors, ctx.settings
        wants_x, wants_weight, wants_bias, wants_residual = ctx.needs_input_grad[:4]
        grad_x = grad_weight = grad_bias = None
        grad = channels_innermost(_where_positive(grad, rectified), grad.dtype)
        if wants_x:
            grad_x = run(cls, grad, weight, None, None, *keys, not adjoint, False, groups)
        if wants_weight:
            signals = (grad, x) if adjoint else (x, grad)
            grad_weight = run(WeightGrad, *signals, *keys, weight.dtype, groups)
        if wants_bias:
            grad_bias = grad.sum((0, *range(2, grad.dim())), dtype=weight.dtype)
        return grad_x, grad_weight, grad_bias, grad if wants_residual else None

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Tensor | None) -> Tensor:
        (*factors, rectified), (*keys, adjoint, _, groups) = ctx.saved_tensors, ctx.settings
        bias, total = tangents[2:]
        for pair in factor_pairs(factors, *tangents[:2]):
            total, bias = run(cls, *pair, bias, total, *keys, adjoint, False, groups), None
        assert total is not None
        return _where_positive(total, rectified)


def _where_positive(change: Tensor, rectified: Tensor | None) -> Tensor:
    return change if rectified is None else torch.ops.aten.threshold_backward(change, rectified, 0)


class WeightGrad(
    Op, name="conv_weight_grad", kernel=_weight_grad_kernel, output=_weight_grad_output
):
    @staticmethod
    def saved(inputs: tuple[Any, ...], output: Tensor) -> Tensors:
        return inputs[:2]

    @classmethod
    def backward(cls, ctx: Any, grad: Tensor) -> Tensors:
        (x, grad_out), (*keys, _, groups) = ctx.saved_tensors, ctx.settings
        for_x = run(Conv, grad_out, grad, None, None, *keys, True, False, groups)
        return for_x, run(Conv, x, grad, None, None, *keys, False, False, groups)

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Tensor | None) -> Any:
        pairs = factor_pairs(ctx.saved_tensors, *tangents)
        return sum(run(cls, *pair, *ctx.settings) for pair in pairs)
