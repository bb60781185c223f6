"""Finds the calls that would treat a signal's 1 x pixels as the rows and columns of an image.

A signal is known by its shape: (..., 1, pixels) or (..., 1, pixels, channels). Attention makes such
shapes too, so the checks that it would trip are kept for shapes that are certain: those of the
model's inputs, and of what its windows have returned.
"""

import operator
import re
import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ...torch_internals import aten_arguments, constant_while_compiling
from .padding import Padded
from .scales import Scales

_WINDOWS = re.compile(r"conv(?!ert)|pool|sample|fold|roi_|pad|pixel_|fft|rot90|tri[lu]")
_INDEXING = ("__getitem__", "__setitem__")
_PERMUTING = ("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis")
_FLATTENING = ("view", "reshape", "flatten")
_COUNTING = ("arange", "linspace")
_OWN_CHECKS = ("einsum", *_COUNTING, *_INDEXING, *_PERMUTING, *_FLATTENING)
# Of the functions that take dimensions: those that may take any, and those that may not take both.
_HARMLESS = ("size", "stride", "squeeze", "unsqueeze", "stack", "unflatten")
_ORDERED = ("flip", "roll", "gradient")

_ONE_AXIS = "it works along rows or columns, which the sphere does not have"
_COORDINATES = "it numbers rows and columns, which the sphere does not have"
_ROWS, _COLUMNS = -1, -2  # noted in place of a count of channels


class _Certain(threading.local):
    """The (channels, pixels) of certain signals. They are kept out of the compiler's sight, since
    it allows no side effects inside a checkpoint."""

    def __init__(self) -> None:
        self.shapes: set[tuple[int, int]] = set()


_certain = _Certain()


@constant_while_compiling
def forget_signals() -> None:
    _certain.shapes.clear()


@constant_while_compiling
def _note(channels: int, npix: int) -> None:
    _certain.shapes.add((channels, npix))


@constant_while_compiling
def _is_noted(channels: int | None, npix: int) -> bool:
    return any(channels in (None, shape[0]) and npix == shape[1] for shape in _certain.shapes)


def note_signal(scales: Scales, x: Any) -> None:
    if isinstance(x, Tensor) and scales.is_signal(x):
        _note(operator.index(x.shape[1]), operator.index(x.shape[3]))


def _is_certain(x: Tensor) -> bool:
    if x.dim() != 4 or x.shape[2] != 1:
        return False
    return _is_noted(operator.index(x.shape[1]), operator.index(x.shape[3]))


@cache
def _find_dimension_argument(name: str) -> tuple[int, Any] | None:
    for arguments in aten_arguments(name):
        for position, argument in enumerate(arguments):
            if argument.name in ("dim", "dims") and "str" not in str(argument.type):
                return position, argument.default_value
    return (2, None) if name == "normalize" else None


@constant_while_compiling  # which a cached function cannot be
def _dimension_argument(name: str) -> Any:
    """Its position and default, for those of torch's hundreds of functions that have one."""
    return None if name.rstrip("_") in _HARMLESS else _find_dimension_argument(name)


@constant_while_compiling
def _is_window(name: str) -> bool:
    return _WINDOWS.search(name) is not None


@cache
def needs_checking(name: str) -> bool:
    return name in _OWN_CHECKS or _is_window(name) or _dimension_argument(name) is not None


def check_call(scales: Scales, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
    first: Any = args[0] if args else kwargs.get("input", kwargs.get("tensors"))
    x = _listed(first)[0]
    if name == "einsum":
        _check_einsum(first, _listed(args[1]) if len(args) == 2 else args[1:])
    elif name in _COUNTING:
        _check_counting(operator.index(len(func(*args, **kwargs))))
    elif isinstance(x, Tensor) and x.dim() == 3:
        _check_flattened(name, x, args)
    elif not (axes := spatial_axes(scales, x)):
        return
    elif name in _INDEXING:
        _check_index(x, args[1], axes)
    elif name in _OWN_CHECKS:
        if x.shape[1] > 1 and _is_certain(x):
            _check_view(name, x, func(*args, **kwargs))
    elif _is_window(name):
        raise ValueError("it has no counterpart on the sphere")
    elif name in _ORDERED or _is_certain(x) or not _has_another_meaning(name, x):
        _check_dimensions(name, _dimensions(name, args, kwargs), x.dim(), axes)


def _has_another_meaning(name: str, x: Tensor) -> bool:
    """True for attention's weights, and for what pooling leaves of (batch, 1, pixels, channels)."""
    return "softmax" in name or x.shape[-3] == x.shape[-2] == 1


def _listed(value: Any) -> Any:
    return value if isinstance(value, (tuple, list)) and len(value) > 0 else [value]


def _is_grid(scales: Scales, npix: int) -> bool:
    return npix > 1 and scales.has(npix)


def spatial_axes(scales: Scales, x: Any) -> tuple[int, ...]:
    """The dimensions of `x` that stand for an image's height and width, if it is a signal."""
    if not isinstance(x, Tensor) or isinstance(x, nn.Parameter) or x.dim() < 4:
        return ()
    for height in (x.dim() - 2, x.dim() - 3):
        if x.shape[height] == 1 and _is_grid(scales, x.shape[height + 1]):
            return height, height + 1
    return ()


def _dimensions(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    for keyword in ("dim", "dims", "axis"):
        if keyword in kwargs:
            return _listed(kwargs[keyword])
    position, default = _dimension_argument(name)
    if name == "flip" and isinstance(args[1], int):
        return args[1:]
    return _listed(args[position] if position < len(args) else default)


def _check_dimensions(name: str, given: Any, rank: int, axes: tuple[int, ...]) -> None:
    named = [dim % rank for dim in given if isinstance(dim, int) and not isinstance(dim, bool)]
    count = (axes[0] in named) + (axes[1] in named)
    if count and name in _ORDERED:
        raise ValueError(_ONE_AXIS)
    if count == 1:
        raise ValueError(f"{_ONE_AXIS}. To pool over the sphere, name both dimensions at once")


def _check_view(name: str, x: Tensor, out: Tensor) -> None:
    if name in _PERMUTING:
        if not any(out.shape[dim : dim + 2] == x.shape[2:] for dim in range(3)):
            raise ValueError(_ONE_AXIS)
    elif out.shape == (x.shape[0], x.shape[1] * x.shape[3]):
        raise ValueError("it makes features of positions: pool over the sphere before it")


def _check_einsum(equation: str, operands: Any) -> None:
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    for term, x in zip(terms, operands, strict=False):
        is_signal = len(term) == 4 and _is_certain(x) and x.shape[3] > 1
        if is_signal and any((term[2] in other) != (term[3] in other) for other in terms):
            raise ValueError(_ONE_AXIS)


def _check_counting(length: int) -> None:
    """A positional encoding counts the one row, and the columns."""
    if length == 1 or (length > 1 and _is_noted(None, length)):
        _note(_ROWS if length == 1 else _COLUMNS, 0)
        if _is_noted(_ROWS, 0) and _is_noted(_COLUMNS, 0):
            raise ValueError(_COORDINATES)


def _check_flattened(name: str, x: Tensor, args: Any) -> None:
    channels, npix = operator.index(x.shape[1]), operator.index(x.shape[2])
    if name == "cumsum" and channels == 1 < npix and _is_noted(None, npix):
        raise ValueError(_COORDINATES)
    if name in ("conv1d", "avg_pool1d", "max_pool1d") and len(args) > 1:
        size = args[1].shape[2] if name == "conv1d" else _listed(args[1])[0]
        if channels > 1 and size not in (1, npix) and _is_noted(channels, npix):
            raise ValueError("it slides along the list of pixels")


def _check_index(x: Tensor, index: Any, axes: tuple[int, ...]) -> None:
    parts = index if isinstance(index, tuple) else (index,)
    taken = [_dimensions_taken(part) for part in parts]
    dim = 0
    for part, count in zip(parts, taken, strict=True):
        if part is Ellipsis:
            dim += x.dim() - sum(taken)
        elif count == 1 and dim in axes and not _takes_all(part, x.shape[dim]):
            raise ValueError(_ONE_AXIS)
        dim += count


def _dimensions_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else 1


def _takes_all(part: Any, size: int) -> bool:
    if not isinstance(part, slice) or part.start not in (None, 0) or part.step not in (None, 1):
        return False
    return part.stop is None or part.stop >= size


def check_result(label: str, x: Any) -> None:
    """An image that was enlarged by reshaping has both sides multiplied: (k, k pixels)."""
    if isinstance(x, Padded):
        x.refuse(f"the end of {label}")
    elif isinstance(x, (tuple, list, dict)):
        for part in x.values() if isinstance(x, dict) else x:
            check_result(label, part)
    elif isinstance(x, Tensor) and x.dim() == 4 and x.shape[3] > x.shape[2] > 1:
        npix, rest = divmod(operator.index(x.shape[3]), operator.index(x.shape[2]))
        if rest == 0 and _is_noted(None, npix):
            raise ValueError(
                f"to_sphere cannot move how {label} enlarges a signal to {tuple(x.shape)}: "
                "use F.interpolate or F.pixel_shuffle"
            )
