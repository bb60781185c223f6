"""What JPEG does to an image, in torch, so that it runs on a GPU."""

import torch
from torch import Tensor
from torch.nn import functional

from ..models.meter import TO_YCBCR, dct_matrix
from .draws import constant, mix_channels

# The example tables of ITU-T T.81, annex K, which most encoders scale.
_LUMA = (
    (16, 11, 10, 16, 24, 40, 51, 61),
    (12, 12, 14, 19, 26, 58, 60, 55),
    (14, 13, 16, 24, 40, 57, 69, 56),
    (14, 17, 22, 29, 51, 87, 80, 62),
    (18, 22, 37, 56, 68, 109, 103, 77),
    (24, 35, 55, 64, 81, 104, 113, 92),
    (49, 64, 78, 87, 103, 121, 120, 101),
    (72, 92, 95, 98, 112, 100, 103, 99),
)
_CHROMA = (
    (17, 18, 24, 47, 99, 99, 99, 99),
    (18, 21, 26, 66, 99, 99, 99, 99),
    (24, 26, 56, 99, 99, 99, 99, 99),
    (47, 66, 99, 99, 99, 99, 99, 99),
    *((99,) * 8,) * 4,
)
_TO_RGB = ((1, 0, 1.402), (1, -0.344136, -0.714136), (1, 1.772, 0))


def compress(image: Tensor, quality: float, halve_chroma: bool) -> Tensor:
    """(3, height, width) in [0, 1], with sides that are multiples of 16, after a round trip."""
    luma, chroma = mix_channels(TO_YCBCR, image * 255 - 128).split([1, 2])
    luma = _quantised(luma, _LUMA, quality)
    if halve_chroma:
        chroma = _quantised(functional.avg_pool2d(chroma, 2), _CHROMA, quality)
        chroma = functional.interpolate(chroma[None], scale_factor=2, mode="bilinear")[0]
    else:
        chroma = _quantised(chroma, _CHROMA, quality)
    return (mix_channels(_TO_RGB, torch.cat([luma, chroma])) + 128).round().clamp(0, 255) / 255


def _quantised(planes: Tensor, table: tuple[tuple[int, ...], ...], quality: float) -> Tensor:
    scale = 50 / quality if quality < 50 else 2 - quality / 50
    steps = constant(table, planes.device).flatten().mul(scale).round().clamp(1, 255)
    dct = torch.kron(*[dct_matrix(8, planes.device)] * 2)
    blocks = planes.unflatten(2, (-1, 8)).unflatten(1, (-1, 8)).transpose(2, 3)
    levels = (blocks.reshape(-1, 64) @ (dct.T / steps)).round()
    return (levels @ (steps[:, None] * dct)).view(blocks.shape).transpose(2, 3).reshape_as(planes)
