"""The depth networks' unfolded 9x9 windows. csrc/common/windows.h defines them."""

from typing import Any

import torch
from torch import Tensor

from . import native
from .registry import Op, Tensors, run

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


class _WindowsGrad(Op, name="windows_grad", kernel=_grad_kernel, output=_grad_output):
    """The gradients of the estimate and of the residual, stacked."""


class _Windows(Op, name="windows", kernel=_kernel, output=_output):
    @staticmethod
    def saved(inputs: tuple[Any, ...], output: Tensor) -> Tensors:
        return inputs[:2]

    @classmethod
    def backward(cls, ctx: Any, grad: Tensor) -> Tensors:
        return run(_WindowsGrad, grad, *ctx.saved_tensors).unbind()


def windows(estimate: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
    """From two (batch, height + 8, width + 8) maps to (batch, height, width, FEATURES)."""
    return run(_Windows, estimate, residual, dtype)
