"""A Wiener filter for any part of the sky, which learns the spectrum from the map itself."""

import torch
from torch import Tensor

from ...geometry.grid import Grid
from .pyramid import Pyramid, local_mean
from .risk import NUDGE

_STANDS_OUT = 6.0  # times a band's usual power: more than this is a source or an edge
_BRIGHT = 4.0  # sigmas from the sky around it


class Wiener:
    """Splits a map into two bands for each scale, and takes each band's share of noise.

    Args:
        signal: (2, pixels), a map and its probe: random noise of the same size as the map's.
        weights: (1, pixels), the inverse of the noise's variance, and 0 in the holes.

    Attributes, which are pairs as in risk.py:
        details: what each scale adds to the map. Their sum fills its holes smoothly.
        change: what to add to the map.
    """

    def __init__(self, pyramid: Pyramid, signal: Tensor, weights: Tensor) -> None:
        self.pyramid, self.signal, self.weights = pyramid, signal, weights
        self.details, noises = [], []
        for scale, grid in enumerate(pyramid.grids[:-1]):
            # A second pass over what each step leaves keeps wide waves out of the finer bands.
            smooth, spread = local_mean(signal, weights, grid)
            smooth = smooth + local_mean(signal - smooth, weights, grid)[0]
            coarse, coarse_weights = pyramid.reduced(smooth, spread, scale)
            coarse += pyramid.reduced(smooth - pyramid.enlarged(coarse, scale), spread, scale)[0]
            fine = (signal - smooth) * (weights > 0)
            wide = (smooth - pyramid.enlarged(coarse, scale)) * (spread > 0)
            fine_noise, unusual = _noise(fine, weights, grid)
            self.details.append(_pair(fine + wide))
            noises.append(fine_noise + _noise(wide, spread, grid)[0])
            if scale == 0:
                self._unusual = unusual
            signal, weights = coarse, coarse_weights
        self.details.append(_pair(signal))
        self.change = -pyramid.merged(noises)
        self.has_sources = bool(self._unusual.any())

    def around_sources(self) -> Tensor:
        """The change of a filter that takes bright sources for holes, so that the sky around them
        is smoothed as widely as any."""
        # The pixels around a source stand out too. A sky fitted without any of them shows which
        # are really bright.
        rough = Wiener(self.pyramid, self.signal, self.weights * ~self._unusual)
        sky = (self.pyramid.merged(rough.details) + rough.change)[:1]
        bright = self._unusual & ((self.signal[:1] - sky).square() * self.weights > _BRIGHT**2)
        return Wiener(self.pyramid, self.signal, self.weights * ~bright).change * ~bright


def _pair(signal: Tensor) -> Tensor:
    return torch.stack([signal[0], signal[0] + NUDGE * signal[1]])


def _noise(band: Tensor, weights: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """From one band of a map and of its probe: its estimated noise, as a pair, and the pixels
    where the band stands out.

    The signal's power is one number for the whole band, since only many pixels measure it well,
    except where the band stands out from that.
    """
    there = (weights > 0).to(band.dtype)
    # The probe shows how much of the noise reaches this band.
    weights = weights * (there.sum() / (band[1].square() * weights).sum().clamp(min=1e-30))
    pair = _pair(band)
    power = pair.square() * weights  # in units of the noise's
    nearby = local_mean(local_mean(power, there, grid)[0], there, grid)[0]
    # The median gives a first guess that no source can raise.
    guess = ((nearby[:1] - 1) / weights)[weights > 0]
    signal = guess[:: len(guess) // 4096 | 1].median().nan_to_num().clamp(min=0)
    for _ in range(3):
        expected = 1 + signal * weights
        # The weights of maximum likelihood, where the noise varies.
        trust = weights / expected.square() * (nearby[:1] < _STANDS_OUT * expected[:1])
        excess, total = ((trust * term).sum(1, keepdim=True) for term in (power - 1, weights))
        signal = (excess / total.clamp(min=1e-30)).clamp(min=0)
    expected = 1 + signal * weights
    # Wiener's share is 1 / expected. Bands overlap, which blurs its edge, so this one is steeper.
    ratio = 2 * (signal * weights) ** 1.5 + (nearby - (_STANDS_OUT - 1) * expected).clamp(min=0)
    return pair / (1 + ratio), nearby[:1] > _STANDS_OUT * expected[:1]
