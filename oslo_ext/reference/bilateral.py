"""The bilateral filter with every window in memory at once: for small inputs only."""

import math

import healpy
import numpy as np
import torch
from torch import Tensor

from ..geometry.grid import Grid
from .indices import ring_numbers


def bilateral_filter(
    x: Tensor,
    kernel_size: int,
    sigma_space: float | Tensor,
    sigma_range: float | Tensor,
    *,
    guide: Tensor | None = None,
    mask: Tensor | None = None,
    window: str = "square",
) -> Tensor:
    height, width = x.shape[-2:]
    reach = kernel_size // 2
    dy, dx = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1, 1)
    y, column = np.mgrid[:height, :width].reshape(2, -1)
    near = (y + dy >= 0) & (y + dy < height) & (column + dx >= 0) & (column + dx < width)
    if window == "disc":
        near &= dx**2 + dy**2 <= reach**2
    neighbours = np.where(near, (y + dy) * width + column + dx, -1)
    guide, mask = (None if one is None else one.flatten(-2) for one in (guide, mask))
    distances = np.hypot(dx, dy)
    out = _weighted(x.flatten(-2), neighbours, distances, sigma_space, sigma_range, guide, mask)
    return out.view(x.shape)


def sphere_bilateral_filter(
    x: Tensor,
    radius: float,
    sigma_space: float | Tensor,
    sigma_range: float | Tensor,
    *,
    guide: Tensor | None = None,
    mask: Tensor | None = None,
    grid: Grid | None = None,
) -> Tensor:
    grid = grid or Grid.whole(x.shape[-1])
    vectors = np.stack(healpy.pix2vec(grid.nside, ring_numbers(grid)), 1)
    sines = np.linalg.norm(np.cross(vectors[:, None], vectors), axis=2)
    distances = np.arctan2(sines, vectors @ vectors.T) / math.sqrt(healpy.nside2pixarea(grid.nside))
    nearest = distances.argsort(0)[: (distances <= radius).sum(0).max()]
    distances = np.take_along_axis(distances, nearest, 0)
    neighbours = np.where(distances <= radius, nearest, -1)
    return _weighted(x, neighbours, distances, sigma_space, sigma_range, guide, mask)


def _weighted(
    x: Tensor,
    neighbours: np.ndarray,
    distances: np.ndarray,
    sigma_space: float | Tensor,
    sigma_range: float | Tensor,
    guide: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    """Equation 1 on (batch, channels, pixels). `neighbours` is (taps, pixels), with -1 for none."""
    guide = x if guide is None else guide
    valid = x.isfinite().all(1, keepdim=True) & guide.isfinite().all(1, keepdim=True)
    if mask is not None:
        valid = valid & mask.reshape(-1, 1, x.shape[-1])
    values, guide = x.where(valid, 0), guide.where(valid, 0)
    taps = torch.from_numpy(neighbours).to(x.device)
    spatial = (torch.from_numpy(distances).to(x) / sigma_space).square()
    ranged = ((guide[..., taps] - guide[:, :, None]) / sigma_range).square().sum(1, keepdim=True)
    weights = torch.exp(-spatial / 2 - ranged / 2) * (valid[..., taps] & (taps >= 0))
    mean = (weights * values[..., taps]).sum(2) / weights.sum(2).where(valid, 1)
    return mean.where(valid, x)
