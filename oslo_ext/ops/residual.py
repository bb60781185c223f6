"""A run of residual blocks as one node of the autograd graph.

The kernels are those of conv.py. One node spares the host most of what it spends on each layer,
which a fast GPU would wait for, and the gradient of each skip is added in a kernel's store.
"""

from typing import Any

import torch
from torch import Tensor

from ..geometry.conv.stencils import Stencil
from ..geometry.grid import Grid
from .conv.dense import Conv, WeightGrad
from .registry import run

_3X3 = Stencil(3).key


class ResidualBlocks(torch.autograd.Function):
    """x + conv(relu(conv(x))) for each pair of 3x3 weights. Returns every convolution's output.

    It calls the kernels itself, so it serves only calls that nothing else must see.
    """

    @staticmethod
    def forward(ctx: Any, grid: Grid, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.grid, ctx.geometry = grid, (_3X3, grid.key, grid.key)
        signals = [x]
        for index, weight in enumerate(weights):
            skip = signals[-2] if index % 2 else None
            step = signals[-1], weight, None, skip, *ctx.geometry, False, skip is None, 1
            signals.append(Conv.kernel(*step))
        ctx.set_materialize_grads(False)  # only a second derivative reaches the inner outputs
        ctx.save_for_backward(*weights, *signals[:-1])
        return tuple(signals[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        weights, inputs = saved[: len(grads)], saved[len(grads) :]
        grad_weights: list[Tensor | None] = [None] * len(weights)

        def through(index: int, grad: Tensor, added: Tensor | None) -> Tensor:
            weight = weights[index]
            if ctx.needs_input_grad[2 + index]:
                grad_weights[index] = run(
                    WeightGrad, inputs[index], grad, *ctx.geometry, weight.dtype, 1
                )
            return run(Conv, grad, weight, None, added, *ctx.geometry, True, False, 1)

        grad = torch.zeros_like(inputs[0]) if grads[-1] is None else grads[-1]
        for first in reversed(range(0, len(weights), 2)):
            hidden = through(first + 1, grad, grads[first])
            hidden = torch.ops.aten.threshold_backward.default(hidden, inputs[first + 1], 0)
            grad = through(first, hidden, grad)
            if first and (direct := grads[first - 1]) is not None:
                grad = grad + direct
        return None, grad, *grad_weights
