"""Builds the index tables that kernels follow. csrc/common/conv.h defines a pass."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .faces import Places, locate
from .grid import Grid
from .stencils import Stencil

TILE_WIDTH, TILE_HEIGHT = 8, 32
MAX_PLANE_PAIRS = 32
_TILES_AT_ONCE = {"cpu": 512, "cuda": 65536}  # bounds the int64 temporaries


class Pass(NamedTuple):
    sources: Tensor  # int32 (tiles, source planes, TILE_HEIGHT + 2, TILE_WIDTH + 2)
    targets: Tensor  # int32 (tiles, target planes, TILE_HEIGHT, TILE_WIDTH)
    taps: np.ndarray  # int8 (target planes, source planes, 3, 3)


def forward_plan(stencil: Stencil, source: Grid, target: Grid, device: torch.device) -> list[Pass]:
    if stencil.is_local:
        return [_local_pass(stencil, source, target, device)]
    return [_tiled_pass(stencil, source, target, device, across_turns=True)]


def adjoint_plan(stencil: Stencil, source: Grid, target: Grid, device: torch.device) -> list[Pass]:
    """The passes that carry a signal on `target` back to `source`."""
    if stencil.is_local:
        return [_local_pass(stencil.reversed(), target, source, device)]
    inner = _tiled_pass(stencil.reversed(), target, source, device, across_turns=False)
    return [inner, *_seam_passes(stencil, source, target, device)]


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
        return {"nested": 1, "xy": fine.nside // 2, "ring": 0}[fine.order]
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


def _tile_origins(grid: Grid, device: torch.device) -> Places:
    across, down = -(-grid.nside // TILE_WIDTH), -(-grid.nside // TILE_HEIGHT)
    if grid.is_whole:
        tiles = torch.arange(12 * down * across, device=device)
    else:
        face, x, y = grid.places()
        tiles = (face * down + y // TILE_HEIGHT) * across + x // TILE_WIDTH
        tiles = tiles.unique_consecutive().unique().to(device)
    face, x, y = tiles // (down * across), tiles % across, tiles // across % down
    return face, x * TILE_WIDTH, y * TILE_HEIGHT


def _rows_beyond(grid: Grid, face: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """`grid.rows` for coordinates that may leave the face, and whether the frame turns."""
    (face, x, y), turned = locate(grid.nside, face, x, y)
    return grid.rows(face.clamp(min=0), x, y).where(face >= 0, -1), turned


def _window_rows(
    grid: Grid, scale: int, child: int, origins: Places, halo: int, across_turns: bool
) -> Tensor:
    """The rows of one child of each pixel in these tiles and `halo` cells around them."""
    face, x, y = (part[:, None, None] for part in origins)
    x = x + torch.arange(-halo, TILE_WIDTH + halo, device=x.device)
    y = y + torch.arange(-halo, TILE_HEIGHT + halo, device=x.device)[:, None]
    x, y, last = x * scale + child % 2, y * scale + child // 2, grid.nside - 1
    rows = grid.rows(face, x.clamp(0, last), y.clamp(0, last)).int()

    off_x, off_y = (x < 0) | (x > last), (y < 0) | (y > last)
    (edge,) = (off_x.any(2) | off_y.any(1))[:, 0].nonzero(as_tuple=True)
    tile, row, column = (off_x[edge] | off_y[edge]).nonzero(as_tuple=True)
    tile = edge[tile]
    x, y = x[tile, 0, column], y[tile, row, 0]
    beyond, turned = _rows_beyond(grid, face[tile, 0, 0], x, y)
    wanted = (torch.maximum(x, y) <= last + halo * scale) & (~turned | across_turns)
    rows[tile, row, column] = beyond.where(wanted, -1).int()
    return rows


def _taps(stencil: Stencil) -> np.ndarray:
    sources = 1 + max(term.source for term in stencil.terms)
    taps = np.full((stencil.target_scale**2, sources, 3, 3), -1, np.int8)
    for term in stencil.terms:
        taps[term.target, term.source, 1 + term.dy, 1 + term.dx] = term.tap
    return taps


def _listed_pass(sources: Tensor, targets: Tensor, taps: np.ndarray) -> Pass:
    """From two int32 (planes, count) lists of rows, for taps at the window's centre alone."""

    def tiles(rows: Tensor) -> Tensor:
        rows = pad(rows, (0, -rows.shape[1] % (TILE_HEIGHT * TILE_WIDTH)), value=-1)
        return rows.unflatten(1, (-1, TILE_HEIGHT, TILE_WIDTH)).swapaxes(0, 1).contiguous()

    return Pass(pad(tiles(sources), (1, 1, 1, 1), value=-1), tiles(targets), taps)


def _local_pass(stencil: Stencil, source: Grid, target: Grid, device: torch.device) -> Pass:
    """With no neighbours to read, tiles can follow the order of memory."""
    coarse, taps = source if stencil.source_scale == 1 else target, _taps(stencil)

    def rows(grid: Grid, scale: int) -> Tensor:
        if scale == 2:
            return children_table(coarse, grid, device).T
        return torch.arange(grid.npix, dtype=torch.int32, device=device)[None]

    sources = rows(source, stencil.source_scale)[: taps.shape[1]]
    return _listed_pass(sources, rows(target, stencil.target_scale), taps)


def _tiled_pass(
    stencil: Stencil, source: Grid, target: Grid, device: torch.device, across_turns: bool
) -> Pass:
    taps = _taps(stencil)
    # Cells that no tap reads are left out, which spares kernels their loads.
    unread = torch.ones(taps.shape[1], TILE_HEIGHT + 2, TILE_WIDTH + 2, dtype=torch.bool)
    for term in stencil.terms:
        top, left = 1 + term.dy, 1 + term.dx
        unread[term.source, top : top + TILE_HEIGHT, left : left + TILE_WIDTH] = False

    origins = _tile_origins(source if stencil.source_scale == 1 else target, device)
    count, step = len(origins[0]), _TILES_AT_ONCE[device.type]
    sources = torch.empty(count, *unread.shape, dtype=torch.int32, device=device)
    targets = sources.new_empty(count, len(taps), TILE_HEIGHT, TILE_WIDTH)
    same_tiles = source == target and source.nside % TILE_HEIGHT == 0  # none overhangs its face
    for start in range(0, count, step):
        some = slice(start, start + step)
        tiles = (origins[0][some], origins[1][some], origins[2][some])
        for child in range(sources.shape[1]):
            rows = _window_rows(source, stencil.source_scale, child, tiles, 1, across_turns)
            sources[some, child] = rows
        if same_tiles:
            targets[some] = sources[some, :, 1:-1, 1:-1]
            continue
        for child in range(targets.shape[1]):
            targets[some, child] = _window_rows(
                target, stencil.target_scale, child, tiles, 0, False
            )
    if unread.any():
        sources.masked_fill_(unread.to(device), -1)
    return Pass(sources, targets, taps)


def _turned_reads(stencil: Stencil, source: Grid, target: Grid) -> np.ndarray:
    """(source row, tap, target row) of each read across a polar seam, sorted."""
    nside = source.nside // stencil.source_scale
    along, ends = torch.arange(nside), torch.tensor([0, nside - 1])[:, None]
    border = torch.cat([ends * nside + along, along * nside + ends]).unique()
    face, x, y = torch.arange(12)[:, None, None], border % nside, border // nside
    to, of, dx, dy, tap = torch.tensor(stencil.terms).T[:, :, None]
    scale = stencil.target_scale
    written = target.rows(face, x * scale + to % 2, y * scale + to // 2).long()
    scale = stencil.source_scale
    read, turned = _rows_beyond(source, face, (x + dx) * scale + of % 2, (y + dy) * scale + of // 2)
    kept = turned & (read >= 0) & (written >= 0)
    reads = torch.stack([read[kept].long(), tap.expand_as(kept)[kept], written[kept]]).numpy()
    return reads[:, np.lexsort(reads[::-1])]


def _seam_passes(stencil: Stencil, source: Grid, target: Grid, device: torch.device) -> list[Pass]:
    """Each plane holds one tap, at the window's centre. A pixel that several others read through
    the same tap takes one plane for each of them, so that nothing needs atomics."""
    read, tap, written = _turned_reads(stencil, source, target)
    if len(read) == 0:
        return []
    pair = read * len(stencil.terms) + tap
    repeat = np.arange(len(pair)) - np.searchsorted(pair, pair)
    planes, plane = np.unique(repeat * len(stencil.terms) + tap, return_inverse=True)
    rows, slot = np.unique(read, return_inverse=True)
    table = np.full((1 + len(planes), len(rows)), -1, np.int32)
    table[0], table[1 + plane, slot] = rows, written

    passes = []
    for start in range(0, len(planes), MAX_PLANE_PAIRS):
        some = planes[start : start + MAX_PLANE_PAIRS]
        part = table[[0, *range(1 + start, 1 + start + len(some))]]
        part = part[:, (part[1:] >= 0).any(0)]
        part = part[:, np.lexsort(part[1:] >= 0)]  # like pixels together: kernels skip empty runs
        taps = np.full((1, len(some), 3, 3), -1, np.int8)
        taps[0, :, 1, 1] = some % len(stencil.terms)
        listed = torch.from_numpy(part).to(device)
        passes.append(_listed_pass(listed[1:], listed[:1], taps))
    return passes
