"""Regridding by tables of taps, and its adjoint. csrc/common/regrid.h says how holes are treated.

Signals here are (batch, channels, pixels), where the pixels may be cells or points too. Three
arguments name the map:

    points              where               method
    None                a Regridding's key  its method
    (2, P) lon and lat  the signal's grid   one of point_tables.WIDTHS
    (S, 3, 3) rotations the signal's grid   likewise
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..geometry.grid import Grid
from . import native, taps
from .latlon_tables import Regridding
from .layout import empty_signal, pixel_major
from .point_tables import WIDTHS, band_taps, directions, point_tables
from .registry import Op, Tensors, is_plain_call, run
from .taps import Pass, Table

_IDENTITY = np.eye(3)


def _least_weight(method: str) -> float:
    """Lanczos has negative weights, so that a small sum of them would magnify noise."""
    return 0.25 if method == "lanczos" else 0.01


def _on_gpu(x: Tensor) -> bool:
    return native.backend(x.device) == "cuda"


def readable(x: Tensor) -> Tensor:
    """`x` in a layout that its device's kernels read fast."""
    return x if _on_gpu(x) else pixel_major(x)


def _empty(like: Tensor, pixels: int, planes: bool) -> Tensor:
    if planes:
        return like.new_empty(*like.shape[:2], pixels)
    return empty_signal(like, like.shape[1], pixels)


def _tables(x: Tensor, points: Tensor | None, where: str, method: str) -> Iterable[Table]:
    if points is None:
        return [Regridding.named(where).table(x)]
    grid, dtype, rotations = Grid.from_key(where), taps.weight_dtype(x), None
    if points.dim() == 3:
        rotations = points.to(x.device, dtype, non_blocking=True).contiguous()
        points = directions(grid, x.device, dtype)
    coordinates = points.contiguous()

    def band_of(band: range) -> Tensor:
        return (
            coordinates
            if len(band) == coordinates.shape[1]
            else coordinates[:, band.start : band.stop]
        )

    return point_tables(
        grid, method, band_of, range(coordinates.shape[1]), rotations, x.device, dtype
    )


def _outputs(
    x: Tensor, points: Tensor | None, where: str, method: str, pixels: int, planes: bool
) -> tuple[Tensor, Tensor]:
    return _empty(x, pixels, planes), x.new_empty(1, dtype=torch.int32)


def _fill(
    out: Tensor, flag: Tensor | None, x: Tensor, points: Tensor | None, where: str, method: str
) -> Tensor:
    if points is not None and points.dim() == 3 and points.is_cpu:
        _require_rotations(points)
    if not out.numel():
        return out
    if (points is not None or x.stride(2) != 1) and 64 * out.shape[2] > x.shape[2]:
        x = readable(x)  # once for all bands; a few points are not worth the copy
    for table in _tables(x, points, where, method):
        table.launch(Pass.MEAN, out, x, flag, least_weight=_least_weight(method))
    return out


def _kernel(
    x: Tensor, points: Tensor | None, where: str, method: str, pixels: int, planes: bool
) -> tuple[Tensor, Tensor]:
    out, flag = _outputs(x, points, where, method, pixels, planes)
    return _fill(out, flag, x, points, where, method), flag if out.numel() else flag.zero_()


def _require_rotations(matrices: Tensor) -> None:
    values = matrices.double().numpy(force=True)
    if not abs(values @ values.swapaxes(1, 2) - _IDENTITY).max(initial=0) < 0.02:
        raise ValueError("a rotation must be an orthogonal matrix")


def banded_adjoint(
    bands: Iterable[Table], grad: Tensor, pixels: int, holes: tuple[Tensor, ...] = ()
) -> Tensor:
    """The adjoint of tables that are used once. `holes` is the flag, the signal and the rescaled
    gradient."""
    wide = taps.weight_dtype(grad)
    if not _on_gpu(grad):
        total = _empty(grad[:, :, :0].to(wide), pixels, False)  # the first band clears it
        for table in bands:
            table.launch(Pass.SPREAD, total, grad, *holes)
        return (total.masked_fill_(holes[1].isnan(), 0) if holes else total).to(grad.dtype)
    for table in bands:
        adjoint, part = taps.transposed(table, pixels), _empty(grad, pixels, False)
        if len(table.sources) > taps.MEDIUM_ENTRY * table.tables * min(pixels, table.entries):
            adjoint = adjoint._replace(medium_entries=pixels)
        adjoint.launch(Pass.SUM, part, grad, *holes)
        total = total.to(wide).add_(part) if table.first_target else part
    return total.to(grad.dtype)


def _adjoint_output(
    grad: Tensor,
    x: Tensor,
    flag: Tensor,
    points: Tensor | None,
    where: str,
    method: str,
    planes: bool,
) -> Tensor:
    return _empty(grad, x.shape[2], planes)


def _adjoint_kernel(
    grad: Tensor,
    x: Tensor,
    flag: Tensor,
    points: Tensor | None,
    where: str,
    method: str,
    planes: bool,
) -> Tensor:
    if not grad.numel():
        return _empty(grad, x.shape[2], planes).zero_()
    if points is not None and points.dim() == 3 and _on_gpu(x):
        # Each band costs a pass over all of its samples, so a large batch goes in parts.
        step = max(band_taps(x.device) // (x.shape[2] * WIDTHS[method]), 1)
        if len(points) > step:
            parts = zip(grad.split(step), x.split(step), points.split(step), strict=True)
            rows = [
                _adjoint_kernel(g, own, flag, turns, where, method, planes).mT
                for g, own, turns in parts
            ]
            return torch.cat(rows).mT
    if not (grad.is_contiguous() or grad.mT.is_contiguous()):
        grad = grad.contiguous()  # so that `empty_like` keeps its strides
    may_have_holes = _on_gpu(x) or bool(flag)
    if points is not None or may_have_holes:
        grad = readable(grad)
    holes = (flag, readable(x), torch.empty_like(grad)) if may_have_holes else ()

    def rescaling(table: Table) -> Table:
        if holes:
            least = _least_weight(method)
            table.launch(Pass.RESCALE, holes[2], holes[1], flag, grad, least_weight=least)
        return table

    bands = map(rescaling, _tables(x, points, where, method))
    if points is not None:
        return banded_adjoint(bands, grad, x.shape[2], holes)
    next(bands)
    out = _empty(grad, x.shape[2], planes)
    Regridding.named(where).table(x, adjoint=True).launch(Pass.SUM, out, grad, *holes)
    return out


def _around_holes(values: Tensor, x: Tensor, points: Tensor | None, *settings: Any) -> Tensor:
    """The linear map that `Regrid` applied to `x`, applied to `values`."""
    holed = values.masked_fill(x.isnan(), torch.nan).mT.contiguous().mT
    out, _ = run(Regrid, holed, points, *settings)
    return out.masked_fill(out.isnan(), 0)


class Regrid(Op, name="regrid", kernel=_kernel, output=_outputs):
    """Returns `pixels` values for each channel, pixel-major or in `planes`, and the flag."""

    @staticmethod
    def saved(inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> Tensors:
        return inputs[0], output[1], inputs[1]

    @classmethod
    def backward(cls, ctx: Any, grad: Tensor, _: None) -> Tensors:
        (x, flag, points), (where, method, _, planes) = ctx.saved_tensors, ctx.settings
        # Only a latitude-longitude signal gets its gradient in planes, and only if it came so.
        planes = points is None and not planes and x.stride(1) != 1
        return [run(RegridAdjoint, grad, x.detach(), flag, points, where, method, planes)]

    @classmethod
    def jvp(cls, ctx: Any, tangent: Tensor, _: None) -> tuple[Tensor, None]:
        x, _, points = ctx.saved_tensors
        return _around_holes(tangent, x, points, *ctx.settings), None


class RegridAdjoint(Op, name="regrid_adjoint", kernel=_adjoint_kernel, output=_adjoint_output):
    """The gradient for `x`, of which only the holes matter."""

    @staticmethod
    def saved(inputs: tuple[Any, ...], output: Tensor) -> Tensors:
        return inputs[:4]

    @classmethod
    def backward(cls, ctx: Any, grad: Tensor) -> Tensors:
        given, x, _, points = ctx.saved_tensors
        return [_around_holes(grad, x, points, *ctx.settings[:2], given.shape[2], False)]

    @classmethod
    def jvp(cls, ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return run(cls, tangent, *ctx.saved_tensors[1:], *ctx.settings)


def regrid(
    x: Tensor, points: Tensor | None, where: str, method: str, pixels: int, planes: bool
) -> Tensor:
    """`Regrid`'s result. The dispatcher and the flag cost more than a weather model's kernel does
    on a GPU, so data that needs no gradient goes without them."""
    if is_plain_call((x, points)):
        return _fill(_empty(x, pixels, planes), None, x, points, where, method)
    return run(Regrid, x, points, where, method, pixels, planes)[0]
