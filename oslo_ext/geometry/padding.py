"""The tables that copy a signal into faces with their halo, and that carry a gradient back."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .grid import Grid
from .halo import halo_cells


class Add(NamedTuple):
    """No target stands twice, so that the order of atomic additions cannot matter."""

    targets: Tensor
    sources: Tensor
    shares: Tensor  # (count, 1): 1 or 0.5


class Copy(NamedTuple):
    """out = x[rows]; out[cleared] = 0; and for each add, out[targets] += shares * x[sources]."""

    rows: Tensor
    cleared: Tensor
    adds: list[Add]


def earlier_repeats(keys: np.ndarray) -> np.ndarray:
    """For each of these sorted keys, how many equal ones stand before it."""
    return np.arange(len(keys)) - np.searchsorted(keys, keys)


def padding_copy(grid: Grid, width: int, corners: str, adjoint: bool, device: torch.device) -> Copy:
    face, span = torch.arange(12)[:, None], torch.arange(-width, grid.nside + width)
    inside = span.clamp(0, grid.nside - 1)
    rows = grid.rows(face[..., None], inside, inside[:, None]).int().flatten(1)
    outside = (span != inside) | (span != inside)[:, None]
    y, x = outside.nonzero(as_tuple=True)
    halo = ((face * len(span) + y) * len(span) + x).flatten()
    first, second = (
        part.flatten() for part in halo_cells(grid, corners, face, span[x], span[y])[:2]
    )
    mixed, rows = first != second, rows.flatten()

    cells, read = torch.cat([halo, halo[mixed]]), torch.cat([first, second[mixed]])
    halved = torch.cat([mixed, mixed[mixed]])
    if adjoint:
        rows[halo] = -1
        (own,) = (rows >= 0).nonzero(as_tuple=True)
        rows = rows.new_empty(grid.npix).index_put_((rows[own],), own.int())
        kept = read >= 0
        targets, sources = read[kept], cells[kept]
    else:
        rows[halo] = first.masked_fill(mixed, -1).int()
        kept = halved & (read >= 0)
        targets, sources = cells[kept], read[kept]

    targets, order = targets.sort(stable=True)
    listed = Add(targets, sources[order], 1 - halved[kept][order, None].float() / 2)
    repeats = torch.from_numpy(earlier_repeats(targets.numpy()))
    adds = [Add(*(part[repeats == n].to(device) for part in listed)) for n in repeats.unique()]
    return Copy(rows.clamp(min=0).to(device), (rows < 0).nonzero()[:, 0].to(device), adds)
