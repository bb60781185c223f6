"""Reads a photo's noise and sharpness from a sample of its patches."""

import math

import torch
from torch import Tensor

from ...models.meter import PATCH, NoiseMeter, described, spectra
from ..devices import shipped_on
from .image_blocks import mirrored, values_at

_MAX_PATCHES = 4096
_SOFT_SCALE, _SHARP_SCALE = 3 / 4, 8 / 7
# The power of a photo's finest quarter of frequencies, over sigma squared. White noise has 0.44.
_SOFT_BELOW, _SHARP_BETWEEN = 0.25, (0.48, 2.5)


def sample_patches(photo: Tensor) -> Tensor:
    """Evenly spread float32 (patches, channels, PATCH, PATCH) of (height, width, channels). They
    lie on a JPEG's blocks, and away from the rows that the poles stretch."""
    height, width, _ = photo.shape
    down, across = max(height // PATCH, 1), max(width // PATCH, 1)
    polar = down // 6
    thinning = max(math.sqrt((down - 2 * polar) * across / _MAX_PATCHES), 1)

    def spread(first: int, cells: int, size: int) -> Tensor:
        count = min(4 * math.ceil(cells / thinning / 4), cells)  # alike in each quarter
        chosen = first + torch.arange(count, device=photo.device) * cells // count
        return mirrored(chosen[:, None] * PATCH + torch.arange(PATCH, device=photo.device), size)

    lines, columns = spread(polar, down - 2 * polar, height), spread(0, across, width)
    patches = values_at(photo, lines[:, None, :, None], columns[:, None, :])
    return patches.flatten(0, 1).permute(0, 3, 1, 2).contiguous()


def without_blanks(patches: Tensor) -> Tensor:
    """As many patches, with others repeated where there was padding or blown-out sky. If all are
    blank, they are zeros."""
    across, down = ((patches.diff(dim=dim) == 0).all(1) for dim in (3, 2))
    blank = across.all(2).any(1) | down.all(1).any(1)  # a line or a column is of one colour
    kept, count = blank.byte().argsort(stable=True), len(patches)
    chosen = kept[torch.arange(count, device=kept.device) * (count - blank.sum()) // count]
    return patches[chosen] * ~blank.all()


def best_sigma(patches: Tensor) -> Tensor:
    """The sigma that should denoise their photo best, without waiting for a GPU."""
    patches = without_blanks(patches)
    with torch.no_grad(), torch.autocast(patches.device.type, enabled=False):
        features, unit = described(patches)
        sigma = unit * shipped_on(patches.device, NoiseMeter)(features[None])[0].exp()
    return sigma * patches.any()


def working_scale(patches: Tensor, sigma: float) -> float:
    """A factor on the resolution that the denoiser works at.

    If the finest detail is faint beside `sigma`, the noise is coarse too, and the denoiser does
    better on fewer pixels. More pixels help to tell detail from noise that is about as strong.
    """
    power = spectra((patches - patches.mean((2, 3), keepdim=True)) / sigma).square().mean((0, 1))
    held = round(_SOFT_SCALE * PATCH)
    power[:held, :held] = 0
    finest, (low, high) = float(power.mean()), _SHARP_BETWEEN
    return _SOFT_SCALE if finest < _SOFT_BELOW else _SHARP_SCALE if low < finest < high else 1.0
