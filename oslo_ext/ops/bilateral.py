"""The bilateral filter on float32 or float64 images and spherical signals, and its gradients."""

from typing import Any

import torch
from torch import Tensor

from ..geometry.discs import DiscTiles, disc_reach, disc_tiles, pixel_angle
from ..geometry.grid import Grid
from . import native, tables
from .layout import empty_signal
from .registry import Op, Tensors, run

_SPAN_ROWS, _SPAN_COLUMNS = 8, 16  # as in csrc/common/bilateral.h


def _spans(tiles: DiscTiles, reach: int, radius: float) -> Tensor | None:
    """A disc covers a third of the square that is sure to hold it. These spare the CPU the rest."""
    count, _, side, _ = tiles.targets.shape
    if side < _SPAN_COLUMNS or tiles.sources.shape[2] != side + 2 * reach:
        return None
    blocks = -(-side // _SPAN_ROWS), -(-side // _SPAN_COLUMNS)
    spans = torch.empty(count, *blocks, 2 * reach + 1, 2, dtype=torch.int32)
    positions = tiles.positions.float().masked_fill(tiles.sources < 0, torch.nan)
    native.launch("bilateral_spans", positions, reach, radius**2, spans)
    return spans


def _sphere(key: str, radius: float, like: Tensor) -> tuple[tuple[Any, ...], int]:
    """The binding's SphereTables, and how many cells the window reaches."""

    def build() -> tuple[Any, list[Tensor]]:
        grid = Grid.from_key(key)
        reach = disc_reach(grid.nside, radius)
        tiles = disc_tiles(grid, reach, like.dtype)
        spans = None if native.backend(like.device) == "cuda" else _spans(tiles, reach, radius)
        parts = [part.to(like.device) for part in tiles]
        held = parts if spans is None else [*parts, spans]
        return ((*parts, pixel_angle(grid.nside), spans), reach), held

    return tables.cached(("discs", key, radius, like.dtype), like.device, build)


def _launch(arguments: tuple[Any, ...], results: list[Tensor | None]) -> None:
    """`results` are the binding's last six tensors."""
    x, guide, mask, sigmas, sigma_space, sigma_range, radius, square, grid = arguments
    sphere, reach = _sphere(grid, radius, x) if grid else (None, int(radius))
    images: list[Any] = [x, guide, mask, *results]
    if grid:
        images = [None if signal is None else signal.unsqueeze(2) for signal in images]
    window = sigma_space, sigma_range, reach, radius**2 * (2 if square else 1)
    native.launch("bilateral", *images[:3], sigmas, sphere, *window, *images[3:])


def _empty(like: Tensor, channels: int) -> Tensor:
    if like.dim() == 3:
        return empty_signal(like, channels, like.shape[2])
    if channels == like.shape[1]:
        return torch.empty_like(like)
    return like.new_empty(like.shape[0], channels, *like.shape[2:])


def _outputs(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    for_gradients = rest[-1]
    return _empty(x, x.shape[1]), _empty(x, int(for_gradients))


def _kernel(
    x: Tensor,
    guide: Tensor | None,
    mask: Tensor | None,
    sigmas: Tensor | None,
    sigma_space: float,
    sigma_range: float,
    radius: float,
    square: bool,
    grid: str,
    for_gradients: bool,
) -> tuple[Tensor, Tensor]:
    out, total = _outputs(x, for_gradients)
    if out.numel():
        arguments = (x, guide, mask, sigmas, sigma_space, sigma_range, radius, square, grid)
        _launch(arguments, [out, total if for_gradients else None, None, None, None, None])
    return out, total


def _gradient_outputs(x: Tensor, guide: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    grad_guide = x.new_empty(0) if guide is None else _empty(guide, guide.shape[1])
    return _empty(x, x.shape[1]), grad_guide, _empty(x, 2)


def _gradient_kernel(
    x: Tensor,
    guide: Tensor | None,
    mask: Tensor | None,
    sigmas: Tensor | None,
    out: Tensor,
    total: Tensor,
    grad: Tensor,
    sigma_space: float,
    sigma_range: float,
    radius: float,
    square: bool,
    grid: str,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, grad_guide, shares = _gradient_outputs(x, guide)
    if not x.numel():
        return grad_x, grad_guide.zero_(), shares.zero_()
    arguments = (x, guide, mask, sigmas, sigma_space, sigma_range, radius, square, grid)
    _launch(arguments, [out, total, grad, grad_x, None if guide is None else grad_guide, shares])
    return grad_x, grad_guide, shares


class _Gradients(Op, name="bilateral_gradients", kernel=_gradient_kernel, output=_gradient_outputs):
    """The gradients of `x` and of the guide, and each pixel's share in those of both sigmas."""


class Bilateral(Op, name="bilateral", kernel=_kernel, output=_outputs):
    """Returns the filtered `x` and, `for_gradients`, each pixel's sum of weights.

    `sigmas` holds both sigmas on the device, and replaces the two numbers. The window is a disc of
    `radius`, or the `square` around that. `grid` is a Grid's key, or empty for images.
    """

    @staticmethod
    def saved(inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> Tensors:
        return *inputs[:4], *output

    @classmethod
    def backward(cls, ctx: Any, grad: Tensor | None, _: Tensor | None) -> Tensors:
        if grad is None:
            return []
        grad_x, grad_guide, shares = run(_Gradients, *ctx.saved_tensors, grad, *ctx.settings[:-1])
        _, wants_guide, _, wants_sigmas = ctx.needs_input_grad[:4]
        grad_sigmas = shares.sum([0, *range(2, shares.dim())]) if wants_sigmas else None
        return grad_x, grad_guide if wants_guide else None, None, grad_sigmas
