"""One update of the weights, replayed as a CUDA graph where that is possible."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, distributed, nn

from .muon import Muon
from .recipe import Recipe

Loss = Callable[..., Tensor]  # loss(model, *batch): a mean over the batch

_EAGER_STEPS = 3  # before a capture, so that plans and the optimiser's state exist


class _Objective(nn.Module):
    """Lets DistributedDataParallel see the loss's whole use of the model as one call."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *batch: Tensor) -> Tensor:
        return self.loss(self.model, *batch)


def _optimizer(
    parameters: list[nn.Parameter], rate: Tensor, recipe: Recipe
) -> torch.optim.Optimizer:
    decay = recipe.weight_decay
    if recipe.muon_momentum is not None:
        return Muon(parameters, rate, recipe.muon_momentum, decay)
    return torch.optim.AdamW(
        parameters, rate, recipe.betas, weight_decay=decay, fused=True, capturable=rate.is_cuda
    )


class Step:
    """`step(batch, rate)` updates the model and returns the loss, without waiting for a GPU."""

    def __init__(self, model: nn.Module, loss: Loss, recipe: Recipe, device: torch.device) -> None:
        self._recipe, self._device = recipe, device
        self._parameters = [one for one in model.parameters() if one.requires_grad]
        on_gpu = device.type == "cuda"
        self._graphed = on_gpu and recipe.cuda_graph and not distributed.is_initialized()
        self._autocast = (
            on_gpu
            and recipe.mixed_precision
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        self._rate = torch.zeros((), device=device)
        self.optimizer = _optimizer(self._parameters, self._rate, recipe)
        self._objective: nn.Module = _Objective(model, loss)
        if distributed.is_initialized():
            self._objective = nn.parallel.DistributedDataParallel(self._objective)
        self._calls = 0
        self._graph: tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor] | None = None

    def __call__(self, batch: Sequence[Tensor], rate: float) -> Tensor:
        self._rate.fill_(rate)
        self._calls += 1
        if not self._graphed:
            return self._update(batch)
        if self._calls <= _EAGER_STEPS:
            return self._update_on_side_stream(batch)
        if self._graph is None:
            graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in batch]
            with torch.cuda.graph(graph):
                self._graph = graph, inputs, self._update(inputs)
        graph, inputs, loss = self._graph
        for captured, tensor in zip(inputs, batch, strict=True):
            captured.copy_(tensor)
        graph.replay()
        return loss

    def _update_on_side_stream(self, batch: Sequence[Tensor]) -> Tensor:
        """Autograd state made on the default stream would break the capture."""
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            loss = self._update(batch)
        torch.cuda.synchronize()
        return loss

    def _update(self, batch: Sequence[Tensor]) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, self._autocast, cache_enabled=False):
            loss = self._objective(*batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self._parameters, self._recipe.clip_norm)
        # The optimiser skips the update when this is set, as it does for a GradScaler.
        self.optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()
