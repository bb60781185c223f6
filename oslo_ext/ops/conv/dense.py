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

from ...geometry.conv.passes import bands, conv_passes
from ...geometry.conv.stencils import Stencil
from ...geometry.grid import Grid, npix_of
from .. import native, tables
from ..layout import aligned_rows, converted_once, empty_like_form, kernel_rows, pixel_major
from ..registry import Op, Tensors, factor_pairs, run
from .kernel_choice import Work, kernel_for, uses_tensor_cores


class _Plan(NamedTuple):
    # For some lines of the weight (None is all), csrc/common/conv.h's ConvPlan.
    bands: list[tuple[slice | None, Any]]
    read: int  # pixels
    written: int
    work: Work
    is_one_pass: bool
    borrowed: list[Tensor]


def _plan(stencil: str, source: str, target: str, adjoint: bool, device: torch.device) -> _Plan:
    def build() -> tuple[_Plan, list[Tensor]]:
        window, grids = Stencil.from_key(stencil), (Grid.from_key(source), Grid.from_key(target))
        read, written = (grid.npix for grid in (grids[::-1] if adjoint else grids))
        parts, on_gpu = bands(window), native.backend(device) == "cuda"
        bound, borrowed, count, is_sparse = [], [], 0, False
        for lines in parts:
            passes = conv_passes(window, lines, *grids, adjoint, device, on_gpu)
            views = [(*one[:2], one.taps.astype("int8").tobytes(), one.means) for one in passes]
            plan = native.module.ConvPlan(views, read, written)
            bound.append((lines if len(parts) > 1 else None, plan))
            borrowed += [table for one in passes for table in one if isinstance(table, Tensor)]
            count += len(passes)
            is_sparse |= bool((passes[0].taps < 0).all((2, 3)).any())
        work: Work = "sparse convolution" if is_sparse else "convolution"
        return _Plan(bound, read, written, work, count == 1, borrowed), borrowed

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
    device = x.device
    plan = _plan(stencil, source, target, adjoint, device)
    channels = weight.shape[1] * groups if adjoint else weight.shape[0]
    result = empty_like_form(x, plan.read, channels, plan.written)
    if result.numel() == 0:
        return result
    kernel, fuses_relu = kernel_for(x, plan.work), relu and plan.is_one_pass
    out = result
    if x.dim() != 3:
        x, out = kernel_rows(x, plan.read), kernel_rows(result, plan.written)
    if bias is not None:
        bias = bias.contiguous()
    if residual is not None:
        residual = pixel_major(kernel_rows(residual, plan.written))
    *_, line_step, tap_step = weight.stride()
    if line_step != weight.shape[3] * tap_step:
        weight = weight.contiguous()
    if groups == 1:
        _convolve(x, weight, bias, residual, out, plan, adjoint, fuses_relu, kernel)
    else:
        parts = (pixel_major(x), 1), (weight, 0), (bias, 0), (residual, 1), (out, 1)
        for group in _each_group(groups, *parts):
            _convolve(*group, plan, adjoint, fuses_relu, kernel)  # type: ignore[call-arg]
    return result.relu_() if relu and not fuses_relu else result


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    added: Tensor | None,
    out: Tensor,
    plan: _Plan,
    adjoint: bool,
    relu: bool,
    kernel: str,
) -> None:
    x = _readable(x, kernel)
    for lines, bound in plan.bands:
        taps = weight if lines is None else weight[:, :, lines]
        native.launch("conv", x, taps, adjoint, bias, added, out, bound, relu, kernel)
        bias, added = None, out


def _readable(x: Tensor, kernel: str) -> Tensor:
    return aligned_rows(x) if uses_tensor_cores(kernel) else pixel_major(x)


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
    plan, kernel = _plan(stencil, source, target, False, x.device), kernel_for(x, "weight gradient")

    def correlate(x: Tensor, grad_out: Tensor, grad: Tensor) -> None:
        x, grad_out = _readable(x, kernel), _readable(grad_out, kernel)
        for lines, bound in plan.bands:
            taps = grad if lines is None else grad[:, :, lines]
            native.launch("conv_weight_grad", x, grad_out, taps, bound, kernel)

    if x.dim() != 3:
        x, grad_out = kernel_rows(x, plan.read), kernel_rows(grad_out, plan.written)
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
        grad = converted_once(_where_positive(grad, rectified))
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
