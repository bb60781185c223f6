"""An SRCNN's layers on the sphere's CPU kernels, whose Winograd form is twice as fast as torch's.

Those kernels are 3x3, so a 5x5 layer runs on the image folded to half its size, with each 2x2 block
as one pixel. Features stay in that order, (batch, rows, columns, 2, 2, channels), for every layer.
"""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..functional.conv import sphere_conv2d
from ..geometry.grid import Grid
from ..geometry.plane import plane
from ..ops.layout import empty_signal
from ..ops.windows import WINDOW, windows

_ROWS_IN_CACHE = 8  # for each thread, of a tile's windows, which take a kilobyte a pixel


class CpuLayers:
    """`SRCNN._layers` for inference, with the weights as they are now."""

    def __init__(
        self, head: Tensor, head_bias: Tensor | None, body: nn.ModuleList, tail: Tensor
    ) -> None:
        self._rows = _ROWS_IN_CACHE * torch.get_num_threads()
        self._head, self._head_bias = head[..., None, None], head_bias
        (wide, bias), *self._narrow = [tuple(layer.parameters()) for layer in body]
        self._wide, self._tail = (_folded_weight(wide), bias.repeat(4)), _folded_weight(tail)

    def __call__(self, estimate: Tensor, residual: Tensor) -> Tensor:
        height, width = (size - WINDOW + 1 for size in estimate.shape[1:])
        blocks, pixels = _grids(-(-height // 2), -(-width // 2))

        def layer(features: Tensor, weight: Tensor, bias: Tensor | None, grid: Grid) -> Tensor:
            # What fills up an odd side must count as outside the image.
            if height % 2:
                features[:, -1, :, 1] = 0
            if width % 2:
                features[:, :, -1, :, 1] = 0
            signal = features.view(len(features), grid.npix, weight.shape[1]).mT
            out = sphere_conv2d(signal, weight, bias, grid=grid, relu=weight is not self._tail)
            return out.mT.view(*features.shape[:5], len(weight) * grid.npix // pixels.npix)

        if height % 2 or width % 2:
            filling = (0, width % 2, 0, height % 2)
            estimate, residual = (functional.pad(one, filling) for one in (estimate, residual))
        features = layer(self._first_layer(estimate, residual), *self._wide, blocks)
        for weight, bias in self._narrow:
            features = layer(features, weight, bias, pixels)
        out = layer(features, self._tail, None, blocks).transpose(2, 3)
        return out.flatten(3).flatten(1, 2)[:, :height, :width].float()

    def _first_layer(self, estimate: Tensor, residual: Tensor) -> Tensor:
        height, width = (size - WINDOW + 1 for size in estimate.shape[1:])
        like = self._head.new_empty(len(estimate))
        out = empty_signal(like, len(self._head), height * width).mT
        out = out.view(len(like), height // 2, width // 2, 2, 2, len(self._head))
        for top in range(0, height, self._rows):
            rows = slice(top, top + self._rows + WINDOW - 1)
            seen = windows(estimate[:, rows], residual[:, rows], self._head.dtype)
            grid = _strip_grid(*seen.shape[1:3])
            strip = sphere_conv2d(
                seen.flatten(1, 2).mT, self._head, self._head_bias, grid=grid, relu=True
            )
            folded = out[:, top // 2 : (top + self._rows) // 2].transpose(2, 3)
            folded.copy_(strip.mT.view(folded.shape))
        return out


_strip_grid = lru_cache(16)(plane)


@lru_cache(16)
def _grids(rows: int, columns: int) -> tuple[Grid, Grid]:
    """Of a folded image's blocks, and of its pixels."""
    plain = plane(2 * rows, 2 * columns)
    pixels = plain.pixels.view(rows, 2, columns, 2).transpose(1, 2).flatten()
    return plane(rows, columns), Grid(plain.nside, "xy", pixels)


def _folded_weight(weight: Tensor) -> Tensor:
    """The 3x3 weight that does to folded images what a 5x5 one does to plain ones."""
    padded = functional.pad(weight, (1, 1, 1, 1))
    by_output = [padded[..., 1 - y : 7 - y, 1 - x : 7 - x] for y in (0, 1) for x in (0, 1)]
    taps = torch.cat(by_output).unflatten(3, (3, 2)).unflatten(2, (3, 2))
    return taps.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
