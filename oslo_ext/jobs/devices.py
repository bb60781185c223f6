"""Where a job runs."""

import copy
import os
import warnings
from functools import cache
from typing import TypeVar

import torch

from ..models.stored import StoredModel
from ..ops import native

Model = TypeVar("Model", bound=StoredModel)


def gpu_fault(index: int) -> str | None:
    """Why jobs cannot run on a GPU that torch sees, or None if they can."""
    device = torch.device("cuda", index)
    try:
        native.backend(device)
    except RuntimeError as error:
        return str(error)
    try:
        torch.ones(1, device=device)
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot use {device}: {str(error).splitlines()[0]}"
    return None


def _own_gpu() -> int:
    return (
        int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % torch.cuda.device_count()
    )


def _default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    own = _own_gpu()
    if not (fault := gpu_fault(own)):
        return torch.device("cuda", own)
    usable = (index for index in range(torch.cuda.device_count()) if not gpu_fault(index))
    device = next((torch.device("cuda", index) for index in usable), torch.device("cpu"))
    if device.type == "cuda" and "LOCAL_RANK" in os.environ:  # another rank has that one
        raise ValueError(f"{fault}. Or leave it out of CUDA_VISIBLE_DEVICES")
    warnings.warn(f"running on {device}, since {fault}", stacklevel=1)
    return device


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The device named, checked. With no name: a GPU if there is one that this build can use.

    Under torchrun, a GPU with no index is that of the process's local rank.
    """
    if name is None:
        return _default_device()
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"{name!r} is not a device: use cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"there are no kernels for {device}: use cpu, cuda or cuda:N")
    count, index = torch.cuda.device_count(), device.index
    if count == 0 or (index or 0) >= count:
        raise ValueError(f"there is no device {device}: torch sees {count} GPUs. Use cpu")
    index = _own_gpu() if index is None else index
    if fault := gpu_fault(index):
        raise ValueError(f"{fault}. Or use cpu")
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
