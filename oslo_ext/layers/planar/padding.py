"""Where a planar window lies, given its own padding and any F.pad before it."""

from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from ...geometry.grid import Grid

Margins = tuple[int, int]  # the padding before and after, along one axis


def pair(value: Any) -> tuple[Any, Any]:
    return (value[0], value[-1]) if isinstance(value, (tuple, list)) else (value, value)


class Padded:
    """What F.pad returns for a signal. The next window reads true neighbours in place of the
    padding, and nothing else can use it."""

    def __init__(self, signal: Tensor, down: Margins, across: Margins, fill: float | str) -> None:
        self.signal, self.down, self.across, self.fill = signal, down, across, fill

    def refuse(self, use: str) -> NoReturn:
        raise ValueError(
            f"to_sphere cannot move pad{(*self.across, *self.down)} before {use}: only a "
            "convolution or pooling can follow it"
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise ValueError(
            f"to_sphere cannot move pad before {func.__name__}: only a convolution or pooling can "
            "follow it"
        )

    def __getitem__(self, index: Any) -> NoReturn:
        self.refuse("indexing")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse(f".{name}")


def unpadded(x: Tensor | Padded) -> Tensor:
    return x.signal if isinstance(x, Padded) else x


class Reach(NamedTuple):
    """Along one axis, output i reads from stride * i - before to stride * i + after."""

    before: int
    after: int


def reaches(
    x: Tensor | Padded,
    grid: Grid,
    spans: tuple[int, int],
    stride: int,
    padding: Any,
    neutral: float,
    ceil_mode: bool = False,
) -> list[Reach]:
    """Down and across, for a window that covers `spans`. `neutral` is what its own padding holds.

    A window that would not divide an image's sides exactly by its stride is refused.
    """
    if padding == "same":
        margins = [_centred(span - 1) for span in spans]
    else:
        margins = [(width, width) for width in pair(0 if padding == "valid" else padding)]
    if isinstance(x, Padded):
        if x.fill != neutral and not grid.is_whole:
            raise ValueError(f"the edge of part of the sky pads with {neutral}, not {x.fill!r}")
        added = _for_an_image(x, grid, spans, stride)
        margins = [(margins[i][0] + added[i][0], margins[i][1] + added[i][1]) for i in (0, 1)]
    for (before, after), span in zip(margins, spans, strict=True):
        spare = before + after - span + (stride - 1 if ceil_mode else 0)
        if ceil_mode and before == 0:  # torch drops a window that starts beyond the image
            spare = min(spare, -1)
        if not -stride <= spare < 0:
            raise ValueError(
                f"a window of {span} at stride {stride} with padding {(before, after)}"
                f"{' and ceil_mode' if ceil_mode else ''} would change the size of a face: "
                f"pad by {(span - 1) // 2 if span > stride else 0}"
            )
    return [Reach(margins[i][0], spans[i] - 1 - margins[i][0]) for i in (0, 1)]


def _centred(total: int) -> Margins:
    return total // 2, total - total // 2


def _for_an_image(x: Padded, grid: Grid, spans: tuple[int, int], stride: int) -> list[Margins]:
    """TensorFlow's "same" padding, which timm and others copy, follows the input's size. This
    turns what it gives for 1 x pixels into what it gives for a face."""

    def same(size: int, span: int) -> Margins:
        return _centred(max(span - (size % stride or stride), 0))

    if stride == 1 or x.down != same(1, spans[0]) or x.across != same(grid.npix, spans[1]):
        return [x.down, x.across]
    if grid.npix % stride:
        raise ValueError(f"its padding may follow from the count of pixels, {grid.npix}")
    return [same(stride, span) for span in spans]
