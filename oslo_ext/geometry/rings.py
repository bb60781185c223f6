"""The sphere as rings of equal latitude, numbered from 1 in the north to 4 nside - 1 in the south.

Rings 0 and 4 nside stand for the poles. A pixel's number here is its RING number.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .faces import Places


class RingPixels(NamedTuple):
    ring: Tensor
    phase: Tensor  # the longitude, in halves of the ring's pixels


def quarter(nside: int, ring: Tensor) -> Tensor:
    """A quarter of the ring's pixels."""
    return torch.minimum(ring, 4 * nside - ring).clamp(max=nside)


def first_phase(nside: int, ring: Tensor) -> Tensor:
    return ((quarter(nside, ring) < nside) | ((ring - nside) % 2 == 0)).long()


def colatitude(nside: int, ring: Tensor) -> Tensor:
    """In radians."""
    from_pole = torch.minimum(ring, 4 * nside - ring).double() / nside
    height = torch.where(from_pole < 1, from_pole**2 / 6, (from_pole - 0.5) / 3)
    angle = 2 * height.sqrt().asin()
    return angle.where(ring <= 2 * nside, math.pi - angle)


def latitude(nside: int, ring: Tensor) -> Tensor:
    """In degrees."""
    return 90 - colatitude(nside, ring).rad2deg()


def longitude(nside: int, pixels: RingPixels) -> Tensor:
    """In degrees."""
    return 45 * pixels.phase.double() / quarter(nside, pixels.ring)


def lonlat(nside: int, pixels: RingPixels) -> tuple[Tensor, Tensor]:
    latitudes = latitude(nside, torch.arange(4 * nside, device=pixels.ring.device))
    return longitude(nside, pixels), latitudes[pixels.ring]


def ring_at(nside: int, lat: Tensor) -> Tensor:
    """The inverse of `latitude`, between rings too."""
    height = ((90 - lat.abs()).deg2rad() / 2).sin() ** 2
    from_pole = nside * torch.where(height < 1 / 6, (6 * height).sqrt(), 0.5 + 3 * height)
    return from_pole.where(lat > 0, 4 * nside - from_pole)


def first_number(nside: int, ring: Tensor) -> Tensor:
    count = quarter(nside, ring)
    north = 2 * count * (count - 1) + 4 * nside * (ring - count)
    return north.where(ring <= 3 * nside, 12 * nside**2 - 2 * count * (count + 1))


def numbered(nside: int, numbers: Tensor) -> RingPixels:
    rings = torch.arange(1, 4 * nside, device=numbers.device)
    firsts = first_number(nside, rings)
    before = torch.searchsorted(firsts, numbers, right=True) - 1
    return RingPixels(before + 1, 2 * numbers + (first_phase(nside, rings) - 2 * firsts)[before])


def placed(nside: int, places: Places) -> RingPixels:
    face, x, y = places
    ring = ((face >> 2) + 2) * nside - 1 - x - y
    count = quarter(nside, ring)
    phase = (2 * (face & 3) + (face >> 2 != 1)) * count + x - y
    return RingPixels(ring, phase.where(phase >= 0, phase + 8 * count))
