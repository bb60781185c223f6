"""The weights between a latitude-longitude grid and pixels of the sphere.

Taps are two (pixels, width) tensors: sources and weights. A tap may have no weight.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from . import rings
from .latlon import LatLon
from .rings import RingPixels

Taps = tuple[Tensor, Tensor]

# Within this many rings of a pole, a ring bends too much to pass for straight between two pixels.
SHORT_RINGS = 32


def _lanczos_stretches(latlon: LatLon, nside: int, ring: Tensor) -> tuple[float, Tensor]:
    """How far the filter widens down and across, as in csrc/common/resample.h's ring_filter."""
    equator = 90 / nside / latlon.columns.step
    across = equator * nside / rings.quarter(nside, ring).double() / min(max(equator, 1), 4 / 3)
    return max(math.degrees(0.9 / nside) / latlon.rows.step, 1), across.clamp(min=1)


def _lanczos(distance: Tensor) -> Tensor:
    """The polynomial of csrc/common/resample.h, so that its kernels' adjoint is exact."""
    s = distance.square().clamp_(max=16)
    rest = s * -1.57951865e-10
    for term in 9.23422568e-09, -2.35303785e-07, 3.39238743e-06, -2.82777283e-05:
        rest.add_(term).mul_(s)
    rest += 1.08498066e-04
    for zero in 1, 4, 9, 16, 16:
        rest *= zero - s
    return rest


def _filter(method: str, position: Tensor, stretch: Tensor) -> Taps:
    """The cells around positions on one axis."""
    if method == "nearest":
        return (position + 0.5).floor().long()[:, None], torch.ones_like(position)[:, None]
    if method == "bilinear":
        first = position.floor()
        shares = torch.stack([first + 1 - position, position - first], 1)
        return first.long()[:, None] + torch.arange(2, device=first.device), shares
    steps = torch.arange(math.ceil(8 * stretch.max() - 1e-9), device=position.device)
    cells = (position - 4 * stretch).ceil()[:, None] + steps
    weights = _lanczos((cells - position[:, None]) / stretch[:, None])
    return cells.long(), weights / weights.sum(1, keepdim=True)


def interpolation(
    latlon: LatLon,
    nside: int,
    pixels: RingPixels,
    method: str,
    dtype: torch.dtype,
    mirror: bool = False,
) -> Taps:
    """The cells that pixels read. Pixels outside read none, or with `mirror` reflected ones."""
    ring, of_pixel = pixels.ring.unique_consecutive(return_inverse=True)
    lat = latlon.rows.sign * rings.latitude(nside, ring)
    lon = latlon.signed_longitude(rings.longitude(nside, pixels))
    down, across = _lanczos_stretches(latlon, nside, ring)
    rows, row_weights = _filter(method, latlon.rows.position(lat), torch.full_like(lat, down))
    columns, column_weights = _filter(method, latlon.columns.position(lon), across[of_pixel])
    if not mirror:
        row_weights *= latlon.rows.covers(lat)[:, None]
        column_weights *= latlon.columns.covers(lon)[:, None]
    weights = row_weights.to(dtype)[of_pixel, :, None] * column_weights.to(dtype)[:, None]
    return latlon.cells(rows[of_pixel], columns).flatten(1), weights.flatten(1)


def _cells_between(edges: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """(edges, intervals): those of the cells that each interval meets; the last one repeats."""
    first = (torch.searchsorted(edges, low, right=True) - 1).clamp(min=0)
    last = torch.searchsorted(edges, high).clamp(max=len(edges) - 1)
    steps = torch.arange(max(int((last - first).max()), 1) + 1, device=edges.device)
    return torch.minimum(first + steps[:, None], last)


def _mean_positive_parts(nodes: Tensor) -> Tensor:
    """The mean of max(f, 0) from each of these values of f to the next, where f is linear."""
    sizes = nodes.abs()
    parts = (nodes + sizes).div_(2)
    return (parts[:-1] + parts[1:]).square_().div_((sizes[:-1] + sizes[1:]).mul_(2).add_(1e-100))


def overlaps(latlon: LatLon, nside: int, pixels: RingPixels) -> Taps:
    """The exact areas that pixels share with cells, where a whole pixel has 2.

    The HEALPix projection keeps areas. With `t` counting rings and `u` counting half pixels from
    the middle of a quadrant, a pixel is the square |du| + |dt| <= 1, a parallel is a line of one
    `t`, and a meridian is straight within each half of a pixel.
    """
    count = rings.quarter(nside, pixels.ring)
    centre_t = (pixels.ring if latlon.rows.sign < 0 else 4 * nside - pixels.ring).double()
    row_edges = rings.ring_at(nside, -latlon.rows.edges())
    rows = _cells_between(row_edges, centre_t - 1, centre_t + 1)

    # Three turns of columns, each followed by a gap that is empty if the grid goes all round.
    height, width = latlon.shape
    column_edges = torch.cat([latlon.columns.edges() + turn for turn in (-360, 0, 360)])
    lon, half_pixel = latlon.signed_longitude(rings.longitude(nside, pixels)), 45 / count.double()
    columns = _cells_between(column_edges.cummax(0)[0], lon - half_pixel, lon + half_pixel)
    centre_u = latlon.columns.sign * (pixels.phase % (2 * count) - count).double()
    slope = (column_edges[columns] - (lon - centre_u * half_pixel)) / 45

    # Row edges by column edges by pixels: torch is fast only if the last dimension is long.
    west_of_edge = torch.zeros(len(rows) - 1, *columns.shape, dtype=torch.float64)
    from_centre = (row_edges[rows] - centre_t)[:, None]
    for dt in from_centre.clamp(-1, 0), from_centre.clamp(0, 1):
        du = (slope * rings.quarter(nside, centre_t + dt)).sub_(centre_u)
        for side in 1, -1:
            beyond = du + side * (1 - dt.abs())
            west_of_edge.addcmul_(_mean_positive_parts(beyond), dt.diff(dim=0), value=side)
    areas, columns = west_of_edge.diff(dim=1), columns[:-1].int() % (width + 1)
    areas.masked_fill_((areas < 1e-13) | (columns == width), 0)
    cells = rows[:-1, None].int().clamp(max=height - 1) * width + columns.clamp(max=width - 1)
    return cells.flatten(0, 1).T, areas.flatten(0, 1).T


def bands(latlon: LatLon, nside: int, counts: Tensor, method: str, taps: int) -> Iterator[range]:
    """Cuts pixels in RING order, of which each ring has `counts`, into runs of whole rings that
    have about `taps` taps, and whose pixels have about as many as each other."""
    down, across = _lanczos_stretches(latlon, nside, torch.arange(1, 4 * nside, device="cpu"))
    widths = {"lanczos": 64 * down * across, "conservative": (2 * down + 2) * (across + 3)}
    start, end, first_width = 0, 0, 1.0
    for count, width in zip(
        counts.tolist(), widths.get(method, torch.full_like(across, 4)).tolist(), strict=True
    ):
        if end > start and ((end - start) * width > taps or not 0.8 < width / first_width < 1.25):
            yield range(start, end)
            start = end
        if end == start:
            first_width = width
        end += count
    if end > start:
        yield range(start, end)


def polar_bilinear(nside: int, lon: Tensor, lat: Tensor) -> Taps:
    """Bilinear taps, as RING numbers, for points from a pole to ring min(SHORT_RINGS, nside).

    healpy follows the rings, and so errs in proportion to a field's slope: by 1% at nside 64.
    Here a short ring is the polygon through its pixels. The pole is the mean of the first ring.
    """
    last_ring, from_pole = min(SHORT_RINGS, nside), (90 - lat.abs()).deg2rad()

    def crossing(ring: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Where the points' meridians meet a ring: the colatitude, the pixel to the west, and how
        far it is to the next. Rings up to nside all start half a pixel from longitude 0."""
        along = lon / 90 * ring - 0.5
        west, half_side = along.floor(), math.pi / 4 / ring.double()
        off_centre, circle = (2 * (along - west) - 1) * half_side, rings.colatitude(nside, ring)
        side = (circle.tan() * half_side.cos() / off_centre.cos()).atan()
        share, is_short = (1 + off_centre.tan() / half_side.tan()) / 2, ring < last_ring
        return side.where(is_short, circle), west.long(), share.where(is_short, along - west)

    outer = (rings.ring_at(nside, lat.abs()).long() + 1).clamp(max=last_ring)
    outer = (outer + (from_pole > crossing(outer)[0])).clamp(max=last_ring)
    inner, at_pole = (outer - 1).clamp(min=1), outer == 1
    (near, inner_west, inner_share), (far, outer_west, outer_share) = map(crossing, (inner, outer))
    near = near.masked_fill(at_pole, 0)
    outwards = ((from_pole - near) / (far - near)).clamp(0, 1)
    of_pole = (1 - outwards) * at_pole / 4
    sources, weights = [], []
    for ring, west, share, weight in (
        (inner, inner_west + 2 * at_pole, inner_share, (1 - outwards) * ~at_pole),
        (outer, outer_west, outer_share, outwards),
    ):
        first = rings.first_number(nside, ring.where(lat > 0, 4 * nside - ring))
        sources += [first + west % (4 * ring), first + (west + 1) % (4 * ring)]
        weights += [weight * (1 - share) + of_pole, weight * share + of_pole]
    return torch.stack(sources, 1), torch.stack(weights, 1).clamp(min=0)
