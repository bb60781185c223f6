"""Our ops in torch's own, which `torch.onnx.export` puts in their place.

A window becomes a gather into square blocks with their halo, torch's planar op on those, and a
gather of the results. The index tables become constants of the exported model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as planar

from ..geometry.conv.passes import children_table, reorder_table
from ..geometry.conv.stencils import Stencil
from ..geometry.conv.tiles import Block
from ..geometry.grid import Grid, npix_of
from ..geometry.halo import halo_cells
from ..geometry.shared import untraced
from .bilinear import bilinear_taps
from .layout import as_signal, in_form_of

F = TypeVar("F", bound=Callable[..., Any])

LOWERED: dict[str, Callable[..., Any]] = {}

_CPU = torch.device("cpu")
_BLOCK_SIDE = 16  # on part of the sky, in pixels of the coarser grid; a whole sphere takes faces


def _lowers(name: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERED[name] = function
        return function

    return register


class _Gather(NamedTuple):
    """Reads from a signal followed by one absent pixel, and then by the means of some pairs."""

    rows: Tensor  # flat
    shape: tuple[int, ...]
    pairs: Tensor | None  # (2, count)

    @classmethod
    def of(cls, npix: int, first: Tensor, second: Tensor | None = None) -> "_Gather":
        """Each cell is the mean of its `first` and `second` row, where -1 is absent."""
        both = torch.stack([first, first if second is None else second]).flatten(1).long()
        both = both.where(both >= 0, npix)
        mixed = both[0] != both[1]
        rows = both[0].where(~mixed, npix + mixed.cumsum(0))
        return cls(rows, tuple(first.shape), both[:, mixed] if mixed.any() else None)

    def __call__(self, x: Tensor, absent: float = 0) -> Tensor:
        """(batch, channels, pixels) to (batch, channels, *shape)."""
        x = planar.pad(x, (0, 1), value=absent)
        if self.pairs is not None:
            first, second = (x.index_select(2, rows) for rows in self.pairs.to(x.device))
            x = torch.cat([x, (first + second) / 2], 2)
        return x.index_select(2, self.rows.to(x.device)).unflatten(2, self.shape)

    def adjoint(self, cells: Tensor, npix: int) -> Tensor:
        def add(total: Tensor, rows: Tensor, values: Tensor) -> Tensor:
            return total.scatter_add(2, rows.to(total.device).expand_as(values), values)

        means = 0 if self.pairs is None else self.pairs.shape[1]
        total = cells.new_zeros(*cells.shape[:2], npix + 1 + means)
        total = add(total, self.rows, cells.flatten(2))
        halves = total[..., npix + 1 :] / 2
        for rows in () if self.pairs is None else self.pairs.to(cells.device):
            total = add(total, rows, halves)
        return total[..., :npix]


def _inverse(rows: Tensor, npix: int) -> Tensor:
    """For each of `npix` rows, where it stands in the flattened table, or -1."""
    rows = rows.flatten().long()
    (cells,) = (rows >= 0).nonzero(as_tuple=True)
    return rows.new_full((npix,), -1).index_put_((rows[cells],), cells)


class _Blocks(NamedTuple):
    inputs: _Gather  # from the source to (blocks, side with halo, side with halo)
    outputs: _Gather  # from (blocks, children, side, side) to the target
    output_shape: tuple[int, ...]

    @classmethod
    def of(cls, stencil: Stencil, source_key: str, target_key: str) -> "_Blocks":
        def build() -> _Blocks:
            source, target = Grid.from_key(source_key), Grid.from_key(target_key)
            coarse = source if stencil.shuffled else target
            side = coarse.nside if coarse.is_whole else min(coarse.nside, _BLOCK_SIDE)
            face, x, y = (p[:, None, None] for p in Block(side, side).origins(coarse, 1, _CPU))
            step, reach = stencil.stride, [dx for dx, _ in stencil.offsets]
            span = torch.arange(min(reach), step * (side - 1) + max(reach) + 1)
            cells = halo_cells(
                source, stencil.corners, face, step * x + span, step * y + span[:, None]
            )
            x, y = x + torch.arange(side), y + torch.arange(side)[:, None]
            outside = (x >= coarse.nside) | (y >= coarse.nside)
            scale = 2 if stencil.shuffled else 1
            x, y = (scale * part.clamp(max=coarse.nside - 1) for part in (x, y))
            children = (target.rows(face, x + n % 2, y + n // 2) for n in range(scale**2))
            written = torch.stack([rows.masked_fill(outside, -1) for rows in children], 1)
            outputs = _Gather.of(written.numel(), _inverse(written, target.npix))
            return cls(_Gather.of(source.npix, *cells[:2]), outputs, tuple(written.shape))

        return untraced(build)

    def apply(self, op: Callable[[Tensor], Tensor], x: Tensor, absent: float = 0) -> Tensor:
        """`op` takes images, and gives each of its channels once for every child."""
        count, children, *_ = self.output_shape
        out = op(self.inputs(x, absent).transpose(1, 2).flatten(0, 1))
        out = out.unflatten(1, (-1, children)).unflatten(0, (-1, count))
        return self.outputs(out.transpose(1, 2).flatten(2))

    def apply_adjoint(self, op: Callable[[Tensor], Tensor], x: Tensor, npix: int) -> Tensor:
        count, children, side, _ = self.output_shape
        cells = self.outputs.adjoint(x, count * children * side**2).unflatten(2, self.output_shape)
        out = op(cells.transpose(1, 2).flatten(0, 1).flatten(1, 2))
        return self.inputs.adjoint(out.unflatten(0, (-1, count)).transpose(1, 2), npix)


@_lowers("conv")
def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *settings: Any
) -> Tensor:
    key, source, target, adjoint, relu, groups = settings
    stencil, npix = Stencil.from_key(key), npix_of(target if adjoint else source)
    if stencil.shuffled:
        weight = weight.transpose(1, 2).flatten(0, 1).unflatten(2, (stencil.size, -1))
    if stencil.mirrored:
        weight = weight.flip(2, 3).mT
    blocks, signal = _Blocks.of(stencil, source, target), as_signal(x, npix)
    op: Any = planar.conv_transpose2d if adjoint else planar.conv2d

    def convolve(images: Tensor) -> Tensor:
        options = {"stride": stencil.stride, "dilation": stencil.dilation, "groups": groups}
        return op(images, weight.to(x.dtype), **options)

    if adjoint:
        out = blocks.apply_adjoint(convolve, signal, npix_of(source))
    else:
        out = blocks.apply(convolve, signal)
    out = in_form_of(x, npix, out if bias is None else out + bias.to(x.dtype)[:, None])
    out = out if residual is None else out + residual
    return out.relu() if relu else out


@_lowers("depthwise")
def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return _conv(x, weight, bias, None, *settings, False, x.shape[1])


@_lowers("mean_pool")
def _mean_pool(x: Tensor, key: str, source: str, target: str, _: bool) -> Tensor:
    stencil = Stencil.from_key(key)
    blocks = _Blocks.of(stencil, source, target)

    def mean(images: Tensor) -> Tensor:
        return planar.avg_pool2d(images, stencil.size, stencil.stride)

    present = untraced(lambda: blocks.apply(mean, torch.ones(1, 1, npix_of(source))))
    return blocks.apply(mean, x) / present.to(x)


@_lowers("max_pool")
def _max_pool(x: Tensor, key: str, source: str, target: str, _: bool) -> tuple[Tensor, Tensor]:
    stencil = Stencil.from_key(key)
    blocks = _Blocks.of(stencil, source, target)
    window = stencil.size, stencil.stride, 0, stencil.dilation

    def largest(images: Tensor) -> Tensor:
        return planar.max_pool2d(images, *window)

    def winners(images: Tensor) -> Tensor:
        cells = planar.max_pool2d(images, *window, return_indices=True)[1]
        count, side, _ = blocks.inputs.shape
        starts = torch.arange(count, device=x.device)[:, None, None, None] * side**2
        cells = (cells.unflatten(0, (-1, count)) + starts).flatten(0, 1)
        return blocks.inputs.rows.to(x.device)[cells].int()

    return blocks.apply(largest, x, -torch.inf), blocks.apply(winners, x, -torch.inf)


@_lowers("hierarchy")
def _hierarchy(x: Tensor, _: None, mode: str, coarse: str, fine: str, up: bool) -> Tensor:
    def build() -> tuple[_Gather, Tensor]:
        children = children_table(Grid.from_key(coarse), Grid.from_key(fine), _CPU)
        if not up:
            return _Gather.of(npix_of(fine), children), (children >= 0).sum(1)
        cells = _inverse(children, npix_of(fine))
        return _Gather.of(children.numel(), cells), (children >= 0).sum(1)

    gather, counts = untraced(build)
    if up and mode == "shuffle":
        return gather(x.unflatten(1, (-1, 4)).mT.flatten(2))
    if up:
        return gather(x[..., None].expand(-1, -1, -1, 4).flatten(2))
    if mode == "max":
        return gather(x, -torch.inf).amax(3)
    if mode == "shuffle":
        return gather(x).mT.flatten(1, 2)
    return gather(x).sum(3) / counts.to(x) if mode == "mean" else gather(x).sum(3)


@_lowers("bilinear")
def _bilinear(x: Tensor, coarse: str, fine: str, _: bool) -> Tensor:
    def build() -> tuple[_Gather, Tensor]:
        parts = bilinear_taps(Grid.from_key(coarse), Grid.from_key(fine))
        rows, weights = map(torch.cat, zip(*parts, strict=True))
        return _Gather.of(npix_of(coarse), rows), weights

    gather, weights = untraced(build)
    return (gather(x) * weights.to(x)).sum(3)


@_lowers("pad")
def _pad(x: Tensor, key: str, width: int, corners: str, _: bool) -> Tensor:
    def build() -> _Gather:
        grid = Grid.from_key(key)
        face, span = torch.arange(12)[:, None, None], torch.arange(-width, grid.nside + width)
        return _Gather.of(grid.npix, *halo_cells(grid, corners, face, span, span[:, None])[:2])

    return untraced(build)(x).flatten(2)


@_lowers("reorder")
def _reorder(x: Tensor, source: str, target: str) -> Tensor:
    rows = untraced(lambda: reorder_table(Grid.from_key(source), Grid.from_key(target), _CPU))
    return x.index_select(2, rows.to(x.device))
