"""Convolutions on the sphere."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_unshuffle

from ..geometry.conv.stencils import Stencil
from ..geometry.grid import Grid
from ..ops.conv.dense import Conv
from ..ops.conv.depthwise import depthwise
from ..ops.layout import as_signal, channels_innermost, in_form_of
from ..ops.registry import Tensors, run
from .hierarchy import sphere_pixel_shuffle, sphere_pixel_unshuffle
from .signals import (
    autocast_dtype,
    batched,
    grid_of,
    require_floating,
    require_signal,
    require_tensor,
    shaped_like,
    upsampling_grids,
)

Size = int | tuple[int, int]

# Checking a call takes longer than a small kernel does. For the `_signature` of each call that has
# passed, this holds the op's settings.
_checked: dict[Hashable, tuple[Any, ...]] = {}
_MOST_CHECKED = 4096


def square(name: str, value: Size) -> int:
    """One number from an nn.Conv2d argument that may be a pair."""
    if not isinstance(value, (tuple, list)):
        return value
    if len(value) != 2 or value[0] != value[1]:
        raise ValueError(f"{name}={value} is not supported: it must be the same on both axes")
    return value[0]


def stencil_of(
    kernel_size: Size, stride: Size, dilation: Size, corners: str, mirrored: bool = False
) -> tuple[Stencil, int]:
    """From nn.Conv2d's arguments. Also returns how often the grid is halved before the window:
    a patch wider than 2 is a 2x2 window on a signal that was pixel-unshuffled so many times."""
    size, step = square("kernel_size", kernel_size), square("stride", stride)
    spacing = 1 if size == 1 else square("dilation", dilation)
    if size == step > 2 and not size & (size - 1):
        return Stencil(2, 2, spacing, corners, mirrored), size.bit_length() - 2
    return Stencil(size, step, spacing, corners, mirrored), 0


def _kernel_size(weight: Tensor) -> tuple[int, int]:
    require_tensor(weight)
    if weight.dim() != 4:
        raise ValueError(f"weight must have 4 dimensions, as nn.Conv2d's: {tuple(weight.shape)}")
    return int(weight.shape[2]), int(weight.shape[3])


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # a tenth of the cost of asking `to`


def _signature(tensors: Tensors, grid: Grid | None, *options: Any) -> Hashable:
    """All that the checks of a call depend on, or None if it must go the long way: it is being
    traced, it has tensors to convert, or its arguments are unusual."""
    x = tensors[0]
    if torch.compiler.is_compiling() or type(x) is not Tensor or autocast_dtype(x) is not None:
        return None
    if not (x.is_cpu or (x.dim() > 1 and x.stride(1) == 1)):
        return None
    try:
        # A weak reference, so that the grid and those made from it live whenever the call matches.
        call: list[Any] = [None if grid is None else weakref.ref(grid), options]
        for tensor in tensors:
            call.append(None if tensor is None else (tensor.shape, tensor.dtype, tensor.device))
        hash(signature := tuple(call))
    except (AttributeError, TypeError):
        return None
    return signature


def _convolve(
    signal: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stencil: Stencil,
    source: Grid,
    target: Grid,
    groups: int = 1,
    adjoint: bool = False,
    relu: bool = False,
    call: Hashable = None,
) -> Tensor:
    """`signal` may also have a time dimension, or be faces. The result has the same form.

    `call` is the `_signature` of the caller's own call, if it passed its tensors on unchanged.
    """
    first, second = weight.shape[:2]
    if first == 0 or second == 0:
        raise ValueError(f"the weight {tuple(weight.shape)} has no channels")
    if groups < 1 or first % groups:
        raise ValueError(f"groups={groups} must divide the weight's first dimension, {first}")
    inputs, outputs = (first, second * groups) if adjoint else (second * groups, first)
    if signal.shape[1] != inputs:
        raise ValueError(
            f"the weight expects {inputs} channels, but the signal has {signal.shape[1]}. "
            "Signals are (batch, channels, pixels): for (B, N, C) pass x.mT"
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"bias must have shape ({outputs},), not {tuple(bias.shape)}")
    if residual is not None:
        shape = (signal.shape[0], outputs, *signal.shape[2:-1], target.npix)
        if residual.shape != shape:
            raise ValueError(
                f"residual must have the output's shape {shape}: {tuple(residual.shape)}"
            )

    dtype = kept = signal.dtype
    if (lower := autocast_dtype(signal)) is not None and weight.dtype != torch.float64:
        # Kernels round a float32 weight themselves, and return its gradient in float32.
        dtype, kept = lower, torch.float32 if weight.dtype == torch.float32 else lower
        weight, bias = _cast(weight, kept), None if bias is None else _cast(bias, kept)
        residual = None if residual is None else _cast(residual, dtype)
    signal, device = channels_innermost(signal, dtype), signal.device
    others = ("weight", weight, kept), ("bias", bias, kept), ("residual", residual, dtype)
    for name, other, wanted in others:
        if other is not None and (other.dtype != wanted or other.device != device):
            raise RuntimeError(
                f"the signal is {dtype} on {device}, but the {name} is {other.dtype} on "
                f"{other.device}: convert one of them with .to()"
            )
    keys = stencil.key, source.key, target.key
    if groups == 1 or groups < inputs:
        if call is not None:
            if len(_checked) >= _MOST_CHECKED:
                _checked.clear()
            _checked[call] = *keys, adjoint, relu, groups
        return run(Conv, signal, weight, bias, residual, *keys, adjoint, relu, groups)
    npix = (target if adjoint else source).npix
    out = in_form_of(signal, npix, depthwise(as_signal(signal, npix), weight, bias, *keys, adjoint))
    out = out if residual is None else out + residual
    return out.relu() if relu else out


def sphere_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    grid: Grid | None = None,
    *,
    dilation: Size = 1,
    groups: int = 1,
    corners: str = "zero",
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """torch's conv2d, unpadded, on each face with its halo from `sphere_pad`.

    Args:
        x: (batch, in_channels, pixels) on `grid`, by default the whole sphere in NESTED order.
        weight: (out_channels, in_channels / groups, k, k). For k = 3, `weight[o, i, 1 + dy,
            1 + dx]` multiplies the neighbour at (x + dx, y + dy) in the pixel's face.
        stride: 2 keeps the outputs at even (x, y), which lie on `grid.coarser()`. A larger power
            of two must equal k.
        corners: what a window reads where only three faces meet: "zero" or NVIDIA's "fill".
        residual: added to the output, in the same kernel.
        relu: rectifies the output, after the bias and the residual.
    """
    tensors = x, weight, bias, residual
    call = _signature(tensors, grid, stride, dilation, groups, corners, relu)
    if call is not None and (settings := _checked.get(call)):
        return run(Conv, *tensors, *settings)
    stencil, halvings = stencil_of(_kernel_size(weight), stride, dilation, corners)
    require_signal(x)
    signal, source = x[None] if x.dim() == 2 else x, grid_of(x, grid)
    for _ in range(halvings):
        signal, weight = sphere_pixel_unshuffle(signal, source), pixel_unshuffle(weight, 2)
        source = source.coarser()
    target = source if stencil.stride == 1 else source.coarser()
    if residual is not None:
        require_signal(residual)
        residual = residual[None] if residual.dim() == 2 else residual
    call = call if signal is x else None
    out = _convolve(
        signal, weight, bias, residual, stencil, source, target, groups, False, relu, call
    )
    return out[0] if x.dim() == 2 else out


def face_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    *,
    dilation: Size = 1,
    groups: int = 1,
    corners: str = "fill",
) -> Tensor:
    """NVIDIA's HEALPix padding and then torch's conv2d, without the padded copy.

    `x` is (12 batch, channels, n, n) or (batch, 12, channels, n, n), with row n - 1 - x and column
    n - 1 - y. Channels-last faces are read in place, and the result is channels-last.
    """
    call = _signature((x, weight, bias), None, "faces", stride, dilation, groups, corners)
    if call is not None and (settings := _checked.get(call)):
        return run(Conv, x, weight, bias, None, *settings)
    stencil, halvings = stencil_of(_kernel_size(weight), stride, dilation, corners, mirrored=True)
    require_tensor(x)
    faces = x.flatten(0, 1) if x.dim() == 5 and x.shape[1] == 12 else x
    if faces.dim() != 4 or faces.shape[0] % 12 or faces.shape[2] != faces.shape[3]:
        raise ValueError(
            "faces are (12 * batch, channels, n, n) or (batch, 12, channels, n, n), "
            f"not {tuple(x.shape)}"
        )
    require_floating(faces)
    source = Grid(faces.shape[2], "pad_xy")
    for _ in range(halvings):
        source = source.coarser()
        faces, weight = pixel_unshuffle(faces, 2), pixel_unshuffle(weight, 2)
    target = source if stencil.stride == 1 else source.coarser()
    call = call if faces is x else None
    out = _convolve(faces, weight, bias, None, stencil, source, target, groups, call=call)
    return out if x.dim() == 4 else out.unflatten(0, x.shape[:2])


def sphere_conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 2,
    grid: Grid | None = None,
    *,
    dilation: Size = 1,
    groups: int = 1,
    corners: str = "zero",
) -> Tensor:
    """The adjoint of `sphere_conv2d`. `weight` is (in_channels, out_channels / groups, k, k), and
    `grid` is the result's."""
    call = _signature((x, weight, bias), grid, "transposed", stride, dilation, groups, corners)
    if call is not None and (settings := _checked.get(call)):
        return run(Conv, x, weight, bias, None, *settings)
    stencil, halvings = stencil_of(_kernel_size(weight), stride, dilation, corners)
    signal = batched(x)
    grids = upsampling_grids(signal, grid, halvings + stencil.stride - 1)
    for _ in range(halvings):
        weight = pixel_unshuffle(weight, 2)
        bias = None if bias is None else bias.repeat_interleave(4)
    source = grids[stencil.stride - 1]
    call = call if signal is x and not halvings else None
    out = _convolve(signal, weight, bias, None, stencil, source, grids[0], groups, True, call=call)
    for finer in grids[2:]:
        out = sphere_pixel_shuffle(out, finer)
    return shaped_like(x, out)


def sphere_subpixel_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, grid: Grid | None = None
) -> Tensor:
    """`sphere_conv2d` and then `sphere_pixel_shuffle` onto `grid`, fused where that pays."""
    size, signal = square("kernel_size", _kernel_size(weight)), batched(x)
    coarse, fine = upsampling_grids(signal, grid)
    # The one kernel needs a copy of the weight in another order, which on a CPU can cost more than
    # shuffling the output. The batch does not count, since an exported program leaves it open.
    heavy = x.is_cpu and weight.numel() > max(coarse.npix * weight.shape[0], 2**15)
    if bias is not None or weight.shape[0] % 4 or heavy or size > 3:
        shuffled_onto = fine if fine.coarser() == coarse else coarse
        return sphere_pixel_shuffle(sphere_conv2d(x, weight, bias, 1, coarse), shuffled_onto)
    by_child = weight.unflatten(0, (-1, 4)).transpose(1, 2).flatten(3)
    stencil = Stencil(size, shuffled=True)
    return shaped_like(x, _convolve(signal, by_child, None, None, stencil, coarse, fine))
