"""Where a job runs."""

import copy
import os
from functools import cache
from typing import TypeVar

import torch

from ..models.stored import StoredModel
from ..ops import native

Model = TypeVar("Model", bound=StoredModel)


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The device named, checked. With no name: a GPU if there is one that this build can use.

    Under torchrun, a GPU with no index is that of the process's local rank.
    """
    if name is None:
        name = "cuda" if "cuda" in native.module.backends and torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"{name!r} is not a device: use cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return torch.device("cpu")
    native.backend(device)
    count, index = torch.cuda.device_count(), device.index
    if count == 0 or (index or 0) >= count:
        raise ValueError(f"there is no device {device}: torch sees {count} GPUs. Use cpu")
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % count
    return torch.device("cuda", index)


@cache
def shipped_on(device: torch.device, kind: type[Model]) -> Model:
    with torch.inference_mode(False):  # it outlives the caller's mode
        return kind.default_for(device).to(device)


def placed_on(device: torch.device, model: Model) -> Model:
    """The caller's model is never changed: one that is elsewhere, or not float32, is copied."""
    if all((p.device, p.dtype) == (device, torch.float32) for p in model.parameters()):
        return model
    return copy.deepcopy(model).to(device, torch.float32)
