"""Cuts a sphere in xy order into blocks with margins, of which few need a Grid of their own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor

from ..geometry.faces import locate, pixel_numbers
from ..geometry.grid import Grid

MARGIN = 32  # a pixel further away than this moves the result by far less than its error


@dataclass(frozen=True)
class Block:
    """A square in the frame of `face`, whose outer MARGIN may lie across seams."""

    nside: int
    face: int
    xs: range
    ys: range

    def layout(self, step: int, device: torch.device) -> tuple[Grid, Tensor]:
        """A Grid whose pixels are each other's neighbours as the block's are, and the square of
        the sphere's rows that lie on it, with -1 where the sphere has no pixel.

        If the network cannot halve nside down to nside / `step`, the block is taken as a plane.
        """
        nside, size = self.nside, len(self.xs)
        x, y = (torch.arange(r.start, r.stop, device=device) for r in (self.xs, self.ys))
        x, y = torch.broadcast_tensors(x, y[:, None])
        rows = (self.face * nside + y[:, :1]) * nside + x[:1]
        planar = True
        for beyond in _beyond(self.xs, self.ys, nside):
            place, turned = locate(nside, x.new_tensor(self.face), x[beyond], y[beyond])
            missing = place[0] < 0
            nearest = self.face, x[beyond].clamp(0, nside - 1), y[beyond].clamp(0, nside - 1)
            stand_in = pixel_numbers(nside, "xy", *nearest) if nside % step else -1  # type: ignore[arg-type]
            rows[beyond] = pixel_numbers(nside, "xy", *place).where(~missing, stand_in)
            planar &= not (turned | missing).any()
        if planar or nside % step:
            return _grid(size, 0, range(size), range(size)), rows
        xs, ys = (r if r.start < 0 or r.stop > nside else range(size) for r in (self.xs, self.ys))
        return _grid(nside, self.face // 4 * 4, xs, ys), rows

    def core(self, square: Tensor) -> Tensor:
        """The part of (size, size, ...) that lies in the face and not in the margin."""
        rows, columns = (min(r.stop - MARGIN, self.nside) - r.start for r in (self.ys, self.xs))
        return square[MARGIN:rows, MARGIN:columns]

    def place(self, sphere: Tensor) -> Tensor:
        """Where the core stands in (pixels, ...)."""
        rows, columns = (slice(r.start + MARGIN, r.stop - MARGIN) for r in (self.ys, self.xs))
        return sphere.unflatten(0, (12, self.nside, self.nside))[self.face, rows, columns]


def cut(nside: int, step: int, max_pixels: int) -> list[Block]:
    """Equal blocks of about `max_pixels` at most. They start on multiples of `step`."""
    units = math.ceil(nside / step)
    count = math.ceil(units / max((math.isqrt(max_pixels) - 2 * MARGIN) // step, 1))
    size = math.ceil(units / count)
    starts = [(units - size) * index // max(count - 1, 1) * step for index in range(count)]
    spans = [range(start - MARGIN, start + size * step + MARGIN) for start in starts]
    return [Block(nside, face, xs, ys) for face, ys, xs in product(range(12), spans, spans)]


def _beyond(xs: range, ys: range, nside: int) -> Iterator[tuple[slice, slice]]:
    """The strips of a block that lie outside its face."""
    for axis, span in enumerate((ys, xs)):
        for start, stop in (0, -span.start), (nside - span.start, len(span)):
            if start < stop:
                strip, whole = slice(start, stop), slice(None)
                yield (whole, strip) if axis else (strip, whole)


_grid = lru_cache(maxsize=16)(Grid.block)  # a sphere's blocks have at most 13 shapes
