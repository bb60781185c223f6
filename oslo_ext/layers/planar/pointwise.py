"""Layers that read one pixel at a time. torch's own are right on the sphere, but on a CPU our
kernels are faster for all but small signals. Each function returns None where they are not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...functional.conv import sphere_conv2d
from ...functional.signals import autocast_dtype
from .scales import Scales

_FEWEST_CHANNELS, _FEWEST_PIXELS = 16, 768


def _pays(scales: Scales, x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and autocast_dtype(x) is None
        and type(weight) in (Tensor, nn.Parameter)
        and scales.is_signal(x)
        and x.shape[3] >= _FEWEST_PIXELS
        and x.shape[1] == weight.shape[1] >= _FEWEST_CHANNELS
    )


def conv2d(
    scales: Scales, input: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any
) -> Tensor | None:
    """For the signals that `moves.conv2d` leaves to torch, whose windows are 1x1."""
    if not _pays(scales, input, weight):
        return None
    return sphere_conv2d(input, weight, bias, 1, scales.grid_of(input))


def linear(
    scales: Scales, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    """On (batch, 1, pixels, channels), as in ConvNeXt, it is a 1x1 convolution."""
    if not isinstance(input, Tensor) or input.dim() != 4 or weight.dim() != 2:
        return None
    out = conv2d(scales, input.permute(0, 3, 1, 2), weight[:, :, None, None], bias)
    return None if out is None else out.permute(0, 2, 3, 1)


POINTWISE: dict[str, Callable[..., Tensor | None]] = {"conv2d": conv2d, "linear": linear}
