"""The change to one section: a Wiener filter's, and the network's where that does better."""

import torch
from torch import Tensor

from ...models.drunet import SphereDRUNet
from ..sphere import network_change
from .pyramid import Pyramid, filtered
from .risk import best_mix
from .survey import SECOND_DIFFERENCE
from .wiener import Wiener

_NETWORK_SCALES = 5  # it gets only the finest scales, so that a dipole does not use up its range
_QUIETER = 0.6  # the noise is lowered where the roughness is under this share of the expected


def section_change(
    model: SphereDRUNet,
    pyramid: Pyramid,
    values: Tensor,
    levels: Tensor,
    probe: Tensor,
    turn: Tensor | None,
) -> Tensor:
    """What to add to `values`.

    Args:
        values: (channels, pixels), and 0 in the holes.
        levels: each value's sigma, which is about 1, and 0 in the holes.
        probe: random signs.
        turn: if the channels are Q and U, the angle that makes them smooth.
    """
    known = levels > 0
    per_level = (1 / levels).where(known, 0)
    variances = levels.square()
    if turn is not None:
        variances = variances.mean(0).expand_as(levels)
    signals = _turned(torch.stack([values, probe * levels], 1), turn)
    weights = (1 / variances).where(variances > 0, 0)[:, None]
    filters = [Wiener(pyramid, *one) for one in zip(signals, weights, strict=True)]

    def in_own_units(pairs: list[Tensor]) -> Tensor:
        return _turned(torch.stack(pairs), None if turn is None else -turn) * per_level[:, None]

    def mixed(first: Tensor, second: Tensor, start: float) -> Tensor:
        fields = zip(first, second, probe, strict=True)
        return torch.stack([best_mix(*one, pyramid, start) for one in fields])

    change = in_own_units([one.change for one in filters])
    change = mixed(torch.zeros_like(change), change, 1)
    if any(one.has_sources for one in filters):
        change = mixed(change, in_own_units([one.around_sources() for one in filters]), 0)
    detail = torch.stack([pyramid.merged(one.details[:-1][:_NETWORK_SCALES]) for one in filters])
    change = mixed(change, in_own_units(_from_network(model, pyramid, detail, variances)), 0)
    return change[:, 0] * levels


def _turned(signals: Tensor, turn: Tensor | None) -> Tensor:
    if turn is None:
        return signals
    (q, u), cos, sin = signals, turn.cos(), turn.sin()
    return torch.stack([q * cos - u * sin, q * sin + u * cos])


def _from_network(
    model: SphereDRUNet, pyramid: Pyramid, detail: Tensor, variances: Tensor
) -> list[Tensor]:
    """A pair of changes for each channel. Three channels are a colour, and others are grey."""
    changes = []
    size = 3 if len(detail) == 3 else 1
    for pairs, variance in zip(detail.split(size), variances.split(size), strict=True):
        level = variance.mean(0).sqrt()[:, None]
        level = level.where(level > 0, 1)
        each = [network_change(model, x.T, level, pyramid.grids[0]).T for x in pairs.unbind(1)]
        changes.append(torch.stack(each, 1))
    # A result that is not finite counts as no change, so the filter's is used instead.
    return list(torch.cat(changes).nan_to_num(0, 0, 0))


def lowered_where_quiet(pyramid: Pyramid, values: Tensor, levels: Tensor) -> Tensor:
    """`levels`, but less wherever the map is too smooth to hold so much noise."""
    grid, scales = pyramid.grids[0], range(min(3, len(pyramid.grids) - 1))
    whole = filtered((levels > 0).float(), (1, 1, 1), grid) > 8.5
    power = (filtered(values, SECOND_DIFFERENCE, grid) / (6 * levels)).square().clamp(max=9)
    sums = torch.cat([power.where(whole, 0), whole.float()])
    for scale in scales:
        sums = pyramid.summed(sums, scale)
    power, count = pyramid.blurred(sums, len(scales)).chunk(2)
    share = power / count
    # The smoother the map, the more of its roughness may be signal, so the share falls faster.
    share = (share.square() / (share + 0.1)).where((share < _QUIETER) & (count > 8), 1)
    for scale in reversed(scales):
        share = pyramid.enlarged(share, scale)
    return levels * share.sqrt().clamp(min=1e-3)
