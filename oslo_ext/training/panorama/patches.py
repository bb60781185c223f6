"""Batches of patches, cut from a pool of spheres that is renewed as training goes on."""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ...data.draws import constant
from ...geometry.grid import Grid
from .pairs import CLEAN

_DETAIL_BIAS = 1.8  # above 1, detailed patches are drawn more often than sky


def _places(kind: str, nside: int, size: int) -> list[tuple[int, range, range]]:
    """Of blocks of one shape: the same pixels are neighbours in each, whatever `nside` is."""
    spans = [range(start, start + size) for start in range(0, nside - size + 1, size)]
    if kind == "inner":
        return list(product(range(12), spans, spans))
    low, high = (range(edge - size // 2, edge + size // 2) for edge in (0, nside))
    hemisphere, feature = kind.split()
    faces, seam, away = (
        (range(4), high, low) if hemisphere == "north" else (range(8, 12), low, high)
    )
    along = {"seam": spans, "pole": [seam], "corner": [away]}[feature]
    return list(product(faces, [seam], along))


def _rows(nside: int, places: list[tuple[int, range, range]]) -> Tensor:
    return torch.stack([Grid.block(nside, *place).pixels for place in places])


class PatchLayout:
    """One sample: separate patches that share a Grid, so that one plan and one graph serve all.

    With `seams`, a third of its patches lie across the seams, poles and three-face corners at which
    the faces' frames turn. Without, it is a single patch inside a face.
    """

    def __init__(self, nside: int, size: int, seams: bool, device: torch.device) -> None:
        if size % 16 or not 0 < size <= nside:
            raise ValueError(f"a patch must be a multiple of 16 up to nside {nside}, not {size}")
        turning = [" ".join(p) for p in product(("north", "south"), ("seam", "pole", "corner"))]
        self.counts = {"inner": 12, **dict.fromkeys(turning, 1)} if seams else {"inner": 1}
        self.rows = {
            kind: _rows(nside, _places(kind, nside, size)).to(device) for kind in self.counts
        }
        # On a sphere five patches wide, the middle of each face and of each seam touches no other.
        middles = {"inner": range(12, 300, 25), "north seam": [2], "south seam": [2]}
        placed = [
            Grid.block(5 * size, *_places(kind, 5 * size, size)[index]).pixels
            for kind, count in self.counts.items()
            for index in middles.get(kind, [0])[:count]
        ]
        self.grid = Grid(5 * size, "xy", torch.cat(placed))

    def patch_means(self, values: Tensor) -> Tensor:
        """(batch, patches) from (batch, pixels)."""
        sizes = [count * self.rows[kind].shape[1] for kind, count in self.counts.items()]
        parts = zip(values.split(sizes, 1), self.counts.values(), strict=True)
        return torch.cat([part.unflatten(1, (count, -1)).mean(2) for part, count in parts], 1)


class PatchPool:
    """`pool(step)` is a (batch, pixels, channels) that depends on the step's number alone.

    Args:
        sphere: `sphere(n)` is the n-th pair of an endless sequence.
        renew_every: steps after which the next sphere replaces the oldest of the `size` held.
    """

    def __init__(
        self,
        sphere: Callable[[int], Tensor],
        layout: PatchLayout,
        batch: int,
        size: int,
        renew_every: int,
        seed: int,
    ) -> None:
        self._sphere, self._layout, self._batch = sphere, layout, batch
        self._renew_every, self._seed = renew_every, seed
        self._held = [-1] * size
        self._spheres = torch.empty(0)
        inner = layout.rows["inner"]
        self._by_detail = inner.new_empty(size, len(inner))  # each sphere's, most detailed first

    def __call__(self, step: int) -> tuple[Tensor]:
        self._renew(step // self._renew_every)
        host = np.random.default_rng((self._seed, 0, step))
        counts, tables = list(self._layout.counts.values()), list(self._layout.rows.values())
        slots = np.resize(host.permutation(len(self._held)), (self._batch, sum(counts)))
        shares = host.random(slots.shape)
        shares[:, : counts[0]] **= _DETAIL_BIAS
        choices = [shares * np.repeat([len(table) for table in tables], counts), slots]
        drawn = constant(choices, self._spheres.device, np.int64).split(counts, 2)
        rows = []
        for table, (place, slot) in zip(tables, drawn, strict=True):
            chosen = table[self._by_detail[slot, place] if table is tables[0] else place]
            rows.append(chosen.add_(slot[:, :, None], alpha=self._spheres.shape[1]).flatten(1))
        return (self._spheres.flatten(0, 1)[torch.cat(rows, 1)],)

    def _renew(self, oldest: int) -> None:
        for number in range(oldest, oldest + len(self._held)):
            slot = number % len(self._held)
            if self._held[slot] == number:
                continue
            sphere = self._sphere(number)
            if not len(self._spheres):
                self._spheres = sphere.new_empty(len(self._held), *sphere.shape)
            self._spheres[slot], self._held[slot] = sphere, number
            detail = sphere[:, CLEAN.start][self._layout.rows["inner"]].diff().abs().mean(1)
            self._by_detail[slot] = detail.argsort(descending=True, stable=True)
