"""What a map's own values say about it: where its holes are, its order, and its noise."""

import math

import healpy
import numpy as np
import torch

from ...geometry.grid import Grid
from .sections import known_places, rows_at

SECOND_DIFFERENCE = (1, -2, 1)  # along both axes, it makes white noise 6 times larger
_SAMPLES = 1 << 16
_FEWEST_SAMPLES = 1000
# Roughness over two pixels, as a multiple of that over one. A spectrum of 1/l has 1.25 or more.
_WHITE = (0.8, 1.12)
_LOPSIDED = 0.1  # how many more pixels may lie below their neighbours' mean than above, as a share
_PAIR = np.array([[0, 0, 0], [0, 1, -1], [0, 0, 0]])
_PEAK = np.array([[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]])
_ORDER_NAMES = {"nested": "NESTED", "ring": "RING", "xy": "xy"}


class UnknownNoise(ValueError):
    """A map's noise cannot be measured, so its sigma must be given."""


def known_pixels(values: np.ndarray) -> np.ndarray:
    """False where a map is masked, UNSEEN, not finite, or filled with zeros."""
    plain = np.asarray(values)
    known = np.isfinite(plain) & ~np.ma.getmaskarray(values)
    if plain.dtype.kind == "f" and plain.dtype.itemsize >= 4:
        known &= ~healpy.mask_bad(plain)
    zeros = known & (plain == 0)
    if zeros.any():
        # Among rounded values, zero is data unless it is far more common than the next value.
        sizes = abs(plain[known & ~zeros])
        if not len(sizes) or zeros.sum() > 3 * (sizes == sizes.min()).sum():
            known &= ~zeros
    return known


class Survey:
    """Samples of one map's neighbourhoods, whose number does not grow with the map."""

    def __init__(self, values: np.ndarray, known: np.ndarray, grid: Grid) -> None:
        self.values, self.known, self.grid = values, known, grid
        stride = int(known.sum()) // _SAMPLES | 1  # odd, or NESTED samples would line up
        parts = zip(*known_places(grid, known, stride), strict=True)
        self.face, self.x, self.y = (torch.cat(part) for part in parts)

    def _rows(self, dx: int, dy: int) -> np.ndarray:
        return rows_at(self.grid, self.face, self.x + dx, self.y + dy)

    def _at(self, dx: int, dy: int) -> np.ndarray:
        rows = self._rows(dx, dy)
        return np.where((rows >= 0) & self.known[rows], self.values[rows], np.float64(np.nan))

    def fill_values(self) -> np.ndarray:
        """Those that mostly lie in flat regions, as no noisy value does."""
        here = self._at(0, 0)
        flat = np.all([self._at(dx - 1, dy - 1) == here for dx, dy in np.ndindex(3, 3)], 0)
        candidates, times_flat = np.unique(here[flat], return_counts=True)
        times = np.unique(here[np.isin(here, candidates)], return_counts=True)[1]
        return candidates[4 * times_flat >= times]

    def roughness(self) -> np.ndarray:
        """Squared steps along x, along y and further along the ring, (3, samples). They average 1
        between unrelated pixels. The few largest values count as smaller ones."""
        here = self._at(0, 0)
        limits = np.quantile(here, (0.02, 0.98))
        near = np.stack([self._at(*step) for step in ((1, 0), (0, 1), (4, -4))])
        here, near = (
            (one.clip(*limits) - limits[0]) / (limits[1] - limits[0] or 1) for one in (here, near)
        )
        return np.square(near - here) / (2 * here.var() or 1)

    def _under(self, stencil: np.ndarray, spacing: int, pattern: np.ndarray | None) -> np.ndarray:
        """The sums of a 3x3 stencil that meets no hole, scaled to keep the size of white noise."""
        here, total, variance = self._at(0, 0), np.zeros(len(self.x)), np.zeros(len(self.x))
        for x, y in np.argwhere(stencil):
            step, tap = (int(x - 1) * spacing, int(y - 1) * spacing), stencil[x, y]
            total += tap * (self._at(*step) - here)
            variance += np.square(tap if pattern is None else tap * pattern[self._rows(*step)])
        return (total / np.sqrt(variance))[np.isfinite(total)]

    def noise(self, spacing: int, pattern: np.ndarray | None) -> float:
        """The sigma of white noise that would be as rough between pixels `spacing` apart, as a
        multiple of `pattern`. NaN if too few pixels have all their neighbours."""
        sums = self._under(np.outer(SECOND_DIFFERENCE, SECOND_DIFFERENCE), spacing, pattern)
        return _gaussian_core(sums) if len(sums) >= _FEWEST_SAMPLES else math.nan

    def white_noise(self, pattern: np.ndarray | None) -> float:
        """As `noise`, if the finest scales look like white noise."""
        fine, wider = self.noise(1, pattern), self.noise(2, pattern)
        if math.isnan(fine + wider):
            raise UnknownNoise("too few pixels lie side by side to measure the noise: give sigma")
        if not fine:
            return 0.0
        if not _WHITE[0] < wider / fine < _WHITE[1]:
            raise UnknownNoise(
                f"the finest scales show no white noise (the map is {wider / fine:.2f} times as "
                "rough over two pixels as over one), so they may be signal: give sigma"
            )
        # Crowded point sources are white too, but spoil fewer pairs of pixels, and are lopsided.
        sigma = min(fine, 1.03 * _gaussian_core(self._under(_PAIR, 1, pattern)) or fine)
        peaks = self._under(_PEAK, 1, pattern)
        signs = np.sign(peaks[abs(peaks) < 3 * sigma])
        if abs(signs.sum()) >= _LOPSIDED * len(signs) + 3 * math.sqrt(len(signs)):
            raise UnknownNoise(
                "the finest scales are lopsided, as sources are and noise is not: give sigma"
            )
        return sigma


def _gaussian_core(values: np.ndarray) -> float:
    """The sigma of the smallest values, which sources and edges do not raise."""
    sizes = abs(values)
    sigma = float(np.median(sizes)) / 0.6745  # the median size of a unit Gaussian
    for _ in range(10 if sigma else 0):
        # A Gaussian cut off at 2.5 sigma keeps 0.9546 of its RMS.
        sigma *= math.sqrt(np.square(sizes[sizes <= 2.5 * sigma] / sigma).mean()) / 0.9546
    return sigma


def check_order(survey: Survey) -> None:
    """Raises if the map is plainly smoother when read in another order."""
    grid, ours = survey.grid, survey.roughness()
    for order, name in _ORDER_NAMES.items():
        if order == grid.order or (order == "nested" and grid.nside.bit_count() != 1):
            continue
        other = Grid(grid.nside, order, None if grid.is_whole else grid.pixels)
        theirs = Survey(survey.values, survey.known, other).roughness()
        both = np.isfinite(ours + theirs).all(0)
        if both.sum() < 100:
            continue
        near, along_ring = ours[:2, both].mean(), ours[2, both].mean()
        bar = theirs[:2, both].mean() * (1.03 + 6 / math.sqrt(both.sum()))
        # Stripes along the rings are smooth in any order, and a sharpened map is rough in its own.
        if bar < min(near, along_ring, 1):
            raise ValueError(
                f'the map is plainly smoother in {name} order than in "{grid.order}" order: pass '
                f'order="{order}", or correct the ORDERING of its file'
            )
