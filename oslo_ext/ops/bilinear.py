"""Bilinear upsampling and its adjoint, as tables for the regridding kernels."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..geometry.grid import Grid, npix_of
from ..geometry.halo import halo_cells
from . import tables, taps
from .layout import empty_signal, pixel_major
from .registry import LinearOp

_PIXELS_AT_ONCE = 2**17  # bounds the int64 temporaries


def bilinear_taps(coarse: Grid, fine: Grid) -> Iterator[tuple[Tensor, Tensor]]:
    """For runs of fine pixels: the four coarse rows around each, and weights that sum to 1 over
    those that exist."""
    scale, corner = fine.nside // coarse.nside, torch.arange(4)
    steps = torch.stack([corner % 2, corner // 2])[:, None]
    for places in torch.stack(fine.places())[..., None].split(_PIXELS_AT_ONCE, 1):
        centres = (places[1:].double() + 0.5) / scale - 0.5
        cells = centres.floor().long() + steps
        face, inside = places[0].expand(-1, 4), cells.clamp(0, coarse.nside - 1)
        rows, outside = coarse.rows(face, *inside).long(), (cells != inside).any(0)
        rows[outside] = halo_cells(coarse, "zero", face[outside], *cells[:, outside]).first
        weights = (1 - (cells - centres).abs()).prod(0) * (rows >= 0)
        yield rows, weights / weights.sum(1, keepdim=True)


def _output(x: Tensor, coarse: str, fine: str, adjoint: bool) -> Tensor:
    return empty_signal(x, x.shape[1], npix_of(coarse if adjoint else fine))


def _kernel(x: Tensor, coarse: str, fine: str, adjoint: bool) -> Tensor:
    dtype = taps.weight_dtype(x)

    def build() -> tuple[Any, list[Tensor]]:
        corners = bilinear_taps(Grid.from_key(coarse), Grid.from_key(fine))
        table = taps.joined(corners, dtype).to(x.device)
        if adjoint:
            table = taps.transposed(table, npix_of(coarse))
        return table, [item for item in table if isinstance(item, Tensor)]

    out = _output(x, coarse, fine, adjoint)
    if out.numel():
        table = tables.cached(("bilinear", coarse, fine, adjoint, dtype), x.device, build)
        table.launch(taps.Pass.SUM, out, pixel_major(x))
    return out


class Bilinear(LinearOp, name="bilinear", kernel=_kernel, output=_output):
    """From the coarse grid to the fine one."""
