"""Opens the weights that a user names: ours, or a planar DRUNet's."""

import os
import pickle
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from .drunet import PRETRAINED, SphereDRUNet
from .stored import refuse_folder

_PUBLISHED = {"drunet": "drunet_color.pth", "drunet-gray": "drunet_gray.pth"}


def load_denoiser(source: str | os.PathLike[str]) -> SphereDRUNet:
    """The network in a file; a shipped one, "compact" or "large"; or for "drunet" and "drunet-gray"
    the published one, downloaded once.

    A file is one that `SphereDRUNet.save` wrote, or a planar DRUNet's state dict.
    """
    path = Path(source)
    if str(source) in PRETRAINED and not path.is_file():
        return SphereDRUNet.pretrained(str(source))
    if str(source) in _PUBLISHED and not path.exists():
        path = _downloaded(_PUBLISHED[str(source)])
    refuse_folder(path)
    try:
        if path.suffix.lower() not in (".pth", ".pt"):
            tensors = safetensors.torch.load_file(path)
            if "head.weight" in tensors:
                return SphereDRUNet.load(path)
        else:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(
            f"{path} is not a whole weight file: expected safetensors, or a .pth of tensors alone"
        ) from error
    if not isinstance(tensors, dict):
        raise ValueError(f"{path} holds no state dict")
    return SphereDRUNet.from_planar(tensors)


def _downloaded(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ValueError(
            'fetching the published weights needs huggingface_hub: pip install ".[hub]"'
        ) from error
    return Path(hf_hub_download("deepinv/drunet", name))
