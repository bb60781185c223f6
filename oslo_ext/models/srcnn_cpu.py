"""An SRCNN's layers on the sphere's CPU kernels, whose Winograd form is twice as fast as torch's.

Those kernels are 3x3, so a 5x5 layer runs on the image folded to half its size. Images here are
(batch, height, width, channels).
"""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..functional.conv import sphere_conv2d
from ..geometry.grid import Grid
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
        tops = range(0, height, self._rows)
        features = torch.cat([self._first_layer(estimate, residual, top) for top in tops], 1)
        features = _unfolded(_conv3x3(features, *self._wide, relu=True), height, width)
        for weight, bias in self._narrow:
            features = _conv3x3(features, weight, bias, relu=True)
        out = _conv3x3(_folded(features), self._tail, None, relu=False)
        return _unfolded(out, height, width)[..., 0].float()

    def _first_layer(self, estimate: Tensor, residual: Tensor, top: int) -> Tensor:
        rows = slice(top, top + self._rows + WINDOW - 1)
        seen = windows(estimate[:, rows], residual[:, rows], self._head.dtype).permute(0, 3, 1, 2)
        # The dilation changes only the library: to oneDNN, which is far faster here than MKL.
        features = functional.conv2d(seen, self._head, self._head_bias, dilation=2).relu_()
        return _folded(features.permute(0, 2, 3, 1))


@lru_cache(16)
def _rectangle(height: int, width: int) -> Grid:
    """Part of one face is a planar image, and what lies outside it counts as zero."""
    return Grid.block(2 * max(height, width), 0, range(width), range(height))


def _conv3x3(image: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    size = image.shape[1:3]
    out = sphere_conv2d(image.flatten(1, 2).mT, weight, bias, grid=_rectangle(*size), relu=relu)
    return out.mT.unflatten(1, size)


def _folded(image: Tensor) -> Tensor:
    """Each 2x2 block as one pixel, with four times the channels."""
    batch, height, width, channels = image.shape
    if height % 2 or width % 2:
        image = functional.pad(image, (0, 0, 0, width % 2, 0, height % 2))
    blocks = image.reshape(batch, -(-height // 2), 2, -(-width // 2), 2 * channels)
    return blocks.transpose(2, 3).flatten(3)


def _unfolded(blocks: Tensor, height: int, width: int) -> Tensor:
    batch, rows, columns, channels = blocks.shape
    image = blocks.unflatten(3, (2, -1)).transpose(2, 3)
    return image.reshape(batch, 2 * rows, 2 * columns, channels // 4)[:, :height, :width]


def _folded_weight(weight: Tensor) -> Tensor:
    """The 3x3 weight that does to folded images what a 5x5 one does to plain ones."""
    padded = functional.pad(weight, (1, 1, 1, 1))
    by_output = [padded[..., 1 - y : 7 - y, 1 - x : 7 - x] for y in (0, 1) for x in (0, 1)]
    taps = torch.cat(by_output).unflatten(3, (3, 2)).unflatten(2, (3, 2))
    return taps.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
