"""A set of pixels in a given order, with a lookup whose size follows the set and not the sphere."""

import hashlib
from functools import cached_property

import torch
from torch import Tensor

from .faces import Places, pixel_places
from .shared import Shared

_BITS = 5  # torch shifts integers far faster than it divides them
_BLOCK = 1 << _BITS


class Subset(Shared):
    users_name = "Grid of some pixels"

    def __init__(self, key: str, nside: int, order: str, pixels: Tensor) -> None:
        self.key, self.nside, self.order, self.pixels = key, nside, order, pixels
        self.npix = len(pixels)
        # Found on first use. The compiler would read a dict of the two once, and miss the second.
        self.coarser: Subset | None = None
        self.finer: Subset | None = None

    @classmethod
    def of(cls, nside: int, order: str, pixels: Tensor) -> "Subset":
        digest = hashlib.sha256(pixels.numpy().data).hexdigest()[:32]
        key = f"{order}:{nside}:{digest}:{len(pixels)}"
        return cls(key, nside, order, pixels).shared()

    def places(self) -> Places:
        return pixel_places(self.nside, self.order, self.pixels)

    def _address(self, face: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        across = -(-self.nside // _BLOCK)
        block = (face * across + (y >> _BITS)) * across + (x >> _BITS)
        return block, (y & _BLOCK - 1) << _BITS | x & _BLOCK - 1

    @cached_property
    def _lookup(self) -> tuple[Tensor, Tensor]:
        """Where each block's rows start, and the rows. Empty blocks share the first, all -1."""
        block, within = self._address(*self.places())
        used = block.new_zeros(12 * (-(-self.nside // _BLOCK)) ** 2)
        used[block] = 1
        starts = used.cumsum(0) * used * _BLOCK**2
        rows = block.new_full((int(starts.max()) + _BLOCK**2,), -1, dtype=torch.int32)
        rows[starts[block] + within] = torch.arange(len(block), dtype=torch.int32, device="cpu")
        return starts, rows

    def rows(self, face: Tensor, x: Tensor, y: Tensor) -> Tensor:
        starts, rows = (table.to(x.device) for table in self._lookup)
        block, within = self._address(face, x, y)
        return rows.take(starts.take(block) + within)

    def has_repeats(self) -> bool:
        return int((self._lookup[1] >= 0).sum()) < len(self.pixels)
