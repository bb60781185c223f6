"""Lanczos-4 resampling between equirectangular images and the sphere. It has no gradient."""

import torch
from torch import Tensor

from ..geometry.grid import Grid
from ..geometry.view import View
from ..ops.resample import photo_to_sphere, sphere_to_photo
from .hierarchy import reorder
from .signals import batched, shaped_like


def _channel_groups(x: Tensor, dim: int) -> list[Tensor]:
    """`x` in float32, in the channel counts that the kernels take."""
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError("resampling has no gradient: pass x.detach()")
    if x.numel() == 0:
        raise ValueError(f"there is nothing to resample in shape {tuple(x.shape)}")
    threes, ones = divmod(x.shape[dim], 3)
    return list(x.detach().float().split([3] * threes + [1] * ones, dim))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def equirectangular_to_healpix(
    image: Tensor, nside: int, order: str = "nested", view: View | None = None
) -> Tensor:
    """(batch, channels, height, width), or without the batch, to a whole sphere.

    Detail too fine for `nside` is filtered out. At nside = width / 4 next to none is. The work is
    done in float32 and nothing is clipped. Beyond a partial `view` the image is mirrored.
    """
    if not isinstance(image, Tensor) or image.dim() not in (3, 4) or not image.is_floating_point():
        raise TypeError("an image is a floating-point tensor ([batch,] channels, height, width)")
    Grid(nside, order)
    groups = _channel_groups(image.flatten(0, -3).permute(1, 2, 0), 2)
    signal = _joined([photo_to_sphere(group, nside, view or View()) for group in groups]).T
    signal = signal if order == "xy" else reorder(signal, "xy", order)
    return signal.unflatten(0, image.shape[:-2]).to(image.dtype)


def healpix_to_equirectangular(
    x: Tensor, height: int, width: int, order: str = "nested", view: View | None = None
) -> Tensor:
    """Interpolates a whole sphere at the pixels of a (batch, channels, height, width) image."""
    signal = batched(x)
    Grid.whole(signal.shape[-1], order)
    if min(height, width) < 1:
        raise ValueError(f"height and width must be positive, not {height} and {width}")
    rows = signal.flatten(0, 1) if order == "xy" else reorder(signal.flatten(0, 1), order, "xy")
    photos = [
        sphere_to_photo(group, group.new_empty(height, width, group.shape[1]), view or View())
        for group in _channel_groups(rows.T, 1)
    ]
    image = _joined(photos).permute(2, 0, 1).unflatten(0, signal.shape[:2])
    return shaped_like(x, image.to(x.dtype))
