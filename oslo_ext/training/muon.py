"""Muon (Jordan et al., 2024): momentum, made orthogonal before it is applied.

torch's own takes matrices alone, and one at a time. This one takes convolutions' weights, batches
those of one shape, and can be captured in a CUDA graph.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ..torch_internals import for_each

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the paper's polynomial, applied five times
_ADAM_RMS = 0.2  # of a typical update of Adam's, so that one learning rate suits both


class Muon(torch.optim.Optimizer):
    """As with torch's fused optimisers, an update is skipped while `found_inf` is not zero."""

    def __init__(
        self, parameters: Iterable[Tensor], rate: Tensor, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(parameters, {"lr": rate, "momentum": momentum, "decay": weight_decay})
        self.found_inf = torch.zeros_like(rate)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        taken = 1 - self.found_inf
        rate, share = group["lr"] * taken, (1 - group["momentum"]) * taken
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_shape[parameter.shape].append(parameter)
                if not self.state[parameter]:
                    self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        for shape, parameters in by_shape.items():
            held = [self.state[parameter]["momentum"] for parameter in parameters]
            grads = torch.stack([parameter.grad for parameter in parameters]).nan_to_num_(0, 0, 0)
            momenta = torch.stack(held).lerp_(grads, share)
            for_each("copy_", held, momenta.unbind())
            ahead = grads.lerp_(momenta, group["momentum"])  # Nesterov's form
            change = orthogonalised(ahead.reshape(len(held), shape[0] if shape else 1, -1))
            size = _ADAM_RMS * math.sqrt(max(change.shape[1:]))
            change = change.reshape(grads.shape).to(grads.dtype) * (rate * size)
            for_each("mul_", parameters, 1 - rate * group["decay"])
            for_each("sub_", parameters, change.unbind())


def orthogonalised(matrices: Tensor) -> Tensor:
    """(count, rows, columns) with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-20)
    x = x.bfloat16() if x.is_cuda else x
    first, third, fifth = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first
        )
    return x
