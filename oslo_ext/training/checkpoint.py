"""Checkpoints: safetensors with a format version, written whole or not at all."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from ..atomic import atomic_path

FORMAT_VERSION = 1
_KEY = "oslo_ext_checkpoint"


def defaults_of(settings: Any) -> dict[str, Any]:
    """The default of each field of a dataclass that has one."""
    made = {
        one.name: one.default_factory() for one in fields(settings) if callable(one.default_factory)
    }
    return made | {one.name: one.default for one in fields(settings) if one.default is not MISSING}


def save_checkpoint(
    path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, notes: dict[str, Any]
) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for part, tensor in optimizer.state.get(parameter, {}).items():
            tensors[f"optimizer/{name}/{part}"] = tensor
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    header = json.dumps({"format_version": FORMAT_VERSION, **notes})
    with atomic_path(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {_KEY: header}))


def load_checkpoint(
    path: Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    settings: Mapping[str, Any],
    defaults: Mapping[str, Any],
) -> dict[str, Any]:
    """Restores the model and the optimiser, and returns the notes, whose "settings" must match.
    A setting that is newer than the checkpoint counts as its value in `defaults`, or as None."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            notes = json.loads((file.metadata() or {})[_KEY])
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
    except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a whole oslo_ext checkpoint ({error})") from error
    if notes["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a later oslo_ext: upgrade to read it")
    wanted, assumed = json.loads(json.dumps([settings, defaults]))  # tuples become lists
    saved = {name: assumed.get(name) for name in wanted} | notes["settings"]
    if changed := [name for name in saved if wanted.get(name) != saved[name]]:
        told = ", ".join(f"{name} was {reprlib.repr(saved[name])}" for name in changed)
        raise ValueError(
            f"{path} belongs to a run with other settings ({told}): repeat them to resume it, "
            "or train into another folder"
        )

    def under(prefix: str) -> dict[str, torch.Tensor]:
        return {
            name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)
        }

    model.load_state_dict(under("model/"))
    for name, parameter in model.named_parameters():
        if state := under(f"optimizer/{name}/"):
            optimizer.state[parameter] = {part: _beside(parameter, t) for part, t in state.items()}
    return notes


def _beside(parameter: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    """With the parameter's device and strides: the fused optimiser walks both in memory order."""
    if state.shape != parameter.shape:
        return state.to(parameter.device, copy=True)
    return torch.empty_like(parameter, dtype=state.dtype).copy_(state)
