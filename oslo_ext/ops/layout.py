"""Pixel-major memory, the layout that kernels read and write."""

import torch
from torch import Tensor

from . import native
from .recycling import recycled
from .registry import FLOATING


def empty_signal(like: Tensor, channels: int, npix: int) -> Tensor:
    shape, strides = (like.shape[0], channels, npix), (channels * npix, 1, channels)
    memory = recycled(like, shape)
    if memory is None:
        return like.new_empty_strided(shape, strides)
    return like.new_empty(0).set_(memory, 0, shape, strides)


def empty_faces(like: Tensor, channels: int, nside: int) -> Tensor:
    """(12 batch, channels, nside, nside) in channels-last memory, which is pixel-major too."""
    strides = channels * nside**2, 1, channels * nside, channels
    return like.new_empty_strided((like.shape[0], channels, nside, nside), strides)


def as_signal(x: Tensor) -> Tensor:
    """Faces (12 batch, channels, n, n) as a signal: a view if they are channels-last."""
    if x.dim() == 3:
        return x
    faces, channels, nside, _ = x.shape
    return x.permute(0, 2, 3, 1).reshape(faces // 12, 12 * nside**2, channels).mT


def as_faces(signal: Tensor) -> Tensor:
    """The inverse of `as_signal`."""
    batch, channels, npix = signal.shape
    nside = round((npix / 12) ** 0.5)
    return signal.mT.reshape(12 * batch, nside, nside, channels).permute(0, 3, 1, 2)


def has_copy_kernels(x: Tensor) -> bool:
    """Whether csrc/cpu/rearrange.cpp can move `x`. Elsewhere torch's own copies do."""
    return x.is_cpu and native.cpu_backend != "cuda" and x.dtype in FLOATING and x.numel() > 0


def pixel_major(x: Tensor) -> Tensor:
    """`x` with each pixel's channels adjacent: itself if they already are."""
    if x.stride(1) == 1 or x.shape[1] == 1:
        return x
    out = empty_signal(x, x.shape[1], x.shape[2])
    if x.stride(2) != 1 or not has_copy_kernels(x):
        return out.copy_(x)
    native.launch("transpose", x, out)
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
