"""Planar projections of an equirectangular (channels, height, width), for comparisons."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...data.draws import constant

# Each face's right, down and forward directions.
CUBE = np.array([np.roll(np.diag([s, 1, s]), k, 1) for s in (1, -1) for k in range(3)])


def resized(image: Tensor, width: int) -> Tensor:
    shape = width // 2, width
    return functional.interpolate(image[None], shape, mode="bicubic", antialias=True)[0]


def _centres(count: int, like: Tensor) -> Tensor:
    return (torch.arange(count, device=like.device) + 0.5) * 2 / count - 1


def _sampled(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return functional.grid_sample(images, torch.stack([x, y], -1), "bicubic", "border", False)


def views(image: Tensor, axes: np.ndarray, size: int, reach: float, samples: int) -> Tensor:
    """Perspective (views, channels, size, size). `reach` is the tangent of half their angle, and a
    pixel is the mean of `samples` x `samples`."""
    along = _centres(size * samples, image) * reach
    right, down, forward = constant(axes, image.device)[:, :, None, None].unbind(1)
    x, y, z = (right * along[:, None] + down * along[:, None, None] + forward).unbind(-1)
    across, down = torch.atan2(y, x) / math.pi, torch.atan2(z, x.hypot(y)) * (-2 / math.pi)
    return functional.avg_pool2d(
        _sampled(image.expand(len(axes), -1, -1, -1), across, down), samples
    )


def from_cube(faces: Tensor, width: int) -> Tensor:
    """The equirectangular image of the six views along `CUBE`."""
    longitude = _centres(width, faces) * math.pi
    latitude = _centres(width // 2, faces)[:, None] * (-math.pi / 2)
    parts = latitude.cos() * longitude.cos(), latitude.cos() * longitude.sin(), latitude.sin()
    rays = torch.stack(torch.broadcast_tensors(*parts))
    x, y, depth = torch.einsum("fac,chw->afhw", constant(CUBE, faces.device), rays)
    sampled = _sampled(faces, x / depth.clamp(min=0.1), y / depth.clamp(min=0.1))
    return sampled.take_along_dim(depth.argmax(0)[None, None], 0)[0]


def mollweide_crop(image: Tensor, size: int, centre: tuple[float, float], reach: float) -> Tensor:
    """A square of the projection, in which the ellipse spans -2 to 2 by -1 to 1."""
    x, y = (middle + _centres(size, image) * reach for middle in centre)
    angle = y[:, None].asin()
    latitude = ((2 * angle + (2 * angle).sin()) / math.pi).asin().expand(size, size)
    return _sampled(image[None], (x / 2 / angle.cos())[None], latitude[None] * (2 / math.pi))[0]
