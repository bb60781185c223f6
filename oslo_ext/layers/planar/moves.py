"""torch's planar functions on the sphere, by torch's names and with its arguments.

Each returns None where torch's own function is already right, as for a 1x1 convolution.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...functional.conv import sphere_conv2d, sphere_conv_transpose2d, square
from ...functional.hierarchy import sphere_pixel_shuffle, sphere_pixel_unshuffle, sphere_upsample
from ...functional.pooling import (
    max_pool_windows,
    pooling_window,
    sphere_avg_pool2d,
    sphere_max_pool2d,
    sphere_max_unpool2d,
)
from ...geometry.conv.stencils import Stencil
from ...geometry.grid import Grid
from .padding import Padded, Reach, pair, reaches, unpadded
from .refusals import spatial_axes
from .scales import Scales


def _is_pooled(scales: Scales, x: Tensor) -> bool:
    """True for the one pixel that global pooling leaves, unless the grid itself comes to that."""
    return x.dim() == 4 and x.shape[2] == x.shape[3] == 1 and not scales.has(1)


def _power_of_two(name: str, value: Any) -> int:
    factor = square(name, pair(value))
    if factor < 1 or factor != int(factor) or int(factor) & (int(factor) - 1):
        raise ValueError(f"{name} {factor} is not a power of two")
    return int(factor)


def _subsampled(x: Tensor, grid: Grid, factor: int) -> Tensor:
    """Every `factor`-th pixel along each axis."""
    for _ in range(factor.bit_length() - 1):
        if grid.npix != 4 * grid.coarser().npix:
            raise ValueError(f"it skips pixels, and {grid} lacks some children of its parents")
        x, grid = sphere_max_pool2d(x, grid, kernel_size=1, stride=2), grid.coarser()
    return x


def pad(
    scales: Scales, input: Tensor, pad: Any, mode: str = "constant", value: float | None = None
) -> Padded | None:
    if isinstance(input, Padded):
        input.refuse("pad")
    if isinstance(input, nn.Parameter):
        return None
    widths: Any = (*pad, 0, 0, 0, 0)  # from the last dimension backwards
    if scales.is_signal(input) and any(widths[:4]) and not any(widths[4:]):
        return Padded(input, widths[2:4], widths[:2], (value or 0) if mode == "constant" else mode)
    starts = [2 * (input.dim() - 1 - axis) for axis in spatial_axes(scales, input)]
    if any(any(widths[start : start + 2]) for start in starts):
        raise ValueError("the sphere has no border")
    return None


def conv2d(
    scales: Scales,
    input: Tensor | Padded,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    x, sizes = unpadded(input), (int(weight.shape[2]), int(weight.shape[3]))
    is_unpadded = x is input and (isinstance(padding, str) or pair(padding) == (0, 0))
    if (sizes == pair(stride) == (1, 1) and is_unpadded and x.dim() == 4) or _is_pooled(scales, x):
        return None
    grid, step = scales.grid_of(x), _power_of_two("stride", stride)
    scales.coarser(grid, step)
    spacings = [pair(dilation)[axis] for axis in (0, 1) if sizes[axis] > 1] or [1]
    spacing = square("dilation", pair(spacings))
    spans = spacing * (sizes[0] - 1) + 1, spacing * (sizes[1] - 1) + 1
    down, across = reaches(input, grid, spans, step, padding, 0)
    if down == across == Reach(0, step - 1) and spacing == 1:
        return sphere_conv2d(x, weight, bias, step, grid, groups=groups)
    weight = _centred(weight, down, across, spacing, may_be_even=step > 1 and spacing == 1)
    out = sphere_conv2d(x, weight, bias, min(step, 2), grid, dilation=spacing, groups=groups)
    return _subsampled(out, grid.coarser(), step // 2) if step > 2 else out


def _centred(weight: Tensor, down: Reach, across: Reach, spacing: int, may_be_even: bool) -> Tensor:
    """An oblong or off-centre weight, among zeros in a square and centred one."""
    if down.before % spacing or across.before % spacing:
        raise ValueError(f"with dilation {spacing}, its padding leaves no tap at the centre")
    last = max(down.after, across.after)
    before = max(down.before, across.before, last - 1 if may_be_even else last)
    after = max(before, last)
    zeros = before - across.before, after - across.after, before - down.before, after - down.after
    return functional.pad(weight, [count // spacing for count in zeros]) if any(zeros) else weight


def conv_transpose2d(
    scales: Scales,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    step, spacing = _power_of_two("stride", stride), square("dilation", pair(dilation))
    fine = scales.at(scales.grid_of(input).nside * step)
    span = spacing * (int(weight.shape[2]) - 1) + 1
    halo = 0 if span == step else (span - 1) // 2
    extra = step + 2 * halo - span
    if pair(padding) != (halo, halo) or pair(output_padding) != (extra, extra):
        raise ValueError(
            f"a face's side must grow by the stride: use padding={halo}, output_padding={extra}"
        )
    return sphere_conv_transpose2d(input, weight, bias, step, fine, dilation=spacing, groups=groups)


def _is_global(x: Tensor | Padded, kernel_size: Any) -> bool:
    """True where the window was made from the input's shape."""
    return isinstance(x, Tensor) and x.shape[-2] == 1 and pair(kernel_size)[1] == x.shape[-1] > 4


def _pooling(
    scales: Scales,
    input: Tensor | Padded,
    window: tuple[Any, Any, Any, Any],
    neutral: float,
    ceil_mode: bool,
) -> tuple[Grid, Stencil, int, int]:
    """The input's grid, `pooling_window`'s results, and how far the window lies off centre."""
    kernel_size, stride, padding, dilation = window
    size = square("kernel_size", pair(kernel_size))
    grid, step = scales.grid_of(unpadded(input)), _power_of_two("stride", stride or size)
    scales.coarser(grid, step)
    stencil, times = pooling_window(size, step, pair(dilation))
    span = stencil.dilation * (size - 1) + 1
    down, across = reaches(input, grid, (span, span), step, padding, neutral, ceil_mode)
    return grid, stencil, times, stencil.halo - square("padding", (down.before, across.before))


def max_pool2d(
    scales: Scales,
    input: Tensor | Padded,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    x = unpadded(input)
    if _is_pooled(scales, x):
        return None
    if _is_global(input, kernel_size) and pair(padding) == (0, 0):
        return functional.adaptive_max_pool2d(x, 1, return_indices)  # type: ignore[call-overload]
    window = kernel_size, stride, padding, dilation
    grid, stencil, times, shift = _pooling(scales, input, window, -math.inf, ceil_mode)
    if shift == 1 and stencil.stride == 2 and stencil.size % 2:  # centred on the last child
        stencil = Stencil(stencil.size, 2, stencil.dilation, mirrored=True)
    elif shift:
        raise ValueError("its padding puts the window off centre")
    return max_pool_windows(x, grid, stencil, times, return_indices)


def max_pool2d_with_indices(scales: Scales, *args: Any, **kwargs: Any) -> Any:
    kwargs["return_indices"] = True
    return max_pool2d(scales, *args[:6], **kwargs)


def avg_pool2d(
    scales: Scales,
    input: Tensor | Padded,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    x = unpadded(input)
    if _is_pooled(scales, x):
        return None
    if _is_global(input, kernel_size) and pair(padding) == (0, 0) and divisor_override is None:
        return x.mean((2, 3), keepdim=True)
    grid, _, _, shift = _pooling(scales, input, (kernel_size, stride, padding, 1), 0, ceil_mode)
    if shift:
        raise ValueError("its padding puts the window off centre")
    if isinstance(input, Padded):  # torch counts F.pad's cells, and only constants dilute a mean
        count_include_pad = input.fill == 0
    elif pair(padding) == (0, 0):
        count_include_pad = False  # where part of the sky lacks children, average those it has
    return sphere_avg_pool2d(
        x,
        grid,
        kernel_size=pair(kernel_size),
        stride=pair(stride or kernel_size),
        count_include_pad=count_include_pad,
        divisor_override=divisor_override,
    )


def max_unpool2d(
    scales: Scales,
    input: Tensor,
    indices: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Tensor:
    """An index is a position among the pixels, so only the stride matters."""
    step = _power_of_two("stride", stride or kernel_size)
    fine = scales.at(scales.grid_of(input).nside * step)
    if output_size is not None and tuple(output_size[-2:]) != (1, fine.npix):
        raise ValueError(f"output_size={tuple(output_size)} is not that of {fine}")
    return sphere_max_unpool2d(input, indices, fine, kernel_size=step)


def _factor_to(scales: Scales, grid: Grid, size: Any) -> float:
    """The change of nside that `size` asks for. A model may have taken it from another signal,
    or have multiplied or divided the input's 1 and pixels."""
    height, width = pair(size)
    if height == 1 and width is not None and scales.has(width):
        return scales.nsides[int(width)] / grid.nside
    if not width or height != int(width) // grid.npix or height == 1:
        raise ValueError(f"the size {size} is that of no grid")
    return int(width) / grid.npix


def _adaptive_pool(
    pool: Callable[..., Any],
    scales: Scales,
    input: Tensor,
    output_size: Any,
    return_indices: bool = False,  # torch has chosen `pool` by it
) -> Any:
    if pair(output_size) in ((1, 1), (None, None)) or _is_pooled(scales, unpadded(input)):
        return None
    factor = _factor_to(scales, scales.grid_of(input), output_size)
    return pool(scales, input, _power_of_two("the reduction", 1 / factor))


def interpolate(
    scales: Scales,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    if input.dim() == 4 and input.shape[2] == input.shape[3] == 1 and pair(size)[0] == 1:
        return None  # spreads one value over a grid
    grid = scales.grid_of(input)
    factor = (
        square("scale_factor", pair(scale_factor))
        if size is None
        else _factor_to(scales, grid, size)
    )
    if factor == 1:
        return input.clone()
    if align_corners:
        raise ValueError("align_corners=True would tear the faces apart: set it to False")
    if factor > 1:
        step = _power_of_two("the scale factor", factor)
        mode = "nearest" if mode == "area" else mode
        return sphere_upsample(input, scales.at(grid.nside * step), scale_factor=step, mode=mode)
    step = _power_of_two("the reduction", 1 / factor)
    if mode == "area" or (mode == "bilinear" and step == 2 and not antialias):
        return avg_pool2d(scales, input, step)
    if mode != "nearest":
        raise ValueError(f'mode={mode!r} cannot reduce by {step}: use "area" or "nearest"')
    scales.coarser(grid, step)
    return _subsampled(input, grid, step)


def _regrouped(x: Tensor, factor: int, inverse: bool) -> Tensor:
    """From the channel order of one pixel-shuffle by `factor` to that of several by 2, or back."""
    if factor <= 2:
        return x
    order = torch.arange(factor**2, device=x.device).view(1, factor, factor)
    for _ in range(factor.bit_length() - 1):
        order = functional.pixel_unshuffle(order, 2)
    order = order.flatten().argsort() if inverse else order.flatten()
    return x.movedim(1, -1).unflatten(-1, (-1, factor**2))[..., order].flatten(-2).movedim(-1, 1)


def pixel_shuffle(scales: Scales, input: Tensor, upscale_factor: int) -> Tensor:
    factor, nside = _power_of_two("the factor", upscale_factor), scales.grid_of(input).nside
    x = _regrouped(input, factor, inverse=False)
    for doubling in range(1, factor.bit_length()):
        x = sphere_pixel_shuffle(x, scales.at(nside << doubling))
    return x


def pixel_unshuffle(scales: Scales, input: Tensor, downscale_factor: int) -> Tensor:
    factor, grid = _power_of_two("the factor", downscale_factor), scales.grid_of(input)
    scales.coarser(grid, factor)
    for _ in range(1, factor.bit_length()):
        input, grid = sphere_pixel_unshuffle(input, grid), grid.coarser()
    return _regrouped(input, factor, inverse=True)


MOVES: dict[str, Callable[..., Any]] = {
    "adaptive_avg_pool2d": partial(_adaptive_pool, avg_pool2d),
    "adaptive_max_pool2d": partial(_adaptive_pool, max_pool2d),
    "adaptive_max_pool2d_with_indices": partial(_adaptive_pool, max_pool2d_with_indices),
    "avg_pool2d": avg_pool2d,
    "conv2d": conv2d,
    "conv_transpose2d": conv_transpose2d,
    "interpolate": interpolate,
    "max_pool2d": max_pool2d,
    "max_pool2d_with_indices": max_pool2d_with_indices,
    "max_unpool2d": max_unpool2d,
    "pad": pad,
    "pixel_shuffle": pixel_shuffle,
    "pixel_unshuffle": pixel_unshuffle,
}
