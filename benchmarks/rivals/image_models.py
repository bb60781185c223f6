"""timm's classifiers for model_speed.py, with random weights, and the same on pad+conv."""

import torch
from rivals.convolutions import HEALPixPadding
from torch import Tensor, nn

from oslo_ext import reorder

# By default these would start with their residual branches switched off.
OPTIONS = {"resnet18": {"zero_init_last": False}, "convnext_tiny": {"ls_init_value": 1.0}}


def classifier(name: str) -> nn.Module:
    import timm

    return timm.create_model(name, **OPTIONS[name])


class OnPaddedFaces(nn.Module):
    """Runs `planar`, which it changes, on channels-last faces that are padded for each window."""

    def __init__(self, planar: nn.Module, nside: int, batch: int) -> None:
        super().__init__()
        self.planar, self.nside = planar.to(memory_format=torch.channels_last), nside
        sides = {}

        def note_side(layer: nn.Module, inputs: tuple[Tensor]) -> None:
            sides[layer] = inputs[0].shape[-1]

        windows = [m for m in planar.modules() if isinstance(m, nn.Conv2d | nn.MaxPool2d)]
        hooks = [layer.register_forward_pre_hook(note_side) for layer in windows]
        planar.eval()(torch.zeros(1, 3, nside, nside))
        for hook in hooks:
            hook.remove()
        for path, layer in list(planar.named_modules()):
            if layer in sides and (width := int(torch.tensor(layer.padding).max())):
                layer.padding = 0, 0  # a corner's zeros cannot win a maximum that follows a ReLU
                padding = HEALPixPadding(sides[layer], width, batch, "xy")
                planar.set_submodule(path, nn.Sequential(padding, layer))

    def forward(self, x: Tensor) -> Tensor:
        rows = reorder(x[:, :, 0], "nested", "xy").mT
        faces = rows.reshape(-1, self.nside, self.nside, 3).permute(0, 3, 1, 2)
        features = self.planar.forward_features(faces).mean((2, 3), keepdim=True)
        return self.planar.forward_head(features.unflatten(0, (-1, 12)).mean(1))
