"""Lanczos-4 between an equirectangular image and a whole sphere in xy order, with its adjoint.

Both are (1, channels, pixels) here. No large table is ever held. Float32 and narrower types go
forward through ops/resample.py; the adjoint and float64 make tables a band at a time.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import regridding, rings
from ..geometry.grid import Grid
from ..geometry.latlon import LatLon
from ..geometry.view import View
from . import tables
from .layout import empty_signal
from .point_tables import WIDTHS, band_taps, point_tables
from .registry import LinearOp
from .regrid import banded_adjoint, readable
from .reorder import Reorder
from .resample import photo_to_sphere, sphere_to_photo
from .taps import Pass, Table, weight_dtype

CENTRED_RINGS = 5  # kCentredRings of csrc/common/point_taps.h
MAX_CACHED_TAPS = 1 << 23


class Pairing(NamedTuple):
    nside: int
    height: int
    width: int
    view: View

    def latlon(self) -> LatLon:
        return LatLon.of_image(self.view, self.height, self.width)


def _image_tables(
    pairing: Pairing, cells: range, device: torch.device, dtype: torch.dtype
) -> Iterator[Table]:
    latlon, grid = pairing.latlon(), Grid(pairing.nside, "xy")

    def points(band: range) -> Tensor:
        return latlon.lonlat(torch.arange(band.start, band.stop, device=device))

    return point_tables(grid, "lanczos", points, cells, None, device, dtype)


def _sphere_tables(pairing: Pairing, device: torch.device, dtype: torch.dtype) -> Iterator[Table]:
    """In RING order."""
    nside, latlon = pairing.nside, pairing.latlon()
    counts = 4 * rings.quarter(nside, torch.arange(1, 4 * nside, device="cpu"))
    for band in regridding.bands(latlon, nside, counts, "lanczos", band_taps(device)):
        pixels = rings.numbered(nside, torch.arange(band.start, band.stop, device=device))
        sources, weights = regridding.interpolation(latlon, nside, pixels, "lanczos", dtype, True)
        yield Table(None, sources.flatten(), weights.flatten(), None, 1, len(band), band.start)


@lru_cache(maxsize=64)
def _polar_cells(pairing: Pairing) -> tuple[range, range]:
    """The rows at the top and at the bottom whose windows point_taps.h centres."""
    nside, height, width, _ = pairing
    edge = float(rings.latitude(nside, torch.tensor(min(CENTRED_RINGS, nside), device="cpu")))
    southwards = pairing.latlon().rows.centres
    top, bottom = int((southwards < -edge).sum()), int((southwards > edge).sum())
    return range(top * width), range((height - bottom) * width, height * width)


def _polar_tables(pairing: Pairing, device: torch.device) -> Iterable[Table]:
    parts = _polar_cells(pairing)
    made = (one for part in parts for one in _image_tables(pairing, part, device, torch.float32))
    if sum(map(len, parts)) * WIDTHS["lanczos"] > MAX_CACHED_TAPS:
        return made

    def build() -> tuple[list[Table], list[Tensor]]:
        kept = list(made)
        return kept, [tensor for table in kept for tensor in (table.sources, table.weights)]

    return tables.cached(("polar rows", pairing), device, build)


def _without_tables(x: Tensor, pairing: Pairing, to_image: bool) -> Tensor:
    (nside, height, width, view), wide = pairing, x.float()
    threes, ones = divmod(x.shape[1], 3)
    groups = wide[0].T.split([3] * threes + [1] * ones, 1)  # what the kernels take
    parts = [
        sphere_to_photo(group, height, width, view)
        if to_image
        else photo_to_sphere(group.unflatten(0, (height, width)), nside, view)
        for group in groups
    ]
    out = (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).view(1, -1, x.shape[1]).mT
    for table in _polar_tables(pairing, x.device) if to_image else ():
        wide = readable(wide)
        table.launch(Pass.SUM, out, wide)
    return out.to(x.dtype).detach()  # autograd would refuse in-place changes to a view


def _output(
    x: Tensor,
    nside: int,
    height: int,
    width: int,
    west: float,
    east: float,
    south: float,
    north: float,
    to_image: bool,
    adjoint: bool,
) -> Tensor:
    return empty_signal(x, x.shape[1], 12 * nside**2 if to_image == adjoint else height * width)


def _kernel(
    x: Tensor,
    nside: int,
    height: int,
    width: int,
    west: float,
    east: float,
    south: float,
    north: float,
    to_image: bool,
    adjoint: bool,
) -> Tensor:
    pairing = Pairing(nside, height, width, View(west, east, south, north))
    pixels = 12 * nside**2 if to_image == adjoint else height * width
    if not x.numel():
        return empty_signal(x, 0, pixels)
    if not adjoint and x.dtype != torch.float64:
        return _without_tables(x, pairing, to_image)

    x, dtype, xy, ring = (
        readable(x),
        weight_dtype(x),
        Grid(nside, "xy").key,
        Grid(nside, "ring").key,
    )
    if to_image:
        bands = _image_tables(pairing, range(height * width), x.device, dtype)
    else:
        bands = _sphere_tables(pairing, x.device, dtype)
    if adjoint:
        return banded_adjoint(bands, x if to_image else Reorder.kernel(x, xy, ring), pixels)
    out = empty_signal(x, x.shape[1], pixels)
    for table in bands:
        table.launch(Pass.SUM, out, x)
    return out if to_image else Reorder.kernel(out, ring, xy)


class Equirectangular(LinearOp, name="equirectangular", kernel=_kernel, output=_output):
    """From the sphere `to_image`, or from the image to the sphere."""
