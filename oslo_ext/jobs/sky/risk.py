"""Decides how much of a change to make, by Stein's unbiased estimate of the error.

For Gaussian noise n of variance 1, a change d(y) to the map y has E[n d] = E[dd/dy], so the error
of y + d can be estimated with no clean map. The derivative is measured by making the change a
second time, to y + NUDGE * probe, where the probe is known noise. A "pair" is (2, pixels): a signal
as it comes from the map, and as it comes from the nudged map.
"""

import torch
from torch import Tensor

from .pyramid import Pyramid

NUDGE = 0.05  # far above float16's rounding, and adds only 0.25% to the noise's variance
_SURE = 4.0  # standard errors by which a window must differ from its surroundings
_SURE_OF_ALL = 1.0  # the same for the whole section


def best_mix(
    first: Tensor, second: Tensor, probe: Tensor, pyramid: Pyramid, start: float
) -> Tensor:
    """The mix of two pairs of changes that leaves the least error, with its own share at
    each pixel. All are in units of the noise, and 0 in the holes.

    The share of `second` begins at `start`. It is fitted to all pixels, and then to ever smaller
    windows, each of which moves it only as far as its evidence exceeds chance.
    """
    step = second - first
    slope = probe * (step[1] - step[0]) / NUDGE
    # With a share t, the squared error falls by 2 t gain - t² cost.
    gain, cost = -(first[0] * step[0] + slope), step[0].square()
    windows = [torch.stack([gain, cost, cost + slope.square()])]  # the last is gain's variance
    for scale in range(len(pyramid.grids) - 1):
        windows.append(pyramid.summed(windows[-1], scale))

    gain, cost, variance = windows[-1].sum(1)
    share = _moved(torch.full_like(windows[-1][:1], start), gain, cost, variance, _SURE_OF_ALL)
    for scale in reversed(range(len(windows))):
        if scale < len(windows) - 1:
            share = pyramid.enlarged(share, scale)
        gain, cost, variance = pyramid.blurred(windows[scale], scale)
        # The squares of the window's weights sum to about 1/7.
        share = _moved(share, gain, cost, variance / 7, _SURE)
    return first + share * step


def _moved(share: Tensor, gain: Tensor, cost: Tensor, variance: Tensor, sure: float) -> Tensor:
    evidence, chance = gain - share * cost, sure * variance.sqrt()
    beyond_chance = evidence - evidence.clamp(-chance, chance)
    return (share + beyond_chance / cost.clamp(min=1e-30)).clamp(0, 1)
