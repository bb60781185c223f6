"""Tables of taps, as csrc/common/regrid.h reads them, and the kernels' passes over them."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from . import native

MAX_TAPS = 2**31 - 2048
LONG_ENTRY, MEDIUM_ENTRY = 128, 16  # taps above which a GPU gives an entry 32 threads, or 8


class Pass(IntEnum):
    MEAN, RESCALE, SUM, SPREAD = range(4)


class Table(NamedTuple):
    """TapTable's fields. There are `tables` of them end to end: 1, or one for each sample."""

    starts: Tensor | None
    sources: Tensor
    weights: Tensor
    targets: Tensor | None
    tables: int
    entries: int
    first_target: int = 0
    long_entries: int = 0
    medium_entries: int = 0

    def launch(
        self,
        step: Pass,
        out: Tensor,
        x: Tensor,
        flag: Tensor | None = None,
        guide: Tensor | None = None,
        rescaled: Tensor | None = None,
        *,
        least_weight: float = 0.0,
    ) -> None:
        extras = flag, guide, rescaled, least_weight
        native.launch("regrid", out, x, int(step), *self[:4], self[4:], *extras)

    def to(self, device: torch.device) -> "Table":
        return Table(*(item.to(device) if isinstance(item, Tensor) else item for item in self))  # type: ignore[arg-type]

    def lengths(self) -> Tensor:
        assert self.starts is not None
        return self.starts.diff()


def weight_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _starts(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()


def joined(parts: Iterable[tuple[Tensor, Tensor]], dtype: torch.dtype) -> Table:
    """One table from runs of (entries, width) sources and weights, less the taps with no weight."""
    lengths, sources, weights, taps = [], [], [], 0
    for part_sources, part_weights in parts:
        kept = part_weights.abs() > 1e-14
        lengths.append(kept.sum(1))
        taps += int(lengths[-1].sum())
        if taps > MAX_TAPS:
            raise ValueError(f"these grids need over {MAX_TAPS} weights: try a simpler method")
        sources.append(torch.from_numpy(part_sources.int().numpy()[kept.numpy()]))
        weights.append(torch.from_numpy(part_weights.to(dtype).numpy()[kept.numpy()]))
    starts = _starts(torch.cat(lengths))
    return Table(starts, torch.cat(sources), torch.cat(weights), None, 1, len(starts) - 1)


def normalised(table: Table) -> Table:
    """With each entry's weights scaled to sum to 1."""
    totals = torch.segment_reduce(table.weights, "sum", offsets=table.starts)
    return table._replace(weights=table.weights / totals.repeat_interleave(table.lengths()))


def transposed(table: Table, pixels: int) -> Table:
    """The table of the adjoint, for a source of `pixels` pixels. The host does not wait for it."""
    device, taps, entries = table.sources.device, len(table.sources), table.tables * pixels
    keys = table.sources
    if table.tables > 1:
        offsets = torch.arange(0, entries, pixels, dtype=torch.int32, device=device)
        keys = (keys.view(table.tables, -1) + offsets[:, None]).flatten()
    if table.starts is None:  # a tap with no weight must not pass on a NaN
        keys = keys.where(table.weights != 0, entries)
    keys, order = keys.sort(stable=True)
    if table.starts is None:
        sources = order.int() // (taps // (table.tables * table.entries)) % table.entries
    else:
        sources = torch.repeat_interleave(table.lengths(), output_size=taps)[order]
    sources = sources + table.first_target if table.targets is None else table.targets[sources]
    every = torch.arange(entries + 1, dtype=torch.int32, device=device)
    starts = torch.searchsorted(keys, every, out_int32=True)
    return Table(starts, sources, table.weights[order], None, table.tables, pixels)


def rearranged(table: Table, order: Tensor) -> Table:
    """The same map, with its entries in this order."""
    assert table.starts is not None
    lengths, taps = table.lengths()[order], len(table.sources)
    starts = _starts(lengths)
    moved = (table.starts[order] - starts[:-1]).repeat_interleave(lengths, output_size=taps)
    moved += torch.arange(taps, dtype=torch.int32, device=moved.device)
    targets = order.int() if table.targets is None else table.targets[order]
    return table._replace(
        starts=starts,
        sources=table.sources.index_select(0, moved),
        weights=table.weights.index_select(0, moved),
        targets=targets,
    )


def in_teams(table: Table) -> Table:
    """For a GPU: with the long entries first, then the medium ones, and otherwise as they were."""
    lengths = table.lengths()
    kind = (lengths <= LONG_ENTRY).int() + (lengths <= MEDIUM_ENTRY)
    if (kind.diff() < 0).any():
        table = rearranged(table, kind.argsort(stable=True))
    return table._replace(
        long_entries=int((kind == 0).sum()), medium_entries=int((kind == 1).sum())
    )
