"""The bilateral filter on float32 or float64 images and spherical signals, and its gradients."""

from typing import Any

import torch
from torch import Tensor

from ..geometry.discs import DiscTiles, disc_reach, disc_tiles, pixel_angle
from ..geometry.grid import Grid
from . import native, tables
from .layout import empty_signal
from .registry import Op, Tensors, run


class _Plane:
    """How a call's tensors reach the kernels, which take images."""

    places: Tensor | None = None
    angle = 0.0

    def __init__(self, radius: float, square: bool) -> None:
        self.reach, self.radius_squared = int(radius), radius**2 * (2 if square else 1)

    def image(self, values: Tensor) -> Tensor:
        return values

    def mask(self, mask: Tensor | None, batch: int) -> Tensor | None:
        return mask

    def target(self, out: Tensor) -> Tensor:
        return out

    def finish(self, target: Tensor, out: Tensor) -> None:
        pass


class _Sphere(_Plane):
    """Each tile of each sample is an image. Results are kept only inside the tiles' halos."""

    def __init__(self, radius: float, grid: Grid, like: Tensor) -> None:
        def build() -> tuple[Any, list[Tensor]]:
            parts = [part.to(like.device) for part in disc_tiles(grid, self.reach, like.dtype)]
            return DiscTiles(*parts), parts

        self.reach, self.radius_squared = disc_reach(grid.nside, radius), radius**2
        self._tiles = tables.cached(("discs", grid.key, self.reach, like.dtype), like.device, build)
        self.places, self.angle = self._tiles.places, pixel_angle(grid.nside)

    def _as_images(self, cells: Tensor) -> Tensor:
        return cells.view(-1, *self._tiles.rows.shape[1:], cells.shape[2]).permute(0, 3, 1, 2)

    def image(self, values: Tensor) -> Tensor:
        return self._as_images(values.mT.index_select(1, self._tiles.rows.flatten()))

    def mask(self, mask: Tensor | None, batch: int) -> Tensor:
        present = self._tiles.present.repeat(batch, 1, 1, 1)
        return present if mask is None else present & self.image(mask)

    def target(self, out: Tensor) -> Tensor:
        return self._as_images(out.new_empty(len(out), self._tiles.rows.numel(), out.shape[1]))

    def finish(self, target: Tensor, out: Tensor) -> None:
        cells = target.permute(0, 2, 3, 1).view(len(out), -1, out.shape[1])
        torch.index_select(cells, 1, self._tiles.cells, out=out.mT)


def _launch(arguments: tuple[Any, ...], known: list[Tensor], wanted: list[Tensor | None]) -> None:
    """`known` and then `wanted` are the binding's last six tensors."""
    x, guide, mask, sigmas, sigma_space, sigma_range, radius, square, grid = arguments
    layout = _Sphere(radius, Grid.from_key(grid), x) if grid else _Plane(radius, square)
    targets = [None if out is None else layout.target(out) for out in wanted]
    native.launch(
        "bilateral",
        layout.image(x),
        None if guide is None else layout.image(guide),
        layout.mask(mask, len(x)),
        *(layout.places, sigmas, sigma_space, sigma_range),
        *(layout.reach, layout.radius_squared, layout.angle),
        *map(layout.image, known),
        *targets,
    )
    for target, out in zip(targets, wanted, strict=True):
        if target is not None and out is not None:
            layout.finish(target, out)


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
        _launch(arguments, [], [out, total if for_gradients else None, None, None, None, None])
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
    _launch(arguments, [out, total, grad], [grad_x, None if guide is None else grad_guide, shares])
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
