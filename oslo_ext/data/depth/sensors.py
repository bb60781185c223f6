"""What depth sensors do to a clean patch, in units of the noise that `denoise_depth` would measure.

These are models of each sensor's errors, not of its optics, and no script fits their ranges to a
real one. Each gives (measured, truth). A sensor that blurs edges has them blurred in its truth
too, or the networks would invent sharp ones.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .scenes import Dice


def white_noise(clean: Tensor, dice: Dice) -> tuple[Tensor, Tensor]:
    """The paper's noise, with the error of its estimate."""
    return clean + dice.normal(clean.shape[-1]) * dice.uniform(0.96, 1.04), clean


def structured_light(clean: Tensor, dice: Dice) -> tuple[Tensor, Tensor]:
    """Matching a dot pattern correlates the noise, and disparity comes in coarse steps."""
    size, step = clean.shape[-1], dice.uniform(0.9, 2.4)
    noise = _mixture(dice, size, (0.4, 1.2), (1.2, 3)) * (1 - step**2 / 12).sqrt()
    truth = _softened(clean, dice.uniform(-1, 1))
    measured = _quantised(truth + noise * _unevenness(dice, size, 0.2), step, dice)
    return measured.masked_fill(_shadows(clean, dice), math.nan), truth


def block_matching(clean: Tensor, dice: Dice) -> tuple[Tensor, Tensor]:
    """Stereo: wide waves, which are higher where the scene has less texture, and round edges. The
    camera's own edge-preserving filter may turn slopes into small cliffs."""
    size = clean.shape[-1]
    noise = _mixture(dice, size, (0.5, 2), (1.5, 4)) * _unevenness(dice, size, 0.5)
    truth = _softened(clean, dice.uniform(0, 3.5))
    waves = truth + noise
    ragged = waves + _blurred_noise(dice, size, 0.6, 2) * dice.uniform(0, 1)
    cliffs = _quantised(ragged, dice.uniform(2.5, 8), dice) - waves
    filtered = (dice.smooth_field(5, size) + 0.5).clamp(0, 0.8) * dice.chance(0.5)
    measured = _quantised(waves + cliffs * filtered, dice.log_uniform(0.02, 1.5), dice)
    return measured.masked_fill(_shadows(clean, dice), math.nan), truth


def whole_pixel_stereo(clean: Tensor, dice: Dice) -> tuple[Tensor, Tensor]:
    """Terraces with little noise or none, which count as noise of half their height."""
    ragged = _blurred_noise(dice, clean.shape[-1], 0.3, 2) * dice.uniform(-0.4, 0.5).clamp(min=0)
    return _quantised(clean + ragged, dice.uniform(1.5, 2.5), dice), clean


def time_of_flight(clean: Tensor, dice: Dice) -> tuple[Tensor, Tensor]:
    """Fine noise that follows each surface's brightness, and pixels that mix two surfaces."""
    size = clean.shape[-1]
    noise = _mixture(dice, size, (0.2, 0.7), (0.6, 2.5)) * _unevenness(dice, size, 0.4)
    truth = _softened(clean, dice.uniform(-0.5, 0.8))
    return _quantised(truth + noise, dice.log_uniform(0.05, 1.5), dice), truth


def coarser_scale(clean: Tensor, dice: Dice) -> tuple[Tensor, Tensor]:
    """Every third pixel of a map that has been denoised once: only its wide noise is left."""
    size = clean.shape[-1]
    noise = _mixture(dice, size, (0.4, 1), (0.7, 2)) * _unevenness(dice, size, 0.35)
    truth = _softened(clean, dice.uniform(-1, 1.5))
    return truth + noise, truth


def holes(dice: Dice, size: int) -> Tensor:
    missing = dice.uniform(0, 0.35) * dice.chance(0.15)
    missing = torch.where(dice.chance(0.04), 1 - dice.log_uniform(0.03, 0.65), missing)
    scattered = dice.uniform(size=size) < missing
    fine, coarse = (dice.smooth_field(max(size // width, 2), size) for width in (4, 16))
    blobs = torch.where(dice.chance(0.5), fine, coarse) > dice.uniform(0.4, 1.6)
    return scattered | (blobs & dice.chance(0.15))


def _gaussian_rows(size: int, width: Tensor) -> Tensor:
    """For each patch, the (size, size) matrix that blurs an axis, before it is normalised."""
    at = torch.arange(size, device=width.device)
    return torch.exp(-0.5 * ((at[:, None] - at) / width.clamp(min=0.05)) ** 2)


def _blurred_noise(dice: Dice, size: int, narrowest: float, widest: float) -> Tensor:
    """Of unit variance, and a little wider along one axis than along the other."""
    width, stretch = dice.log_uniform(narrowest, widest), dice.log_uniform(0.75, 1.33)
    down, across = (
        functional.normalize(_gaussian_rows(size, one), dim=2)
        for one in (width * stretch, width / stretch)
    )
    return down @ dice.normal(size) @ across.mT


def _mixture(dice: Dice, size: int, fine: tuple[float, float], wide: tuple[float, float]) -> Tensor:
    """Noise of unit variance, shared at random between two widths, each from its range."""
    angle = dice.uniform(0.3, math.pi / 2)
    narrow, broad = _blurred_noise(dice, size, *fine), _blurred_noise(dice, size, *wide)
    return narrow * angle.cos() + broad * angle.sin()


def _unevenness(dice: Dice, size: int, spread: float) -> Tensor:
    """A factor near 1: one figure for each distance cannot be right all over a frame."""
    return (dice.uniform(0, spread) * dice.smooth_field(3, size) + dice.uniform(-0.4, 0.2)).exp()


def _softened(clean: Tensor, width: Tensor) -> Tensor:
    """Blurred by `width` pixels, where that is positive."""
    blur = functional.normalize(_gaussian_rows(clean.shape[-1], width), p=1, dim=2)
    return blur @ clean @ blur.mT


def _quantised(depth: Tensor, step: Tensor, dice: Dice) -> Tensor:
    phase = dice.uniform()
    return ((depth / step + phase).round() - phase) * step


def _shadows(clean: Tensor, dice: Dice) -> Tensor:
    """The band beside a high step that only one of two viewpoints sees."""
    edges = functional.pad(clean.diff(dim=2) > dice.log_uniform(20, 200), (1, 4))
    return edges.unfold(2, 5, 1).any(3) & dice.chance(0.4)
