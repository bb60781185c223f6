"""Grid: which pixels a signal has, and in what order."""

import math
import operator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..torch_internals import constant_while_compiling
from . import rings
from .faces import ORDERS, Places, locate, pixel_numbers, pixel_places
from .shared import untraced
from .subset import Subset

MAX_NSIDE = 32768
MAX_PIXELS = 2**31 - 1  # kernels number rows with int32


class Grid:
    """A HEALPix sphere, or part of one.

    Args:
        nside: pixels along the side of each of the twelve faces.
        order: "nested" (nside a power of two), "ring", "xy" (row by row in each face), or
            "pad_xy" (NVIDIA's faces: row nside - 1 - x, column nside - 1 - y).
        pixels: the numbers of the pixels that the data has, in the data's order. None is all.
    """

    def __init__(
        self, nside: int, order: str = "nested", pixels: ArrayLike | Tensor | None = None
    ) -> None:
        nside = operator.index(nside)
        if order not in ORDERS:
            raise ValueError(f"order must be one of {ORDERS}, not {order!r}")
        if not 1 <= nside <= MAX_NSIDE:
            raise ValueError(f"nside must be from 1 to {MAX_NSIDE}, not {nside}")
        if order == "nested" and nside & (nside - 1):
            raise ValueError(
                f"NESTED order needs an nside that is a power of two, not {nside}: use a Grid with "
                'order="ring" or order="xy"'
            )
        self.nside, self.order = nside, order
        self._subset = None if pixels is None else _checked_subset(nside, order, pixels)
        if self.npix > MAX_PIXELS:
            raise ValueError(f"a Grid holds at most {MAX_PIXELS} pixels: pass part of the sky")

    @classmethod
    def patch(cls, nside: int, size: int, index: int) -> "Grid":
        """The `index`-th aligned block of `size` x `size` pixels in NESTED order."""
        count = 12 * nside**2 // max(size, 1) ** 2
        if not 1 <= size <= nside or size & (size - 1):
            raise ValueError(f"a patch's size must be a power of two up to {nside}, not {size}")
        if not 0 <= index < count:
            raise ValueError(f"nside {nside} has patches 0 to {count - 1} of size {size}: {index}")
        return cls(nside, pixels=np.arange(index * size**2, (index + 1) * size**2))

    @classmethod
    def block(cls, nside: int, face: int, xs: range, ys: range, order: str = "xy") -> "Grid":
        """The pixels at `xs` by `ys` in the frame of `face`, row by row. The ranges may reach past
        the face, across its seams; places where the sphere has no pixel are left out."""
        if not 0 <= face < 12:
            raise ValueError(f"face must be from 0 to 11, not {face}")
        x, y = (torch.arange(r.start, r.stop, r.step, device="cpu") for r in (xs, ys))
        (faces, x, y), _ = locate(nside, x.new_tensor(face), x[None, :], y[:, None])
        there = faces >= 0
        return cls(nside, order, pixel_numbers(nside, order, faces[there], x[there], y[there]))

    @classmethod
    def whole(cls, npix: int, order: str = "nested") -> "Grid":
        """The whole sphere that has `npix` pixels."""
        npix = operator.index(npix)
        nside = round(math.sqrt(npix / 12))
        if npix == 0 or 12 * nside * nside != npix:
            raise ValueError(
                f"{npix} pixels are not a whole HEALPix sphere, which has 12 * nside**2. "
                "Signals are (batch, channels, pixels); for part of the sky pass "
                "grid=Grid(nside, pixels=...)"
            )
        return cls(nside, order)

    @classmethod
    def from_key(cls, key: str) -> "Grid":
        order, nside, *part = key.split(":")
        return cls._of(Subset.named(key)) if part else cls(int(nside), order)

    @classmethod
    def _of(cls, subset: Subset) -> "Grid":
        grid = cls.__new__(cls)
        grid.nside, grid.order, grid._subset = subset.nside, subset.order, subset
        return grid

    @property
    def key(self) -> str:
        """Names the grid in the arguments of torch ops, which take no Python objects."""
        return f"{self.order}:{self.nside}" if self._subset is None else self._subset.key

    @property
    def is_whole(self) -> bool:
        return self._subset is None

    @property
    def npix(self) -> int:
        return 12 * self.nside**2 if self._subset is None else self._subset.npix

    @property
    def pixels(self) -> Tensor:
        """The number of each pixel, in the data's order."""
        if self._subset is None:
            return torch.arange(self.npix, device="cpu")
        return self._subset.pixels.clone()

    def places(self) -> Places:
        """The (face, x, y) of each pixel, in the data's order."""
        return pixel_places(self.nside, self.order, self.pixels)

    def lonlat(self) -> tuple[Tensor, Tensor]:
        """Each pixel's longitude, from 0 to 360, and latitude, in degrees and float64."""
        return rings.lonlat(self.nside, rings.placed(self.nside, self.places()))

    def rows(self, face: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Where the pixels at these places stand in the data, or -1."""
        if self._subset is None:
            return pixel_numbers(self.nside, self.order, face, x, y)
        return self._subset.rows(face, x, y)

    def coarser(self) -> "Grid":
        """Half the nside. Part of the sky keeps each parent of a kept pixel, in ascending order."""
        if self.nside % 2:
            raise ValueError(f"nside {self.nside} is odd, so there is no coarser grid")
        return self._relative("coarser", self.nside // 2)

    def finer(self) -> "Grid":
        """Twice the nside. Part of the sky keeps all children, in ascending order."""
        return self._relative("finer", self.nside * 2)

    def _relative(self, kind: str, nside: int) -> "Grid":
        if self._subset is None:
            return Grid(nside, self.order)
        _find_relative(self._subset.key, kind, operator.index(nside))
        return Grid._of(getattr(self._subset, kind))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grid, (self.nside, self.order, None if self.is_whole else self.pixels)

    def __repr__(self) -> str:
        part = "" if self.is_whole else f", pixels=<{self.npix}>"
        return f"Grid({self.nside}, {self.order!r}{part})"


@lru_cache(maxsize=256)
def npix_of(key: str) -> int:
    """`Grid.from_key(key).npix`, at a fraction of the cost."""
    fields = key.split(":")
    return 12 * int(fields[1]) ** 2 if len(fields) == 2 else int(fields[-1])


@constant_while_compiling
def _find_relative(key: str, kind: str, nside: int) -> None:
    def build() -> Subset:
        face, x, y = (part[:, None] for part in subset.places())
        child = torch.arange(4)
        x, y = (x // 2, y // 2) if kind == "coarser" else (2 * x + child % 2, 2 * y + child // 2)
        numbers = np.sort(pixel_numbers(nside, subset.order, face, x, y).numpy(), axis=None)
        return _checked_subset(nside, subset.order, numbers[np.diff(numbers, prepend=-1) > 0])

    subset = Subset.named(key)
    if getattr(subset, kind) is None:
        setattr(subset, kind, untraced(build))  # torch.export would make its tensors fake


def _checked_subset(nside: int, order: str, pixels: ArrayLike | Tensor) -> Subset:
    numbers = np.asarray(pixels.cpu() if isinstance(pixels, Tensor) else pixels)
    if numbers.ndim != 1 or numbers.size == 0 or numbers.dtype.kind not in "iu":
        raise ValueError(
            "pixels must be a non-empty list of pixel numbers; for a mask pass np.flatnonzero(mask)"
        )
    if numbers.min() < 0 or numbers.max() >= 12 * nside**2:
        raise ValueError(f"pixels at nside {nside} are numbered from 0 to {12 * nside**2 - 1}")
    subset = Subset.of(nside, order, torch.from_numpy(numbers.astype(np.int64)))
    if subset.has_repeats():
        raise ValueError("pixels names a pixel twice")
    return subset
