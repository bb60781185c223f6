"""Convolutions for models in NVIDIA's face layout, as in earth2grid, physicsnemo and cBottle."""

from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..functional.conv import face_conv2d
from ..torch_internals import has_hooks
from .conv import ConvLayer, arguments_of

Model = TypeVar("Model", bound=nn.Module)

# The names of physicsnemo's padding layers, and of the attribute that holds each one's width.
_PADDINGS = {"HEALPixPadding": "p", "HEALPixPaddingv2": "padding"}


class FaceConv2d(ConvLayer):
    """HEALPix padding and nn.Conv2d in one, with nn.Conv2d's arguments. See `face_conv2d`."""

    default_corners = "fill"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, grid=None)

    def forward(self, x: Tensor) -> Tensor:
        return face_conv2d(
            x,
            self.weight,
            self.bias,
            self.stride,
            dilation=self.dilation,
            groups=self.groups,
            corners=self.corners,
        )


class ChannelsLastCappedGELU(nn.Module):
    """physicsnemo's CappedGELU with the same state. The gradient of its `clamp` is channels-first,
    which would cost every layer before it a conversion."""

    cap: Tensor

    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self.gelu, self.training = theirs.gelu, theirs.training
        self.register_buffer("cap", theirs.cap)

    def forward(self, x: Tensor) -> Tensor:
        x = self.gelu(x)
        return torch.where(x > self.cap, self.cap, x) if x.requires_grad else x.clamp_(max=self.cap)


def fuse_face_padding(model: Model) -> Model:
    """Wherever an nn.Sequential has a HEALPix padding and then an nn.Conv2d, puts an nn.Identity
    and a FaceConv2d that holds the same parameters. Changes `model`, and returns it.

    The convolutions that are left, and CappedGELU, become channels-last, so that no layer has to
    convert its input. A model with no such pair is refused, and so is a pair that does not keep a
    face's size.
    """
    fused = [
        (parent, index, _fused(padding, conv))
        for parent in model.modules()
        if isinstance(parent, nn.Sequential)
        for index, (padding, conv) in enumerate(pairwise(parent))
        if type(padding).__name__ in _PADDINGS and type(conv) is nn.Conv2d
    ]
    if not fused and not any(isinstance(module, FaceConv2d) for module in model.modules()):
        raise ValueError(
            f"the model has no nn.Sequential in which one of {list(_PADDINGS)} is followed by an "
            "nn.Conv2d: put FaceConv2d in place of its padded convolutions by hand"
        )
    for parent, index, layer in fused:
        parent[index], parent[index + 1] = nn.Identity(), layer
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if _is_capped_gelu(module) and not has_hooks(module):
            model.set_submodule(path, ChannelsLastCappedGELU(module))
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.to(memory_format=torch.channels_last)
    return model


def _is_capped_gelu(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == "CappedGELU" and kind.__module__.startswith("physicsnemo.")


def _fused(padding: nn.Module, conv: nn.Conv2d) -> FaceConv2d:
    if conv.padding not in ((0, 0), "valid"):
        raise ValueError(f"{conv} follows a HEALPix padding, but also pads by itself")
    if conv._forward_hooks or conv._forward_pre_hooks:
        raise ValueError(f"{conv} has hooks, which would be lost: add them after fusing")
    width = getattr(padding, _PADDINGS[type(padding).__name__])
    layer = FaceConv2d(**arguments_of(conv) | {"padding": width, "device": "meta"})
    layer.weight, layer.bias = conv.weight, conv.bias  # type: ignore[assignment]
    return layer.train(conv.training)
