"""Convolutions on the sphere."""

import torch
from torch import Tensor

from ..geometry.grid import Grid
from ..ops.conv import Conv
from ..ops.registry import run
from .hierarchy import sphere_pixel_shuffle
from .signals import autocast_dtype, batched, grid_of, require_tensor, shaped_like, upsampling_grids

Size = int | tuple[int, int]


def square(name: str, value: Size) -> int:
    """One number from an nn.Conv2d argument that may be a pair."""
    if not isinstance(value, tuple | list):
        return value
    if len(value) != 2 or value[0] != value[1]:
        raise ValueError(f"{name}={value} is not supported: it must be the same on both axes")
    return value[0]


def stencil_name(kernel_size: Size, stride: Size) -> str:
    size, stride = square("kernel_size", kernel_size), square("stride", stride)
    if stride not in (1, 2):
        raise ValueError(
            f"stride={stride} is not supported: use 1 or 2. A stride counts along each axis, as in "
            "nn.Conv2d, so OSLO's stride 4, which keeps one pixel in four, is stride=2"
        )
    if size not in (1, 3) and (size, stride) != (2, 2):
        raise ValueError(
            f"kernel_size={size} with stride={stride} is not supported: use 3 or 1, or 2 with "
            "stride=2. Chain layers to reach further"
        )
    return f"{size}x{size}" if stride == 1 else f"{size}x{size} down"


def _kernel_size(weight: Tensor) -> tuple[int, int]:
    require_tensor(weight)
    if weight.dim() != 4:
        raise ValueError(f"weight must have 4 dimensions, as nn.Conv2d's: {tuple(weight.shape)}")
    return int(weight.shape[2]), int(weight.shape[3])


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # a tenth of the cost of asking `to`


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stencil: str,
    source: Grid,
    target: Grid,
    adjoint: bool = False,
    relu: bool = False,
) -> Tensor:
    signal = batched(x)
    residual = None if residual is None else batched(residual)
    inputs, outputs = weight.shape[int(not adjoint)], weight.shape[int(adjoint)]
    if inputs == 0 or outputs == 0:
        raise ValueError(f"the weight {tuple(weight.shape)} has no channels")
    if signal.shape[1] != inputs:
        raise ValueError(
            f"the weight expects {inputs} channels, but the signal {tuple(x.shape)} has "
            f"{signal.shape[1]}. Signals are (batch, channels, pixels): for (B, N, C) pass x.mT"
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"bias must have shape ({outputs},), not {tuple(bias.shape)}")
    shape = (signal.shape[0], outputs, (source if adjoint else target).npix)
    if residual is not None and residual.shape != shape:
        raise ValueError(f"residual must have the output's shape {shape}: {tuple(residual.shape)}")

    kept = signal.dtype
    if (dtype := autocast_dtype(signal)) is not None and weight.dtype != torch.float64:
        # Kernels round a float32 weight themselves, and return its gradient in float32.
        kept = torch.float32 if weight.dtype == torch.float32 else dtype
        signal, weight = _cast(signal, dtype), _cast(weight, kept)
        bias = None if bias is None else _cast(bias, kept)
        residual = None if residual is None else _cast(residual, dtype)
    others = ("weight", weight, kept), ("bias", bias, kept), ("residual", residual, signal.dtype)
    for name, other, dtype in others:
        if other is not None and (other.dtype != dtype or other.device != signal.device):
            raise RuntimeError(
                f"the signal is {signal.dtype} on {signal.device}, but the {name} is {other.dtype} "
                f"on {other.device}: convert one of them with .to()"
            )
    keys = source.key, target.key
    return shaped_like(x, run(Conv, signal, weight, bias, residual, stencil, *keys, adjoint, relu))


def sphere_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    grid: Grid | None = None,
    *,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Convolves each pixel with its neighbours; one that is missing contributes nothing.

    Args:
        x: (batch, in_channels, pixels) on `grid`, by default the whole sphere in NESTED order.
        weight: (out_channels, in_channels, k, k). For k = 3, `weight[o, i, 1 + dy, 1 + dx]`
            multiplies the neighbour at (x + dx, y + dy) in the pixel's face.
        stride: 2 keeps the outputs at even (x, y), which lie on `grid.coarser()`.
        residual: added to the output, in the same kernel.
        relu: rectifies the output, after the bias and the residual.
    """
    stencil = stencil_name(_kernel_size(weight), stride)
    source = grid_of(batched(x), grid)
    target = source.coarser() if stencil.endswith("down") else source
    return _convolve(x, weight, bias, residual, stencil, source, target, relu=relu)


def sphere_conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 2,
    grid: Grid | None = None,
) -> Tensor:
    """The adjoint of `sphere_conv2d`. `weight` is (in_channels, out_channels, k, k), and `grid` is
    the result's."""
    stencil = stencil_name(_kernel_size(weight), stride)
    if stencil.endswith("down"):
        target, source = upsampling_grids(batched(x), grid)
    else:
        target = source = grid_of(batched(x), grid)
    return _convolve(x, weight, bias, None, stencil, source, target, adjoint=True)


def sphere_subpixel_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, grid: Grid | None = None
) -> Tensor:
    """`sphere_conv2d` and then `sphere_pixel_shuffle` onto `grid`, fused where that pays."""
    stencil = stencil_name(_kernel_size(weight), 1)
    coarse, fine = upsampling_grids(batched(x), grid)
    # The one kernel needs a copy of the weight in another order, which on a CPU can cost more than
    # shuffling the output. The batch does not count, since an exported program leaves it open.
    heavy = x.is_cpu and weight.numel() > max(coarse.npix * weight.shape[0], 2**15)
    if bias is not None or weight.shape[0] % 4 or heavy:
        shuffled_onto = fine if fine.coarser() == coarse else coarse
        return sphere_pixel_shuffle(sphere_conv2d(x, weight, bias, 1, coarse), shuffled_onto)
    by_child = weight.unflatten(0, (-1, 4)).transpose(1, 2).flatten(3)
    return _convolve(x, by_child, None, None, f"{stencil} up", coarse, fine)
