"""Builds the tables of the depthwise kernels, which csrc/common/depthwise.h defines.

A tile takes every `step`-th pixel of a face along each axis, so that a dilated window is a dense
one on its cells. Columns and rows are the weight's: x and y, unless the stencil is mirrored.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ..faces import Places
from ..grid import Grid
from ..halo import halo_cells
from .stencils import Stencil

TILE_WIDTH = 8
_CELLS_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}  # bounds the int64 temporaries


class DepthwisePass(NamedTuple):
    sources: Tensor  # int32 (tiles, halo height, halo width)
    targets: Tensor  # int32 (tiles, height, TILE_WIDTH)
    means: Tensor  # int32 (count, 2)
    stride: int  # between the windows of adjacent targets, in cells


class Seams(NamedTuple):
    rows: Tensor  # int32 (count,)
    starts: Tensor  # int32 (count + 1,)
    terms: Tensor  # int32 (terms, 2): the row to read, and tap | halves << 16


def depthwise_pass(
    stencil: Stencil, source: Grid, target: Grid, adjoint: bool, device: torch.device
) -> DepthwisePass:
    """From `source` to `target`, or back. For stride 2 the adjoint puts empty cells between its
    input's pixels, so that it always has stride 1."""
    read, written = (target, source) if adjoint else (source, target)
    span = stencil.dilation * (stencil.size - 1)
    if adjoint:
        scale, spread, first = 1, stencil.stride, stencil.halo - span
    else:
        scale, spread, first = stencil.stride, 1, -stencil.halo
    shared = math.gcd(scale, stencil.dilation)
    step, stride = stencil.dilation // shared, scale // shared
    height = _tile_height(-(-written.nside // step), stride)
    origins = _tile_origins(written, stencil.mirrored, step, height, device)

    def cells(corner: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
        """Along one axis: where the cells lie in `read`, and which of them count."""
        count = (outputs - 1) * stride + stencil.size
        at = corner * scale + first + stencil.dilation * torch.arange(count, device=device)
        return at // spread, (at % spread == 0) & (at <= (written.nside - 1) * scale + first + span)

    def outputs(corner: Tensor, count: int) -> tuple[Tensor, Tensor]:
        at = corner + step * torch.arange(count, device=device)
        return at, at < written.nside

    sources, targets = [], []
    means = torch.empty(0, 2, dtype=torch.int32, device=device)
    at_once = max(_CELLS_AT_ONCE[device.type] // (height * stride + stencil.size) ** 2, 1)
    for some in torch.stack(origins)[..., None].split(at_once, 1):
        face, left, top = some
        wanted = face, outputs(left, TILE_WIDTH), outputs(top, height)
        targets.append(_block_rows(written, stencil, *wanted, adjoint, 0)[0])
        wanted = face, cells(left, TILE_WIDTH), cells(top, height)
        rows, pairs = _block_rows(read, stencil, *wanted, adjoint, read.npix + len(means))
        sources.append(rows)
        means = torch.cat([means, pairs])
    return DepthwisePass(torch.cat(sources), torch.cat(targets), means, stride)


def _tile_height(side: int, stride: int) -> int:
    """Taller tiles read fewer cells twice. At stride 2 their halos would crowd a GPU's memory."""
    if side <= 4:
        return 4
    return 16 if stride == 1 and -side % 16 < 8 else 8


def _mirrored(nside: int, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """From (x, y) to a mirrored stencil's (column, row), and back."""
    return nside - 1 - second, nside - 1 - first


def _tile_origins(
    grid: Grid, mirrored: bool, step: int, height: int, device: torch.device
) -> Places:
    """The face, first column and first row of each tile that has a pixel."""
    wide, high, phases = step * TILE_WIDTH, step * height, min(step, grid.nside)
    shape = 12, -(-grid.nside // high), -(-grid.nside // wide), phases, phases
    if grid.is_whole:
        tiles = torch.arange(math.prod(shape), device=device)
    else:
        face, x, y = grid.places()
        x, y = _mirrored(grid.nside, x, y) if mirrored else (x, y)
        tiles = (face * shape[1] + y // high) * shape[2] + x // wide
        tiles = (tiles * phases + y % step) * phases + x % step
        tiles = tiles.unique_consecutive().unique().to(device)
    face, down, across, row, column = torch.unravel_index(tiles, shape)
    return face, across * wide + column, down * high + row


def _block_rows(
    grid: Grid,
    stencil: Stencil,
    face: Tensor,
    columns: tuple[Tensor, Tensor],
    rows: tuple[Tensor, Tensor],
    two_way_only: bool,
    first_mean: int,
) -> tuple[Tensor, Tensor]:
    """The source numbers of each tile's rows by its columns, and the means that they name. An axis
    is its coordinates, and which of them count."""
    x, y, last = columns[0][:, None, :], rows[0][:, :, None], grid.nside - 1
    x, y = _mirrored(grid.nside, x, y) if stencil.mirrored else (x, y)
    face, counts = face[..., None], columns[1][:, None, :] & rows[1][:, :, None]
    table = grid.rows(face, x.clamp(0, last), y.clamp(0, last)).int().masked_fill(~counts, -1)
    outside = (((x < 0) | (x > last) | (y < 0) | (y > last)) & counts).nonzero(as_tuple=True)
    place = (part.expand_as(table)[outside] for part in (face, x, y))
    first, second, one_way = halo_cells(grid, stencil.corners, *place)
    if two_way_only:
        first = second = first.where(~one_way, -1)
    is_mean = first != second
    table[outside] = first.where(~is_mean, first_mean - 1 + is_mean.cumsum(0)).int()
    return table.contiguous(), torch.stack([first, second], 1)[is_mean].int()


def short_windows(
    stencil: Stencil, source: Grid, target: Grid, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The rows of `target` whose windows have some pixels but not all, and how many they have."""
    sources, targets, _, stride = depthwise_pass(stencil, source, target, False, device)
    counts = avg_pool2d((sources >= 0).float(), stencil.size, stride, divisor_override=1)
    short = (targets >= 0) & (counts > 0) & (counts < stencil.size**2)
    return targets[short].long(), counts[short]


def adjoint_seams(stencil: Stencil, source: Grid, target: Grid, device: torch.device) -> Seams:
    """The terms that the adjoint's pass lacks: the reads of cells that are `one_way`."""
    n, halo = source.nside, stencil.halo
    whole = torch.arange(-halo, n + halo, device=device)
    inner, outer = whole[halo : halo + n], whole[(whole < 0) | (whole >= n)]
    ring = torch.cat([torch.cartesian_prod(whole, outer), torch.cartesian_prod(outer, inner)])
    face, x, y = torch.broadcast_tensors(torch.arange(12, device=device)[:, None], *ring.T)
    first, second, one_way = halo_cells(source, stencil.corners, face, x, y)
    # A mean stands twice, once for each of its rows.
    is_mean = first != second
    kept = torch.stack([one_way & (first >= 0), one_way & (second >= 0) & is_mean])
    read = torch.stack([first, second])[kept]
    face, x, y, halves = (part.expand_as(kept)[kept] for part in (face, x, y, 2 - is_mean.long()))

    dx, dy = torch.tensor(stencil.offsets, device=device).T
    x, y = x[:, None] - dx, y[:, None] - dy
    on_output = (x >= 0) & (x < n) & (x % stencil.stride == 0)
    on_output &= (y >= 0) & (y < n) & (y % stencil.stride == 0)
    cell, tap = on_output.nonzero(as_tuple=True)
    written = target.rows(face[cell], *(part[cell, tap] // stencil.stride for part in (x, y)))
    cell, tap, written = (part[written >= 0] for part in (cell, tap, written.long()))

    # Rows with similar numbers of terms go together, since a GPU's warp waits for its longest.
    rows, slot, counts = read[cell].unique(return_inverse=True, return_counts=True)
    counts, order = counts.sort(descending=True, stable=True)
    terms = torch.stack([written, tap | halves[cell] << 16], 1)
    terms = terms[order.argsort()[slot].argsort(stable=True)]
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    return Seams(rows[order].int(), starts.int(), terms.int())
