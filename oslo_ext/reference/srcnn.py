"""One SRCNN's correction, with its windows and layers spelt out."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def srcnn_correction(
    layers: list[tuple[Tensor, Tensor]], estimate: Tensor, residual: Tensor
) -> Tensor:
    """The last layer's output, from each layer's weight and bias and two (batch, 1, H, W) maps."""

    def taps(image: Tensor) -> Tensor:
        return functional.unfold(functional.pad(image, (4, 4, 4, 4), value=math.nan), 9)

    step, noise = taps(estimate) - estimate.flatten(2), taps(residual)
    measured = (step + noise).isfinite()
    step, noise = step.nan_to_num(0), noise.nan_to_num(0)  # or the gradients would be NaN
    gate = 1 / (1 + (step / 6) ** 2)
    planes = torch.cat([gate * step, gate * noise * measured, 1 - gate * measured], 1)
    weight, bias = layers[0]
    features = (weight.flatten(1) @ planes + bias[:, None]).unflatten(2, estimate.shape[2:])
    for weight, bias in layers[1:]:
        features = functional.conv2d(features.relu(), weight, bias, padding="same")
    return features
