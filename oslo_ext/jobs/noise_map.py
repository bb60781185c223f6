"""The noise map that goes with a resampled photo."""

import math
from functools import lru_cache

import torch
from torch import Tensor


@lru_cache(maxsize=2)
def _density(nside: int, device: torch.device) -> Tensor:
    """(3, nside, nside): the square root of the sphere's pixels to a unit of longitude times
    latitude, on a northern, an equatorial and a southern face."""
    ring = torch.arange(1, 4 * nside, dtype=torch.float64, device="cpu")
    from_pole = torch.minimum(ring, 4 * nside - ring) / nside
    height = torch.where(from_pole < 1, 1 - from_pole**2 / 3, (2 - from_pole) / 1.5)
    density = (3 * nside**2 / math.pi * (1 - height**2).sqrt()).sqrt().to(device, torch.float32)
    # In the faces' row r, pixel (x, y) lies on ring (r + 2) nside - 1 - x - y.
    return density.flip(0).as_strided((3, nside, nside), (nside, 1, 1)).flip(0)


def resampled_noise(
    sigma: float | Tensor, pixel_area: float, nside: int, device: torch.device
) -> Tensor:
    """(3, nside, nside): the white noise on the sphere that is as strong, at the scales that both
    grids hold, as noise of `sigma` in photo pixels that span `pixel_area` square radians."""
    return _density(nside, device) * (sigma * math.sqrt(pixel_area))


def for_each_pixel(noise_map: Tensor) -> Tensor:
    """(pixels, 1) from the (3, nside, nside) of the three rows of faces."""
    return noise_map[:, None].expand(-1, 4, -1, -1).reshape(-1, 1)
