"""A stencil as a list of terms, and those terms as the 3x3 windows that kernels compute."""

from math import gcd
from typing import NamedTuple

import numpy as np

from .stencils import Stencil


class Term(NamedTuple):
    """For the pixel at (x, y) of the coarser grid, tap `tap` carries the source's cell at
    (source_scale x + dx, source_scale y + dy) to child `target`, or to the pixel itself."""

    target: int
    dx: int
    dy: int
    tap: int


class Planes(NamedTuple):
    centres: list[tuple[int, int]]  # the (dx, dy) at the centre of each source plane's window
    taps: np.ndarray  # (target planes, source planes, 3, 3)


class Terms(NamedTuple):
    terms: list[Term]
    source_scale: int  # 2 where that grid is the finer one
    target_scale: int
    step: int  # pixels of the coarser grid this far apart read the same cells through other taps

    @classmethod
    def of(cls, stencil: Stencil, band: slice) -> "Terms":
        """The terms of the weight's rows `band`, whose taps are numbered from zero."""
        children = 4 if stencil.shuffled else 1
        every = [(child, dx, dy) for child in range(children) for dx, dy in stencil.offsets]
        width = stencil.window[1]
        some = every[band.start * width : band.stop * width]
        return cls(
            [Term(*term, tap) for tap, term in enumerate(some)],
            stencil.stride,
            2 if stencil.shuffled else 1,
            stencil.dilation // gcd(stencil.dilation, stencil.stride),
        )

    @property
    def is_local(self) -> bool:
        """True if they stay within a pixel and its children."""
        return all(0 <= d < self.source_scale for term in self.terms for d in (term.dx, term.dy))

    def reversed(self) -> "Terms":
        """The adjoint's terms, except the reads of cells that are `one_way`."""
        fine, other = self.source_scale, self.target_scale
        terms = [
            Term(
                dx % fine + 2 * (dy % fine),
                target % 2 - other * (dx // fine),
                target // 2 - other * (dy // fine),
                tap,
            )
            for target, dx, dy, tap in self.terms
        ]
        return Terms(terms, other, fine, self.step)

    def planes(self, reach_x: int, reach_y: int) -> Planes:
        """Packs the terms into windows that reach 0 or 1 cells from their centre along x and y."""
        spacing = self.step * self.source_scale
        across = _centres({term.dx for term in self.terms}, spacing, reach_x)
        down = _centres({term.dy for term in self.terms}, spacing, reach_y)
        centres = sorted({(across[t.dx], down[t.dy]) for t in self.terms}, key=lambda c: c[::-1])
        taps = np.full((self.target_scale**2, len(centres), 3, 3), -1)
        for target, dx, dy, tap in self.terms:
            x, y = across[dx], down[dy]
            row, column = 1 + (dy - y) // spacing, 1 + (dx - x) // spacing
            taps[target, centres.index((x, y)), row, column] = tap
        return Planes(centres, taps)


def _centres(offsets: set[int], spacing: int, reach: int) -> dict[int, int]:
    """For each offset along one axis, the centre of the window that holds it."""
    centres: dict[int, int] = {}
    for first in sorted(offsets):
        if first not in centres:
            centre = first + spacing * reach * (first + spacing in offsets)
            held = range(first, centre + spacing * reach + 1, spacing)
            centres.update(dict.fromkeys(held, centre))
    return centres
