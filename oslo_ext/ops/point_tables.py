"""Tables that read the sphere at any points. Each is made for one use, a band at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..geometry import rings
from ..geometry.faces import ORDERS, pixel_numbers
from ..geometry.grid import Grid
from . import native, tables
from .taps import Table

WIDTHS = {"nearest": 1, "bilinear": 4, "lanczos": 64}  # in the order of point_taps.h
MAX_NSIDE = 13377  # the kernel numbers the whole sphere's pixels with int32


def band_taps(device: torch.device) -> int:
    """A band of this many taps stays in a CPU's cache, or is worth a GPU's launches."""
    return 1 << 24 if device.type == "cuda" else min(torch.get_num_threads(), 16) << 18


def _kept(key: tuple[object, ...], device: torch.device, make: Callable[[], Tensor]) -> Tensor:
    def build() -> tuple[Tensor, list[Tensor]]:
        tensor = make().to(device)
        return tensor, [tensor]

    return tables.cached(key, device, build)


def directions(grid: Grid, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The unit vectors of the pixels, as (3, pixels)."""

    def make() -> Tensor:
        lon, lat = (angle.deg2rad() for angle in grid.lonlat())
        return torch.stack([lat.cos() * lon.cos(), lat.cos() * lon.sin(), lat.sin()]).to(dtype)

    return _kept(("directions", grid.key, dtype), device, make)


def _colatitudes(nside: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    def make() -> Tensor:
        return rings.colatitude(nside, torch.arange(4 * nside + 1)).to(dtype)

    return _kept(("colatitudes", nside, dtype), device, make)


def sphere_table(
    nside: int,
    order: str,
    method: str,
    points: Tensor,
    rotations: Tensor | None,
    dtype: torch.dtype,
) -> Table:
    """For the whole sphere. `points` is (2, P) longitudes and latitudes in float64; or it is
    (3, P) directions, which each of (S, 3, 3) `rotations` turns back, both in `dtype`."""
    colatitudes = _colatitudes(nside, points.device, points.dtype)
    count = 1 if rotations is None else rotations.shape[0]
    taps = count * points.shape[1] * WIDTHS[method]
    sources, weights = (
        points.new_empty(taps, dtype=torch.int32),
        points.new_empty(taps, dtype=dtype),
    )
    choices = nside, ORDERS.index(order), list(WIDTHS).index(method)
    native.launch("point_taps", sources, weights, points, rotations, colatitudes, *choices)
    return Table(None, sources, weights, None, count, points.shape[1])


def along_rings(grid: Grid) -> Tensor:
    """The grid's RING numbers in ascending order, above where those pixels stand in the data."""
    if not grid.is_whole:
        return torch.stack(pixel_numbers(grid.nside, "ring", *grid.places()).sort()).int()
    numbers = torch.arange(grid.npix)  # looking the centres up is far quicker than sorting
    centres = torch.stack(rings.lonlat(grid.nside, rings.numbered(grid.nside, numbers)))
    rows = sphere_table(grid.nside, grid.order, "nearest", centres, None, torch.float32).sources
    return torch.stack([numbers.int(), rows])


def within(grid: Grid, table: Table, holders: Tensor) -> Table:
    """A table of RING numbers as one for `grid`, which is part of the sky. Missing pixels are left
    out, and a point has no weights if `holders`, the pixel that it lies in, is missing."""

    numbers, rows = _kept(("along rings", grid.key), holders.device, lambda: along_rings(grid))

    def find(wanted: Tensor) -> tuple[Tensor, Tensor]:
        at = torch.searchsorted(numbers, wanted).clamp_(max=len(numbers) - 1)
        return rows[at], numbers[at] == wanted

    sources, is_there = find(table.sources)
    weights = (table.weights * is_there).view(len(holders), -1)
    totals = weights.sum(1, keepdim=True)
    weights = (weights / totals).where(find(holders)[1][:, None] & (totals > 0), 0)
    return table._replace(sources=sources, weights=weights.flatten())


def point_tables(
    grid: Grid,
    method: str,
    points: Callable[[range], Tensor],
    numbers: range,
    rotations: Tensor | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[Table]:
    """The tables for the points of these `numbers`, of which `points` gives any band."""
    samples = 1 if rotations is None else rotations.shape[0]
    step = max(band_taps(device) // (samples * WIDTHS[method]), 1)
    for first in numbers[::step]:
        band = points(range(first, min(first + step, numbers.stop))), rotations, dtype
        table = sphere_table(grid.nside, grid.order if grid.is_whole else "ring", method, *band)
        if not grid.is_whole:
            table = within(grid, table, sphere_table(grid.nside, "ring", "nearest", *band).sources)
        yield table._replace(first_target=first) if first else table
