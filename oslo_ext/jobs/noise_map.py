"""Noise maps, held as one level for each of a sphere's 4 nside - 1 rings, from the north."""

import math
from functools import lru_cache

import torch
from torch import Tensor


def resampled_noise(
    sigma: float | Tensor, pixel_area: float, nside: int, device: torch.device
) -> Tensor:
    """The white noise on the sphere that is as strong, at the scales that both grids hold, as noise
    of `sigma` in photo pixels whose longitude times latitude is `pixel_area` square radians."""
    return _root_density(nside, device) * (sigma * math.sqrt(pixel_area))


@lru_cache(maxsize=8)
def _root_density(nside: int, device: torch.device) -> Tensor:
    ring = torch.arange(1, 4 * nside, dtype=torch.float64, device="cpu")
    from_pole = torch.minimum(ring, 4 * nside - ring) / nside
    height = torch.where(from_pole < 1, 1 - from_pole**2 / 3, (2 - from_pole) / 1.5)
    return (3 * nside**2 / math.pi * (1 - height**2).sqrt()).sqrt().to(device, torch.float32)


def for_each_pixel(noise_map: Tensor, rows: Tensor | None = None) -> Tensor:
    """(pixels, 1) for these rows of a sphere in xy order, or for all."""
    nside = (len(noise_map) + 1) // 4
    # In the r-th row of faces, pixel (x, y) lies on ring (r + 2) nside - 1 - x - y.
    from_south = noise_map.flip(0)
    faces = from_south.as_strided((3, 4, nside, nside), (nside, 0, 1, 1))
    if rows is None:
        return faces.flip(0).reshape(-1, 1)
    line = rows.int() // nside
    return from_south[
        (2 - line // (4 * nside)) * nside + line % nside + (rows - line * nside), None
    ]
