"""Weight files: safetensors, with the model's class, arguments and a format version inside."""

import json
import os
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors
import safetensors.torch
import torch
from torch import nn

from ..atomic import atomic_path

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parents[1] / "weights"


def refuse_folder(path: str | os.PathLike[str]) -> None:
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder: name the weight file in it")


def _check_finite(tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if not (tensor.is_meta or tensor.isfinite().all()):
            raise ValueError(
                f"the weights {name} are not finite in {tensor.dtype}, as after training that "
                "diverged: train again with a lower learning rate"
            )


def read_weights(
    path: str | os.PathLike[str], model: str
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The arguments and the float32 tensors in a weight file, which must hold this `model`."""
    refuse_folder(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["oslo_ext"])
            tensors = {name: file.get_tensor(name).float() for name in list(file.keys())}
    except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a whole oslo_ext weight file ({error})") from error
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a later oslo_ext: upgrade to read it")
    if header["model"] != model:
        raise ValueError(f"{path} holds {header['model']} weights, not {model} weights")
    return header["config"], tensors


class StoredModel(nn.Module):
    """A model that `type(self)(**self.config)` builds again."""

    config: dict[str, Any]
    stored_as: ClassVar[str]  # names the model inside its files, and the shipped file

    def save(self, path: str | os.PathLike[str], dtype: torch.dtype | None = None) -> None:
        """Writes a weight file, whole or not at all. `dtype=torch.float16` halves its size."""
        tensors = {
            name: tensor.to("cpu", dtype).contiguous() for name, tensor in self.state_dict().items()
        }
        _check_finite(tensors)
        header = {"format_version": FORMAT_VERSION, "model": self.stored_as, "config": self.config}
        with atomic_path(path) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, {"oslo_ext": json.dumps(header)}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The model in a file that `save` wrote: on the CPU, in float32, in evaluation mode."""
        return cls.with_tensors(*read_weights(path, cls.stored_as))

    @classmethod
    def with_tensors(cls, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Self:
        """A model that owns `tensors`, in evaluation mode."""
        with torch.device("meta"):
            model = cls(**config)
        try:
            model.load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            raise ValueError(f"these weights do not fit a {cls.__name__}: {error}") from error
        _check_finite(tensors)
        return model.eval()

    @classmethod
    def default_for(cls, device: torch.device) -> Self:
        """The shipped model that a job on `device` takes. It is on the CPU."""
        return cls.pretrained()

    @classmethod
    def pretrained(cls) -> Self:
        """The trained model that ships in the package."""
        return cls.load(SHIPPED / f"{cls.stored_as}.safetensors")
