"""Pixel-major memory, the layout that kernels read and write."""

import torch
from torch import Tensor

from . import native
from .recycling import pool, recycled
from .registry import FLOATING, is_plain_call


def empty_signal(like: Tensor, channels: int, npix: int) -> Tensor:
    batch = like.shape[0]
    shape, strides = (batch, channels, npix), (channels * npix, 1, channels)
    memory = None if pool.blocks is None else recycled(like, shape)
    if memory is None:
        return like.new_empty_strided(shape, strides)
    return like.new_empty(0).set_(memory, 0, shape, strides)


def _plane(x: Tensor, npix: int, result_npix: int) -> tuple[int, int]:
    """The last two dimensions of a result in the form of `x`."""
    if x.shape[3] == npix:
        return x.shape[2], result_npix
    nside = round((result_npix / 12) ** 0.5)
    return nside, nside


def empty_like_form(x: Tensor, npix: int, channels: int, result_npix: int) -> Tensor:
    """A pixel-major result in the form that `x`, which has `npix` pixels, has: (batch, channels,
    pixels), (batch, channels, time, pixels), or faces (12 batch, channels, nside, nside)."""
    if x.dim() == 3:
        return empty_signal(x, channels, result_npix)
    height, width = _plane(x, npix, result_npix)
    strides = height * width * channels, 1, width * channels, channels
    return x.new_empty_strided((x.shape[0], channels, height, width), strides)


def in_form_of(x: Tensor, npix: int, result: Tensor) -> Tensor:
    """Undoes `as_signal(x, npix)` on a result."""
    if x.dim() == 3:
        return result
    _, channels, result_npix = result.shape
    rows = result.mT.reshape(x.shape[0], *_plane(x, npix, result_npix), channels)
    return rows.permute(0, 3, 1, 2)


def as_signal(x: Tensor, npix: int) -> Tensor:
    """Any of those forms as (spheres, channels, pixels): a view if `x` is channels-last."""
    if x.dim() == 3:
        return x
    batch, channels, height, width = x.shape
    return x.permute(0, 2, 3, 1).reshape(batch * height * width // npix, npix, channels).mT


def kernel_rows(x: Tensor, npix: int) -> Tensor:
    """`as_signal` for use below autograd, where a quicker kind of view will do."""
    if x.dim() == 3:
        return x
    if not x.is_contiguous(memory_format=torch.channels_last):
        return as_signal(_pixel_major_form(x), npix)
    channels = x.shape[1]
    size = channels * npix
    return x.as_strided((x.numel() // size, channels, npix), (size, 1, channels))


def channels_innermost(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` in `dtype`, and pixel-major if torch's own copy is the best way to get there.

    It is on a GPU, where one copy does both and then serves the backward pass too, and when
    compiling, where it fuses with whatever made `x`. On the CPU, kernels have a faster copy.
    """
    if not torch.compiler.is_compiling() and (x.is_cpu or x.stride(1) == 1):
        return x if x.dtype == dtype else x.to(dtype)
    rows = x.movedim(1, -1).to(dtype, memory_format=torch.contiguous_format)
    return rows.contiguous().movedim(-1, 1)


def has_copy_kernels(x: Tensor) -> bool:
    """Whether csrc/cpu/rearrange.cpp can move `x`. Elsewhere torch's own copies do."""
    return x.dtype in FLOATING and x.numel() > 0 and native.backend(x.device) != "cuda"


def pixel_major(x: Tensor) -> Tensor:
    """`x` with each pixel's channels adjacent: itself if they already are."""
    if x.stride()[1] == 1 or x.shape[1] == 1:
        return x
    out = empty_signal(x, x.shape[1], x.shape[2])
    if x.stride(2) != 1 or not has_copy_kernels(x):
        return out.copy_(x)
    native.launch("transpose", x, out)
    return out


def _pixel_major_form(x: Tensor) -> Tensor:
    return pixel_major(x.flatten(2)).unflatten(2, x.shape[2:])


def converted_once(grad: Tensor) -> Tensor:
    """A gradient that several kernels will read, pixel-major, so that each need not convert it."""
    if grad.is_cpu and is_plain_call([grad]):
        return grad if grad.stride(1) == 1 else _pixel_major_form(grad)
    return channels_innermost(grad, grad.dtype)


def copy_rows(x: Tensor, rows: Tensor, out: Tensor) -> Tensor:
    """Fills the pixel-major `out` with these int32 rows of `x`."""
    if has_copy_kernels(x):
        native.launch("reorder", pixel_major(x), out, rows)
    else:
        torch.index_select(x.mT, 1, rows, out=out.mT)
    return out


def aligned_rows(x: Tensor) -> Tensor:
    """`x` pixel-major, with zero channels added until every row is whole 16-byte pieces."""
    piece = 16 // x.element_size()
    _, channels, npix = x.shape
    batch_step, channel_step, pixel_step = x.stride()
    if (
        channel_step == 1
        and not (channels | pixel_step | batch_step) % piece
        and not x.data_ptr() % 16
    ):
        return x
    padded = empty_signal(x, channels + -channels % piece, npix)
    if channels % piece:
        torch.zero_(padded)
    padded[:, :channels] = x
    return padded
