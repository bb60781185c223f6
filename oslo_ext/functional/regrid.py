"""Reading the sphere at any points, and rotating it. Angles are in degrees."""

import math
from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..geometry.grid import Grid
from ..ops.point_tables import MAX_NSIDE, WIDTHS
from ..ops.regrid import regrid
from .signals import grid_of, require_floating, require_tensor


def require_method(method: str, methods: Collection[str], grid: Grid) -> None:
    if method not in methods:
        raise ValueError(f"method must be one of {tuple(methods)}, not {method!r}")
    if grid.nside > MAX_NSIDE:
        raise ValueError(f"regridding takes an nside of at most {MAX_NSIDE}, not {grid.nside}")


def folded(x: Tensor, spatial: int = 1) -> Tensor:
    """`x` as (batch, channels, pixels), where its last `spatial` dimensions are the pixels. The
    first of two or more leading dimensions is the batch, and all others count as channels."""
    require_tensor(x)
    require_floating(x)
    if x.dim() < spatial:
        raise ValueError(f"shape {tuple(x.shape)} has too few dimensions for a signal")
    if x.dim() == spatial + 2:
        return x.flatten(2)
    leading, pixels = x.shape[:-spatial], math.prod(x.shape[-spatial:])
    if len(leading) < 2:
        return x.reshape(1, math.prod(leading), pixels)
    return x.reshape(leading[0], math.prod(leading[1:]), pixels)


def _constant(name: str, given: ArrayLike | Tensor) -> Tensor:
    if not isinstance(given, Tensor):
        values = np.asarray(given, np.float64)
        if not torch.compiler.is_compiling():  # torch takes no other arrays
            values = np.require(values, requirements=["C_CONTIGUOUS", "WRITEABLE"])
        return torch.from_numpy(values)
    if given.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"only the signal has a gradient: pass {name}.detach()")
    return given


def sphere_sample(
    x: Tensor,
    lon: ArrayLike | Tensor,
    lat: ArrayLike | Tensor,
    grid: Grid | None = None,
    *,
    method: str = "bilinear",
) -> Tensor:
    """(..., pixels) to (..., *shape), where `lon` and `lat` broadcast to that shape.

    The methods are "nearest", "bilinear", which is healpy's, and "lanczos". NaN in `x` is left out.
    A point that is not on `grid`, or whose coordinates are not on the sphere, gives NaN.
    """
    signal = folded(x)
    grid = grid_of(signal, grid)
    require_method(method, WIDTHS, grid)
    angles = (
        _constant(*named).to(x.device, torch.float64) for named in [("lon", lon), ("lat", lat)]
    )
    points = torch.stack(torch.broadcast_tensors(*angles))
    shape, count = points.shape[1:], math.prod(points.shape[1:])
    out = regrid(signal, points.reshape(2, count), grid.key, method, count, True)
    return out.view(x.shape[:-1] + shape)


def sphere_rotate(
    x: Tensor, rotation: ArrayLike | Tensor, grid: Grid | None = None, *, method: str = "bilinear"
) -> Tensor:
    """Moves what lies in direction v to `rotation @ v`. The z axis is north, and x is longitude 0.

    `rotation` is one 3x3 matrix, or (batch, 3, 3). Each channel is treated as a scalar field. The
    methods, and NaN, are as in `sphere_sample`.
    """
    signal = folded(x)
    grid = grid_of(signal, grid)
    require_method(method, WIDTHS, grid)
    rotation = _constant("rotation", rotation)
    if rotation.shape != (3, 3) and rotation.shape != (signal.shape[0], 3, 3):
        raise ValueError(
            f"rotation must be (3, 3), or ({len(signal)}, 3, 3) with one for each sample, "
            f"not {tuple(rotation.shape)}"
        )
    out = regrid(signal, rotation.reshape(-1, 3, 3), grid.key, method, grid.npix, False)
    return out if x.dim() == 3 else out.view(x.shape)
