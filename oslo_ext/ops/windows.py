"""The depth networks' unfolded 9x9 windows. csrc/common/windows.h defines them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import native
from .registry import Op, attach_derivative, define_op, run

WINDOW, PLANES, FEATURES = 9, 3, 248


def _output(estimate: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
    batch, height, width = estimate.shape
    return estimate.new_empty(batch, height - WINDOW + 1, width - WINDOW + 1, FEATURES, dtype=dtype)


def _kernel(estimate: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
    out = _output(estimate, residual, torch.float32 if dtype == torch.float64 else dtype)
    if out.numel():
        native.launch("windows", out, estimate.float().contiguous(), residual.float().contiguous())
    return out.to(dtype)


def _grad_output(grad: Tensor, estimate: Tensor, residual: Tensor) -> Tensor:
    return estimate.new_empty(2, *estimate.shape, dtype=torch.float32)


def _grad_kernel(grad: Tensor, estimate: Tensor, residual: Tensor) -> Tensor:
    grads = _grad_output(grad, estimate, residual)
    if not grad.numel():
        return grads.zero_()
    inputs = (
        grad.float() if grad.dtype == torch.float64 else grad,
        estimate.float(),
        residual.float(),
    )
    native.launch("windows_grad", grads, *(one.contiguous() for one in inputs))
    return grads


_windows = define_op("windows", _kernel, _output)
_windows_grad = define_op("windows_grad", _grad_kernel, _grad_output)


class _Windows(Op):
    @staticmethod
    def forward(estimate: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
        return _windows(estimate, residual, dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_windows_grad(grad, *ctx.saved_tensors).unbind(), None


attach_derivative("windows", _Windows)


def windows(estimate: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
    """From two (batch, height + 8, width + 8) maps to (batch, height, width, FEATURES)."""
    return run(_Windows, estimate, residual, dtype)
