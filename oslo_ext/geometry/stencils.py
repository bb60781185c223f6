"""What each kind of convolution reads, stated on the coarser of its two grids."""

from itertools import product
from typing import NamedTuple


class Term(NamedTuple):
    """Tap `tap` carries child `source` of the pixel at (dx, dy) to child `target` of the pixel at
    (0, 0). On a grid that is not the finer one, child 0 is the pixel itself."""

    target: int
    source: int
    dx: int
    dy: int
    tap: int


class Stencil(NamedTuple):
    terms: tuple[Term, ...]
    window: tuple[int, int]  # the shape in which a weight holds the taps
    source_scale: int = 1  # 2 where that grid is the finer one
    target_scale: int = 1

    @property
    def is_local(self) -> bool:
        """Whether it stays within a pixel and its children."""
        return not any(term.dx or term.dy for term in self.terms)

    def reversed(self) -> "Stencil":
        """The adjoint, wherever the frame does not turn between the two pixels."""
        terms = tuple(Term(t.source, t.target, -t.dx, -t.dy, t.tap) for t in self.terms)
        return Stencil(terms, self.window, self.target_scale, self.source_scale)


def _convolution(size: int, stride: int) -> Stencil:
    steps = {1: (0,), 2: (0, 1), 3: (-1, 0, 1)}[size]
    terms = tuple(
        Term(0, dx % stride + 2 * (dy % stride), dx // stride, dy // stride, tap)
        for tap, (dy, dx) in enumerate(product(steps, steps))
    )
    return Stencil(terms, (size, size), source_scale=stride)


def _then_shuffle(stencil: Stencil) -> Stencil:
    """Child j of the output has its own taps, which follow those of child j - 1."""
    terms = tuple(
        term._replace(target=child, tap=child * len(stencil.terms) + term.tap)
        for child, term in product(range(4), stencil.terms)
    )
    return Stencil(terms, (4, len(stencil.terms)), target_scale=2)


STENCILS = {
    "1x1": _convolution(1, 1),
    "3x3": _convolution(3, 1),
    "1x1 down": _convolution(1, 2),
    "2x2 down": _convolution(2, 2),
    "3x3 down": _convolution(3, 2),
    "1x1 up": _then_shuffle(_convolution(1, 1)),
    "3x3 up": _then_shuffle(_convolution(3, 1)),
}
