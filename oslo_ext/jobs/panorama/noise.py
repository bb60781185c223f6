"""Measures the noise in an image from its flattest patches."""

import math
from functools import cache

import torch
from torch import Tensor

_PATCH = 16
_MAX_PATCHES = 8192
_BRIGHTNESS_BINS = 8
_FLATTEST = 0.1  # the share of each bin that is measured
_DRAWN = 0.3  # noise makes fewer than this share of pixels equal to their neighbour
_HIDDEN = 4  # times the white noise in colour: anything stronger may be grey noise, such as grain
_WHITE_WITHIN = 1.25  # noise is white unless all bands hold this much more than the finest does


@cache
def dct_matrix(size: int, device: torch.device) -> Tensor:
    """The orthonormal DCT-II: one row for each frequency."""
    index = torch.arange(size, dtype=torch.float64, device="cpu")
    matrix = torch.cos(math.pi * index[:, None] * (index + 0.5) / size)
    return (matrix / matrix.norm(dim=1, keepdim=True)).to(device, torch.float32)


def sample_patches(images: Tensor, parts: int = 1) -> Tensor:
    """Evenly spread float32 (patches, channels, size, size) of (n, height, width, channels), at the
    same columns in each of `parts` equal parts of the width."""
    count, height, width, channels = images.shape
    parts = parts if width >= 4 * parts else 1
    size = min(_PATCH, height, width // parts)
    thinning = max(math.sqrt(count * height * width / size**2 / _MAX_PATCHES), 1)

    def spread(length: int, parts: int) -> Tensor:
        each = max(int(length // parts / size / thinning), 1)
        index = torch.arange(parts * each, device=images.device)
        starts = index // each * (length // parts) + index % each * (length // parts // each)
        return starts[:, None] + torch.arange(size, device=images.device)

    rows, columns = spread(height, 1)[:, None, :, None], spread(width, parts)[:, None, :]
    if images.dtype == torch.uint16:  # which torch cannot index on every device
        patches = images.view(torch.int16)[:, rows, columns].int() & 0xFFFF
    else:
        patches = images[:, rows, columns]
    return patches.reshape(-1, size, size, channels).permute(0, 3, 1, 2).float()


def photo_noise(photo: Tensor) -> Tensor:
    """`patch_noise` of (height, width, channels), less the rows that the poles stretch."""
    polar = photo.shape[0] // 6 if photo.shape[0] >= 3 * _PATCH else 0
    # In quarters, so that a quarter turn changes nothing.
    return patch_noise(sample_patches(photo[None, polar : photo.shape[0] - polar], parts=4))


def _without_blanks(patches: Tensor) -> Tensor:
    """As many patches, with others repeated in place of padding and blown-out sky.

    Blank patches stay if the others are flat in part too, as in a drawing: that has no noise.
    """
    across, down = ((patches.diff(dim=dim) == 0).all(1) for dim in (3, 2))
    blank = across.all(2).any(1) | down.all(1).any(1)  # a row or a column is of one colour
    equal = across.float().mean((1, 2)).masked_fill(blank, math.nan)
    blank &= equal.nanmedian(0).values < _DRAWN
    kept, count = blank.byte().argsort(stable=True), len(patches)
    return patches[kept[torch.arange(count, device=kept.device) * (count - blank.sum()) // count]]


def patch_noise(patches: Tensor) -> Tensor:
    """The typical standard deviation of the noise, without waiting for a GPU."""
    count, channels, size, _ = patches.shape
    if count == 0 or size < 4:
        return patches.new_zeros(())
    patches = _without_blanks(patches)
    means = patches.mean((2, 3), keepdim=True)
    varying, brightness = patches - means, means.mean((1, 2, 3))
    scale = varying.abs().amax().clamp(min=1e-30)  # keeps squares within float32
    dct = dct_matrix(size, patches.device)
    spectra = dct @ (varying / scale) @ dct.T
    level, _ = _flat_level(spectra.square().mean(1), brightness)
    if channels > 1:
        # Most texture is grey, so where it covers everything, white noise still shows in colour.
        colour = spectra - spectra.mean(1, keepdim=True)
        seen, is_white = _flat_level(colour.square().sum(1) / (channels - 1), brightness)
        level = seen.where(is_white & (seen < level) & (level < _HIDDEN * seen), level)
    return scale * level


def _flat_level(power: Tensor, brightness: Tensor) -> tuple[Tensor, Tensor]:
    """From (patches, size, size) squared DCT coefficients: the noise, and whether it is white.

    Half of a patch's coefficients say whether it is flat, and the other half are measured, so that
    the choice does not favour patches whose noise happens to be weak. A camera's noise varies with
    brightness: each range of brightness is measured by itself, and the median is taken.
    """
    count, size, _ = power.shape
    index = torch.arange(size, device=power.device)
    frequency = (index[:, None] + index).flatten()
    half = frequency % 2 == 0
    bands = torch.stack([frequency > size // 8, frequency >= size - 1])
    masks = torch.stack([bands & half, bands & ~half], 1).float()
    energy = power.flatten(1) @ (masks / masks.sum(-1, keepdim=True)).flatten(0, 1).T

    bins = min(_BRIGHTNESS_BINS, max(count // 64, 1))
    by_brightness = brightness.argsort()[: count // bins * bins]
    energy = energy[by_brightness].view(bins, -1, 2, 2)  # bin, patch, band, half
    kept = max(int(energy.shape[1] * _FLATTEST), 1)
    flattest = energy[:, :, :1].argsort(1)[:, :kept].expand(-1, -1, 2, -1)
    levels = energy.flip(-1).gather(1, flattest).mean((1, 3)).sort(0).values[(bins - 1) // 2].sqrt()
    whole, finest = levels[0], levels[1]
    is_white = whole < _WHITE_WITHIN * finest
    return finest.where(is_white, whole), is_white
