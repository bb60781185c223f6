"""Importing this makes every op known to torch's tools: to programs loaded by torch.export and
AOTInductor, to ONNX export and FlopCounterMode, and makes a Grid safe to load with weights_only."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from ..geometry.grid import Grid, npix_of
from . import bilateral, equirectangular, hierarchy, onnx, pad, pooling, registry, windows
from .conv import dense

__all__ = ["bilateral", "dense", "equirectangular", "hierarchy", "pad", "pooling", "windows"]

registry.in_torch_ops.update(onnx.LOWERED)
torch.serialization.add_safe_globals([Grid])


def _flops(signal: torch.Size, npix: int, weight: torch.Size, *grids: str) -> int:
    """As torch counts a convolution: every weight is multiplied and added at each position of the
    window. `signal` has `npix` pixels for each sphere."""
    spheres = signal[0] * math.prod(signal[2:]) // npix
    return 2 * spheres * min(map(npix_of, grids)) * math.prod(weight)


@register_flop_formula([torch.ops.oslo_ext.conv, torch.ops.oslo_ext.depthwise])
def _conv_flops(x: torch.Size, weight: torch.Size, *rest: Any, out_shape: Any) -> int:
    settings: list[Any] = [item for item in rest if isinstance(item, (str, int))]
    source, target, adjoint = settings[1:4]
    return _flops(x, npix_of(target if adjoint else source), weight, source, target)


@register_flop_formula([torch.ops.oslo_ext.conv_weight_grad, torch.ops.oslo_ext.depthwise_grad])
def _weight_grad_flops(x: torch.Size, *rest: Any, out_shape: Any) -> int:
    source, target = rest[2:4]
    weight = out_shape if isinstance(out_shape, torch.Size) else out_shape[0]
    return _flops(x, npix_of(source), weight, source, target)
