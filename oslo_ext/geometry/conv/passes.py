"""Builds the index tables that kernels follow. csrc/common/conv.h defines a pass."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..faces import Places
from ..grid import Grid
from ..halo import halo_cells
from ..padding import earlier_repeats
from .stencils import Stencil
from .terms import Terms
from .tiles import LINE, PIXEL, TILE, TILE_HEIGHT, TILE_WIDTH, Block

MAX_PLANE_PAIRS, MAX_TAPS = 32, 127
# Bounds the int64 temporaries. This many blocks of any shape fill a whole number of tiles.
_BLOCKS_AT_ONCE = {"cpu": 512, "cuda": 65536}
_PLANE_COST = 4.5  # gathering a source plane takes an H100 about as long as this many taps
_LEAST_GAIN = 1.15  # another shape of block is tried only if it could be this much faster
_CPU_SQUARE = 4  # the CPU's kernels skip the empty squares of this size in a tile


class Pass(NamedTuple):
    sources: Tensor  # int32 (tiles, source planes, TILE_HEIGHT + 2, TILE_WIDTH + 2)
    targets: Tensor  # int32 (tiles, target planes, TILE_HEIGHT, TILE_WIDTH)
    taps: np.ndarray  # (target planes, source planes, 3, 3)
    means: Tensor | None = None  # int32 (count, 2)


class _Means:
    """Numbers the means of two rows that a pass reads, after the rows of its source."""

    def __init__(self, source: Grid) -> None:
        self._first = source.npix
        self._numbers: dict[tuple[int, int], int] = {}

    def rows(self, first: Tensor, second: Tensor) -> Tensor:
        mixed = first != second
        pairs = zip(first[mixed].tolist(), second[mixed].tolist(), strict=True)
        numbers = [self._numbers.setdefault(pair, len(self._numbers)) for pair in pairs]
        return first.masked_scatter(mixed, self._first + first.new_tensor(numbers))

    def table(self, device: torch.device) -> Tensor | None:
        if not self._numbers:
            return None
        return torch.tensor(list(self._numbers), dtype=torch.int32, device=device)


def bands(stencil: Stencil) -> list[slice]:
    """Splits the rows of a weight so that a pass can hold each part. Most windows need no split."""

    def fits(band: slice) -> bool:
        terms = Terms.of(stencil, band)
        pairs = (way.planes(*TILE.reach).taps.size // 9 for way in (terms, terms.reversed()))
        return len(terms.terms) <= MAX_TAPS and max(pairs) <= MAX_PLANE_PAIRS

    rows = stencil.window[0]
    for height in (rows, 6, 3, 1):
        parts = [slice(top, top + height) for top in range(0, rows, height)]
        if all(map(fits, parts)):
            return parts
    raise ValueError(f"kernel_size={stencil.size} is too large: chain smaller layers")


def conv_passes(
    stencil: Stencil,
    band: slice,
    source: Grid,
    target: Grid,
    adjoint: bool,
    device: torch.device,
    whole_tiles: bool,
) -> list[Pass]:
    """The passes that carry a signal from `source` to `target`, or with `adjoint` back.

    `whole_tiles` is for kernels that compute a tile's empty cells too, as a GPU's do.
    """
    forward = Terms.of(stencil, band)
    terms, read, written = (
        (forward.reversed(), target, source) if adjoint else (forward, source, target)
    )
    if terms.is_local:
        return [_local_pass(terms, read, written, device)]
    coarse = read if terms.source_scale == 1 else written
    block, origins = _choose_block(terms, coarse, device, whole_tiles)
    first = _tiled_pass(terms, stencil.corners, read, written, block, origins, adjoint)
    if not adjoint:
        return [first]
    return [first, *_seam_passes(forward, stencil, source, target, device)]


def children_table(coarse: Grid, fine: Grid, device: torch.device) -> Tensor:
    """int32 (coarse.npix, 4): the row of each child in `fine`, or -1."""
    if fine.is_whole and fine.order == "nested":
        return torch.arange(fine.npix, dtype=torch.int32, device=device).view(-1, 4)
    child = torch.arange(4, device=device)

    def children(face: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return fine.rows(face, 2 * x + child % 2, 2 * y + child // 2)

    return _table_for(coarse, children, 4, device)


def parents_in_line(children: Tensor, fine: Grid) -> int:
    """`line` of csrc/common/hierarchy.h for a `children_table`, or 0 if it has no such pattern."""
    if fine.is_whole:
        return {
            "nested": 1,
            "xy": fine.nside // 2,
        }.get(fine.order, 0)
    line = int(children[0, 2]) // 2
    if line < 1 or len(children) % line or 4 * len(children) != fine.npix:
        return 0
    rows = torch.arange(fine.npix, dtype=torch.int32, device=children.device)
    return line * children.equal(rows.view(-1, 2, line, 2).transpose(1, 2).reshape(-1, 4))


def reorder_table(source: Grid, target: Grid, device: torch.device) -> Tensor:
    """int32 (target.npix,): the row in `source` of each of `target`'s pixels."""
    return _table_for(target, source.rows, 1, device)[:, 0]


def _table_for(
    grid: Grid, rows: Callable[[Tensor, Tensor, Tensor], Tensor], width: int, device: torch.device
) -> Tensor:
    """int32 (grid.npix, width): `rows` at each pixel's place."""
    if not grid.is_whole:
        return rows(*(part.to(device)[:, None] for part in grid.places())).int()
    # Numbering the places of a face is far quicker than finding the places of its numbers.
    table = torch.empty(grid.npix, width, dtype=torch.int32, device=device)
    span = torch.arange(grid.nside, device=device)[:, None]
    for face in torch.arange(12, device=device):
        place = face, span, span[:, None]
        table[grid.rows(*place)[..., 0]] = rows(*place).int()
    return table


def _choose_block(
    terms: Terms, grid: Grid, device: torch.device, whole_tiles: bool
) -> tuple[Block, Places]:
    """The block that should be quickest, and the origins of those that cover `grid`."""
    side = -(-grid.nside // terms.step)
    heights = [side] if grid.is_whole else [16, 8]
    stacked = [Block(TILE_WIDTH, height) for height in heights if height > 1]
    planes = {b: len(terms.planes(*b.reach).centres) for b in (TILE, *stacked, LINE, PIXEL)}
    usable = [
        block
        for block, count in planes.items()
        if block.height > 1 or (terms.target_scale == 1 and count <= MAX_PLANE_PAIRS)
    ]
    if not whole_tiles:
        block = PIXEL if PIXEL in usable and side < _CPU_SQUARE else TILE
        return block, block.origins(grid, terms.step, device)
    least = float("inf")
    for block in usable:
        per_tile = len(terms.terms) + _PLANE_COST * planes[block]
        if _LEAST_GAIN * PIXEL.tiles_for(grid.npix) * per_tile < least:
            origins = block.origins(grid, terms.step, device)
            if (cost := block.tiles_for(len(origins[0])) * per_tile) < least:
                least, best = cost, (block, origins)
    return best


def _listed_pass(sources: Tensor, targets: Tensor, taps: np.ndarray) -> Pass:
    """From two int32 (planes, count) lists of rows, for taps at the window's centre alone."""

    def tiles(rows: Tensor) -> Tensor:
        return torch.stack([PIXEL.tiled(plane[:, None, None]) for plane in rows], 1)

    return Pass(pad(tiles(sources), (1, 1, 1, 1), value=-1), tiles(targets), taps)


def _local_pass(terms: Terms, source: Grid, target: Grid, device: torch.device) -> Pass:
    """With no neighbours to read, tiles can follow the order of memory."""
    coarse = source if terms.source_scale == 1 else target
    centres, taps = terms.planes(*PIXEL.reach)

    def rows(grid: Grid, scale: int) -> Tensor:
        if scale == 2:
            return children_table(coarse, grid, device).T
        return torch.arange(grid.npix, dtype=torch.int32, device=device)[None]

    sources = rows(source, terms.source_scale)[[dx + 2 * dy for dx, dy in centres]]
    return _listed_pass(sources, rows(target, terms.target_scale), taps)


def _tiled_pass(
    terms: Terms,
    corners: str,
    source: Grid,
    target: Grid,
    block: Block,
    origins: Places,
    adjoint: bool,
) -> Pass:
    centres, taps = terms.planes(*block.reach)
    device, means, step = origins[0].device, _Means(source), terms.step

    def table(
        grid: Grid, scale: int, offset: tuple[int, int], some: Places, reach: tuple[int, int]
    ) -> Tensor:
        """The rows at `offset` from each pixel of these blocks, and from `reach` cells around."""
        face, x, y = (part[:, None, None] for part in some)
        x = x + step * torch.arange(-reach[0], block.width + reach[0], device=device)
        y = y + step * torch.arange(-reach[1], block.height + reach[1], device=device)[:, None]
        x, y, last = x * scale + offset[0], y * scale + offset[1], grid.nside - 1
        rows = grid.rows(face, x.clamp(0, last), y.clamp(0, last)).int()

        off_x, off_y = (x < 0) | (x > last), (y < 0) | (y > last)
        (edge,) = (off_x.any(2) | off_y.any(1))[:, 0].nonzero(as_tuple=True)
        index, row, column = (off_x[edge] | off_y[edge]).nonzero(as_tuple=True)
        index = edge[index]
        x, y = x[index, 0, column], y[index, row, 0]
        # Where a block overhangs its face, some cells would only reach outputs that do not exist.
        end_x, end_y = (grid.nside + scale * step * far for far in reach)
        unwanted = (x - offset[0] >= end_x) | (y - offset[1] >= end_y)
        *pair, one_way = halo_cells(grid, corners, face[index, 0, 0], x, y)
        if adjoint:
            unwanted |= one_way
        rows[index, row, column] = means.rows(*(r.masked_fill(unwanted, -1) for r in pair)).int()
        return block.tiled(rows)

    count = block.tiles_for(len(origins[0]))
    shape = count, len(centres), TILE_HEIGHT + 2, TILE_WIDTH + 2
    sources = torch.empty(shape, dtype=torch.int32, device=device)
    targets = sources.new_empty(count, len(taps), TILE_HEIGHT, TILE_WIDTH)
    left, top = (1 - far for far in block.reach)
    written = sources[:, :, top : TILE_HEIGHT + 2 - top, left : TILE_WIDTH + 2 - left]
    overhangs = source.nside % (step * TILE_HEIGHT) > 0
    same_cells = block == TILE and source == target and centres == [(0, 0)] and not overhangs
    at_once = _BLOCKS_AT_ONCE[device.type]
    for start in range(0, len(origins[0]), at_once):
        face, x, y = (part[start : start + at_once] for part in origins)
        some, first = (face, x, y), start // at_once * block.tiles_for(at_once)
        tiles = slice(first, first + block.tiles_for(len(face)))
        for plane, centre in enumerate(centres):
            written[tiles, plane] = table(source, terms.source_scale, centre, some, block.reach)
        if same_cells:
            targets[tiles] = sources[tiles, :, 1:-1, 1:-1]
            continue
        for child in range(len(taps)):
            offset = child % 2, child // 2
            targets[tiles, child] = table(target, terms.target_scale, offset, some, (0, 0))

    # Cells that no tap reads are left out, which spares kernels their loads.
    unread = torch.ones(shape[1:], dtype=torch.bool)
    for plane, row, column in np.argwhere((taps >= 0).any(0)):
        unread[plane, row : row + TILE_HEIGHT, column : column + TILE_WIDTH] = False
    if unread.any():
        sources.masked_fill_(unread.to(device), -1)
    return Pass(sources, targets, taps, means.table(device))


def _one_way_reads(
    terms: Terms, stencil: Stencil, source: Grid, target: Grid, halves: _Means
) -> np.ndarray:
    """(source row, tap, target row) of each read of a `one_way` cell, sorted. Where the cell is a
    mean, the target row is one of `halves`."""
    scale, nside = terms.source_scale, source.nside // terms.source_scale
    along = torch.arange(nside)
    ends = along[torch.minimum(along, nside - 1 - along) * scale < stencil.halo, None]
    border = torch.cat([ends * nside + along, along * nside + ends]).unique()
    places = torch.broadcast_tensors(torch.arange(12)[:, None], border % nside, border // nside)
    there = (source if scale == 1 else target).rows(*places) >= 0
    face, x, y = (part[there] for part in places)
    reads = []
    for child, dx, dy, tap in terms.terms:
        at_x, at_y = scale * x + dx, scale * y + dy
        off = (torch.minimum(at_x, at_y) < 0) | (torch.maximum(at_x, at_y) >= source.nside)
        first, second, one_way = halo_cells(
            source, stencil.corners, face[off], at_x[off], at_y[off]
        )
        to_x, to_y = (terms.target_scale * part[off] for part in (x, y))
        written = target.rows(face[off], to_x + child % 2, to_y + child // 2).long()
        mean, one_way = first != second, one_way & (written >= 0)
        written = halves.rows(written, written.masked_fill(mean & one_way, -1))
        for read, kept in (first, one_way), (second, one_way & mean):
            reads.append(torch.stack([read, read * 0 + tap, written])[:, kept & (read >= 0)])
    listed = torch.cat(reads, 1).numpy()
    return listed[:, np.lexsort(listed[::-1])]


def _seam_passes(
    terms: Terms, stencil: Stencil, source: Grid, target: Grid, device: torch.device
) -> list[Pass]:
    """Each plane holds one tap, at the window's centre. A pixel that several others read through
    the same tap takes one plane for each of them, so that nothing needs atomics."""
    halves, count = _Means(target), len(terms.terms)
    read, tap, written = _one_way_reads(terms, stencil, source, target, halves)
    if len(read) == 0:
        return []
    repeat = earlier_repeats(read * count + tap)
    planes, plane = np.unique(repeat * count + tap, return_inverse=True)
    rows, slot = np.unique(read, return_inverse=True)
    table = np.full((1 + len(planes), len(rows)), -1, np.int32)
    table[0], table[1 + plane, slot] = rows, written

    passes = []
    for start in range(0, len(planes), MAX_PLANE_PAIRS):
        some = planes[start : start + MAX_PLANE_PAIRS]
        part = table[[0, *range(1 + start, 1 + start + len(some))]]
        part = part[:, (part[1:] >= 0).any(0)]
        part = part[:, np.lexsort(part[1:] >= 0)]  # by planes used: kernels skip empty runs
        taps = np.full((1, len(some), 3, 3), -1)
        taps[0, :, 1, 1] = some % count
        listed = torch.from_numpy(part).to(device)
        means = halves.table(device) if part[1:].max() >= target.npix else None
        passes.append(_listed_pass(listed[1:], listed[:1], taps)._replace(means=means))
    return passes
