"""How a depth map's noise grows with distance, measured from the map itself."""

from dataclasses import dataclass

import numpy as np

# Each is (row, column, weight) for a sum that is zero on a plane and keeps white noise's size. The
# first spans three pixels, since a sensor's noise is correlated; the others serve small maps.
_STENCILS = (
    ((0, 0, 0.5), (0, 3, -0.5), (3, 0, -0.5), (3, 3, 0.5)),
    ((0, 0, 6**-0.5), (0, 1, -2 * 6**-0.5), (0, 2, 6**-0.5)),
    ((0, 0, 6**-0.5), (1, 0, -2 * 6**-0.5), (2, 0, 6**-0.5)),
)
_MAX_SAMPLES, _BANDS = 100_000, 16
_ENOUGH = 400  # samples to measure a sigma from


@dataclass(frozen=True)
class NoiseCurve:
    """The noise is `sigmas` at `depths`, which ascend. Between two it is their mean, and beyond the
    ends it stays as it is there."""

    depths: np.ndarray
    sigmas: np.ndarray

    @classmethod
    def constant(cls, depth: np.ndarray, sigma: float) -> "NoiseCurve":
        """Anchored among the depths, which have NaN for holes, so that an offset costs nothing."""
        known = depth[~np.isnan(depth)]
        middle = np.median(known[:: len(known) // 1000 + 1])
        return cls(np.array([middle]), np.array([float(sigma)]))

    def to_noise_units(self, depth: np.ndarray) -> np.ndarray:
        """Stretches depth so that the noise is 1 everywhere."""
        return _broken_line(depth, self.depths, self._units(), 1 / self.sigmas)

    def to_depth(self, units: np.ndarray) -> np.ndarray:
        return _broken_line(units, self._units(), self.depths, self.sigmas)

    def _units(self) -> np.ndarray:
        lengths = np.diff(self.depths) * 2 / (self.sigmas[1:] + self.sigmas[:-1])
        units = np.concatenate([[0], lengths.cumsum()])
        return units - units[len(units) // 2]


def _broken_line(x: np.ndarray, xs: np.ndarray, ys: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    if len(xs) == 1:
        return (x - xs[0]) * slopes[0] + ys[0]
    beyond = x - x.clip(xs[0], xs[-1])
    return np.interp(x, xs, ys) + beyond * np.where(beyond < 0, slopes[0], slopes[-1])


def estimate_noise(depth: np.ndarray) -> NoiseCurve | None:
    """From float64 (height, width) with NaN for holes. None if it shows no noise."""
    samples = _samples(depth, _STENCILS[0])
    if samples.shape[1] < _ENOUGH:
        samples = np.hstack([_samples(depth, stencil) for stencil in _STENCILS])
    if samples.shape[1] < 8:
        return None
    samples = samples[:, samples[0].argsort()]
    bands = np.split(samples, _band_starts(samples[0]), axis=1)
    depths = np.array([band[0, band.shape[1] // 2] for band in bands])
    sigmas = np.array([_band_sigma(*band[1:]) for band in bands])
    noisy = sigmas > 4 * np.spacing(abs(depths))
    if 2 * noisy.sum() <= len(bands) - 1 or not noisy.any():
        return None
    depths, sigmas = depths[noisy], sigmas[noisy]
    # A band full of leaves or wires is no noisier than its neighbours.
    sigmas[1:-1] = np.median([sigmas[:-2], sigmas[1:-1], sigmas[2:]], 0)
    return NoiseCurve(depths, sigmas)


def _band_starts(depths: np.ndarray) -> list[int]:
    """Bands are narrow both where samples crowd and in the far distance, where they are few and
    the noise grows fastest. Equal depths stay in one band."""
    by_count = depths[np.arange(_BANDS) * len(depths) // _BANDS]
    by_depth = np.linspace(depths[len(depths) // 500], depths[-1 - len(depths) // 500], _BANDS)
    starts = [0]
    for start in np.unique(np.searchsorted(depths, np.concatenate([by_count, by_depth]))):
        if min(start - starts[-1], len(depths) - start) >= _ENOUGH:
            starts.append(int(start))
    return starts[1:]


def _samples(depth: np.ndarray, stencil: tuple[tuple[int, int, float], ...]) -> np.ndarray:
    """Rows of: a depth, the size of the stencil's sum there, and the step to a neighbour."""
    down, across = stencil[-1][:2]
    height, width = max(depth.shape[0] - down, 0), max(depth.shape[1] - across, 0)
    stride = np.count_nonzero(depth == depth) // _MAX_SAMPLES + 1

    def at(row: int, column: int) -> np.ndarray:
        return depth[row : row + height : stride, column : column + width]

    total = np.sum([weight * (at(row, column) - at(0, 0)) for row, column, weight in stencil], 0)
    inner = at(min(down, 1), min(across, 1))
    neighbour = at(0, 1) if across else at(1, 0)
    samples = np.stack([inner, abs(total), abs(neighbour - at(0, 0))]).reshape(3, -1)
    return samples[:, np.isfinite(samples).all(0)]


def _band_sigma(sums: np.ndarray, steps: np.ndarray) -> float:
    # Not from the median, which is zero where the noise is less than a quantisation step.
    sigma = np.quantile(sums, 0.85) / 1.44
    for _ in range(4):
        if sigma == 0:
            return 0.0
        # Edges are cut off at three sigmas, which leaves 0.9866 of Gaussian noise.
        sigma *= np.sqrt(np.mean(np.square(sums[sums <= 3 * sigma] / sigma))) / 0.9866
    moved = steps[steps > 0]
    if 0 < len(moved) < 0.75 * len(steps):  # terraces, which are as wrong as half their height
        return float(np.clip(np.median(moved) / 2, sigma, 3 * sigma))
    return float(sigma)
