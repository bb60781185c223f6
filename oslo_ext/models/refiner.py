"""The small planar network that has the last word on a denoised photo."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..geometry.plane import plane
from .drunet import SphereDRUNet
from .stored import StoredModel

_CELL = 12  # values: 2 x 2 pixels of 3 channels
_LARGEST = 8.0  # in sigmas: no input to the layers, and nothing taken for noise, is larger
_LOST_GAIN = 4.0  # resampling loses little of the noise
_OPPONENT = ((1, 1, 1), (1, 0, -1), (1, -2, 1))  # brightness and two colour differences


class Refiner(StoredModel):
    """Judges which part of what a first pass took from a photo was noise, and not detail.

    It works on cells of 2 x 2 pixels, and gives each value two gates and a correction.
    """

    stored_as = "photo_refiner"
    opponent: Tensor

    def __init__(self, widths: Sequence[int] = (32, 64), blocks: Sequence[int] = (1, 2)) -> None:
        super().__init__()
        self.config = {"widths": list(widths), "blocks": list(blocks)}
        self.step = 2 ** len(widths)
        self.layers = SphereDRUNet(3 * _CELL, widths, blocks, scale_kernel=2)
        self.layers.tail.weight.data.mul_(0.1)
        colours = functional.normalize(torch.tensor(_OPPONENT, dtype=torch.float32, device="cpu"))
        self.register_buffer("opponent", torch.block_diag(*[colours] * 4), persistent=False)

    def forward(self, lost: Tensor, removed: Tensor, kept: Tensor) -> Tensor:
        """The noise, from three parts that add up to the photo: what resampling lost, and what the
        denoiser removed and kept. All are (batch, height, width, 3), in sigmas, with sides that
        are multiples of `step`."""
        lost, removed, kept = (_cells(part) @ self.opponent.T for part in (lost, removed, kept))
        _, height, width, _ = kept.shape
        around = functional.avg_pool2d(kept.permute(0, 3, 1, 2), 3, 1, 1, count_include_pad=False)
        kept -= around.permute(0, 2, 3, 1) @ kept.new_ones(3).diag().repeat(4, 4).div_(4)
        inputs = torch.cat([lost * _LOST_GAIN, removed, kept], 3)
        inputs /= inputs.abs().div_(_LARGEST).add_(1)
        with torch.autocast(kept.device.type, torch.float16, kept.is_cuda and not self.training):
            outputs = self.layers(inputs.flatten(1, 2).mT, 1.0, plane(height, width))
        *gates, correction = outputs.mT.float().unflatten(1, (height, width)).chunk(3, 3)

        # Where the denoiser changed nothing, nothing is corrected.
        noise = correction * removed.abs().sum(3, keepdim=True).clamp_(max=1)
        for part, gate in zip((lost, removed), gates, strict=True):
            noise.addcmul_(part.clamp_(-_LARGEST, _LARGEST), (gate + 1).mul_(2).sigmoid_())
        return _pixels(noise @ self.opponent)


def _cells(images: Tensor) -> Tensor:
    batch, height, width, _ = images.shape
    return images.reshape(batch, height // 2, 2, width // 2, 6).transpose(2, 3).flatten(3)


def _pixels(cells: Tensor) -> Tensor:
    batch, height, width, _ = cells.shape
    return cells.unflatten(3, (2, 6)).transpose(2, 3).reshape(batch, 2 * height, 2 * width, 3)
