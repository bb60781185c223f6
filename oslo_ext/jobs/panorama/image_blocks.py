"""Works through a photo in overlapping blocks of one size, so that one plan serves them all."""

import math
from dataclasses import dataclass
from itertools import pairwise, product

import torch
from torch import Tensor

_LONGEST_SIDE = 8192  # enlarged, it still fits a face of the largest grid


@dataclass(frozen=True)
class _Span:
    read: range  # may pass the photo's ends
    written: slice

    @property
    def core(self) -> slice:
        return slice(self.written.start - self.read.start, self.written.stop - self.read.start)


@dataclass(frozen=True)
class ImageBlock:
    rows: _Span
    columns: _Span
    wraps: bool

    def read(self, photo: Tensor) -> Tensor:
        """float32 (rows, columns, channels). Past an edge that does not wrap, it is mirrored."""
        rows, columns = (
            torch.arange(span.read.start, span.read.stop, device=photo.device)
            for span in (self.rows, self.columns)
        )
        height, width, _ = photo.shape
        columns = columns % width if self.wraps else mirrored(columns, width)
        return values_at(photo, mirrored(rows, height)[:, None], columns)

    def write(self, photo: Tensor, values: Tensor) -> None:
        """Stores all but the margins. Only integer types clip."""
        core = values[self.rows.core, self.columns.core]
        if not photo.is_floating_point():
            core = core.round().clamp_(0, torch.iinfo(photo.dtype).max)
        photo[self.rows.written, self.columns.written] = core


def values_at(photo: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`photo[rows, columns]` as float32."""
    places, pixels = rows * photo.shape[1] + columns, photo.flatten(0, 1)
    if photo.dtype == torch.uint16:  # which torch cannot index on every device
        pixels = pixels.view(torch.int16)
    values = pixels.index_select(0, places.flatten()).view(photo.dtype).float()
    return values.unflatten(0, places.shape)


def cut_image(
    photo: Tensor, wraps: bool, step: int, margin: int, max_pixels: int
) -> list[ImageBlock]:
    """Blocks of about `max_pixels` at most, whose sides are multiples of `step`."""
    height, width, _ = photo.shape
    rows = _spans(height, False, step, margin, max(math.isqrt(max_pixels), max_pixels // width))
    columns = _spans(width, wraps, step, margin, max_pixels // len(rows[0].read))
    return [ImageBlock(*spans, wraps) for spans in product(rows, columns)]


def _spans(length: int, wraps: bool, step: int, margin: int, longest: int) -> list[_Span]:
    margin = math.ceil(margin / step)  # all in steps from here
    longest = min(longest, _LONGEST_SIDE)
    first, total = -margin * wraps, math.ceil(length / step) + 2 * margin * wraps
    count = max(math.ceil((total - 2 * margin) / max(longest // step - 2 * margin, 1)), 1)
    size = math.ceil((total - 2 * margin) / count) + 2 * margin
    starts = [first + (total - size) * index // max(count - 1, 1) for index in range(count)]
    borders = [0, *((start + margin) * step for start in starts[1:]), length]
    return [
        _Span(range(start * step, (start + size) * step), slice(*ends))
        for start, ends in zip(starts, pairwise(borders), strict=True)
    ]


def mirrored(index: Tensor, size: int) -> Tensor:
    index = index % (2 * size)
    return index.minimum(2 * size - 1 - index)
