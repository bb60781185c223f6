"""Smoothing and changes of scale on any part of the sky. Signals here are (channels, pixels)."""

import torch
from torch import Tensor

from ...functional.conv import sphere_conv2d
from ...functional.hierarchy import sphere_pixel_unshuffle, sphere_upsample
from ...geometry.grid import Grid

_BINOMIAL = (0.25, 0.5, 0.25)


def filtered(x: Tensor, taps: tuple[float, float, float], grid: Grid) -> Tensor:
    """Each channel under the same three taps along x and along y."""
    if len(x) == 1:  # one group would be a dense layer, which a GPU rounds to TF32
        return filtered(x.expand(2, -1), taps, grid)[:1]
    line = x.new_tensor(taps)
    weight = torch.outer(line, line).repeat(len(x), 1, 1, 1)
    return sphere_conv2d(x, weight, grid=grid, groups=len(x))


def local_mean(x: Tensor, weights: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """The weighted mean of each pixel's neighbourhood, and its weight."""
    return _mean_and_weight(filtered(torch.cat([x * weights, weights]), _BINOMIAL, grid))


def _mean_and_weight(sums: Tensor) -> tuple[Tensor, Tensor]:
    """The last channel is the sum of the weights."""
    return sums[:-1] / sums[-1:].clamp(min=1e-30), sums[-1:]


class Pyramid:
    """A grid and its coarser ones. Scale 0 is the grid's own."""

    def __init__(self, grid: Grid) -> None:
        self.grids = [grid]
        while self.grids[-1].nside > 1 and self.grids[-1].npix > 4:
            self.grids.append(self.grids[-1].coarser())

    def blurred(self, x: Tensor, scale: int) -> Tensor:
        return filtered(x, _BINOMIAL, self.grids[scale])

    def summed(self, x: Tensor, scale: int) -> Tensor:
        """From `scale` to the next: each parent's sum."""
        return sphere_pixel_unshuffle(x, self.grids[scale]).unflatten(0, (-1, 4)).sum(1)

    def reduced(self, x: Tensor, weights: Tensor, scale: int) -> tuple[Tensor, Tensor]:
        """From `scale` to the next: each parent's weighted mean, and its weight."""
        return _mean_and_weight(self.summed(torch.cat([x * weights, weights]), scale))

    def enlarged(self, x: Tensor, scale: int) -> Tensor:
        """To `scale` from the next, bilinearly."""
        copies = sphere_upsample(x, self.grids[scale])
        return local_mean(copies, torch.ones_like(copies[:1]), self.grids[scale])[0]

    def merged(self, details: list[Tensor]) -> Tensor:
        """The sum of one signal for each of the first scales, at scale 0."""
        total = details[-1]
        for scale in reversed(range(len(details) - 1)):
            total = self.enlarged(total, scale) + details[scale]
        return total
