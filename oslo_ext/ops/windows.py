"""The depth networks' unfolded 9x9 windows. csrc/common/windows.h defines them."""

import torch
from torch import Tensor

from . import native
from .registry import define_op

WINDOW, PLANES, FEATURES = 9, 3, 248


def _output(estimate: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
    batch, height, width = estimate.shape
    return estimate.new_empty(batch, height - WINDOW + 1, width - WINDOW + 1, FEATURES, dtype=dtype)


def _kernel(estimate: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
    out = _output(estimate, residual, torch.float32 if dtype == torch.float64 else dtype)
    if out.numel():
        native.launch("windows", out, estimate.float().contiguous(), residual.float().contiguous())
    return out.to(dtype)


windows = define_op("windows", _kernel, _output)
