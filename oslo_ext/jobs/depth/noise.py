"""A depth map's noise: how it grows with distance and how wide it is, measured from the map itself.

The map is sampled in tiles of 11x11 points, at each of the scales that the job works at. The sum
a - b - c + d over the corners of a square is zero on a plane, so the spread of such sums is a
tile's "roughness". The smoother tiles are taken to hold only noise. The device reduces the tiles to
a few thousand numbers, and the host fits the "law", noise against depth, to those.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .replay import replayed

SCALES = (1, 3, 9)  # pixels from one point to the next
_TILES, _SIDE = 768, 11
_SPAN = 3  # points from one corner of a sum to the next, since a sensor's noise is correlated
_ENOUGH = 8  # the fewest sums that give a tile a roughness, and the fewest tiles for a map's

# No script fits these thresholds. `python benchmarks depth/quality` shows their effect.
_QUIET = 0.25  # the share of tiles that is trusted to have no edges or relief
_EVEN = 1.6  # white noise makes a tile at most this many times as rough as those
_UNEVEN = 2.1  # the same for a sensor's noise
_EDGE = 1.3  # a tile whose RMS roughness is this many times its mean roughness holds an edge
_CORRELATED = 1.15  # noise that is this many times rougher over `_SPAN` pixels is not white
_SURFACE = 7.5  # a smooth, curved surface is 9 times rougher at each scale; noise is below this
_TERRACES_WIN = 1.6  # times the roughness: lower terraces have been broken up by the noise
_GROWTH_PRICE = 0.01  # added to a law's loss, times the logarithm of its growth

# Candidates for the square root of the far noise over the near noise.
_GROWTHS = np.geomspace(1, 20, 40, dtype=np.float32)[:, None]


@dataclass(frozen=True)
class DepthNoise:
    """The noise is `sigmas` at the two `depths`, and stays as it is beyond them. Between them its
    square root is a straight line, which fits both a constant and the z² of triangulation.

    `wide` is the noise that remains among every third, and then every ninth, pixel once the finer
    scale has been denoised, as a multiple of `sigmas`. It is 0 for white noise.
    """

    depths: tuple[float, float] = (0.0, 0.0)
    sigmas: tuple[float, float] = (0.0, 0.0)
    wide: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, self.depths)) or self.depths[0] > self.depths[1]:
            raise ValueError(f"depths must be finite, the nearer first, not {self.depths}")
        sizes = (*self.sigmas, *self.wide)
        if not all(0 <= one < math.inf for one in sizes) or any(self.sigmas) != all(self.sigmas):
            raise ValueError(f"sigmas must be both positive or both 0, and wide 0 or more: {self}")

    def at(self, depth: np.ndarray) -> np.ndarray:
        return np.interp(depth, self.depths, np.sqrt(self.sigmas)) ** 2

    def scaled(self, factor: float) -> "DepthNoise":
        return replace(self, sigmas=(self.sigmas[0] * factor, self.sigmas[1] * factor))

    def in_noise_units(self, depth: Tensor) -> tuple[Tensor, Tensor | float]:
        """Depth stretched so that its noise is 1 everywhere, and the noise at each pixel."""
        (near, far), (low, high) = self.depths, map(math.sqrt, self.sigmas)
        if near == far or low == high:
            return depth / self.sigmas[0], self.sigmas[0]
        within = depth.clamp(near, far)
        beyond, within = depth - within, within - near
        root = within * ((high - low) / (far - near)) + low
        return (within / low + beyond / root) / root, root.square()


class _Tiles(NamedTuple):
    """One number for each tile, or NaN where it has too few valid points."""

    depth: np.ndarray  # (scales, tiles)
    roughness: np.ndarray  # (scales, tiles)
    finest: np.ndarray  # the roughness from one pixel to the next
    finest_mean: np.ndarray  # the same from mean sizes, which an edge raises far less than squares
    step: np.ndarray  # the mean size of the steps between pixels that differ
    moving: np.ndarray  # the share of pixels that differ from the next, on the busier axis
    climb: np.ndarray  # steps up less steps down along its first row or column, at any scale


def measure_noise(frames: Tensor) -> DepthNoise:
    """From float64 (frames, height, width), with NaN for holes."""
    if not frames.numel():
        return DepthNoise()
    indices = _points(*frames.shape[1:], frames.device)
    each = torch.cat([replayed(_tile_statistics, one, indices) for one in frames], 1).cpu().numpy()
    depth, roughness, rest = np.split(each, [len(SCALES), 2 * len(SCALES)])
    tiles = _Tiles(depth, roughness, *rest)
    with np.errstate(all="ignore"):  # at markers near the largest float
        if np.isfinite(roughness[0]).sum() < _ENOUGH:
            return _from_scattered_points(frames.cpu().numpy())
        rough, terraced = _from_roughness(tiles), _from_terraces(tiles)
    return terraced if sum(terraced.sigmas) > _TERRACES_WIN * sum(rough.sigmas) else rough


@lru_cache(8)
def _points(height: int, width: int, device: torch.device) -> Tensor:
    """(scales, tiles, 11, 11) flat indices into a map that has one more row and column, of NaN."""
    gap = max(math.sqrt(height * width / _TILES), 4)

    def along(length: int) -> Tensor:
        pitch, count = torch.tensor(SCALES)[:, None], min(math.ceil(length / gap), _TILES)
        centres, extent = (torch.arange(count) + 0.5) * (length / count), pitch * (_SIDE - 1)
        starts = (centres.long() - extent // 2).minimum(length - 1 - extent).clamp(min=0)
        return (starts[..., None] + pitch[..., None] * torch.arange(_SIDE)).clamp(max=length)

    rows, columns = along(height)[:, :, None, :, None], along(width)[:, None, :, None, :]
    return (rows * (width + 1) + columns).flatten(1, 2).to(device)


def _tile_statistics(frame: Tensor, indices: Tensor) -> Tensor:
    """The fields of `_Tiles`, stacked."""
    points = functional.pad(frame, (0, 1, 0, 1), value=math.nan).flatten()[indices]

    def spread(sums: Tensor, gain: float) -> Tensor:
        squares = (sums - sums.nanmean(-1, keepdim=True)).square()  # the mean is not noise
        count = (squares == squares).sum(-1)
        sizes = (squares.nansum(-1) / count).sqrt() / gain
        return sizes.where((count >= _ENOUGH) & (sizes < math.inf), math.nan)

    down = points[:, :, _SPAN:] - points[:, :, :-_SPAN]
    steps = torch.stack([points[0], points[0].mT], 1).diff()  # (tiles, axes, lines, steps)
    sizes, twists = steps.abs().flatten(2), steps[:, 0].diff(dim=1).flatten(1)
    moved = (sizes > 0).sum(2)
    first_lines = torch.stack([points[:, :, 0], points[..., 0]])
    return torch.stack(
        [
            *points.nanmean((2, 3)),
            *spread((down[..., _SPAN:] - down[..., :-_SPAN]).flatten(2), 2),
            spread(twists, 2),
            twists.abs().nanmean(1) * math.sqrt(math.pi / 8),
            sizes.nansum((1, 2)) / moved.sum(1),
            (moved / (sizes == sizes).sum(2)).amax(1).double(),
            first_lines.diff().nan_to_num().sign().sum(3).abs().amax((0, 1)),
        ]
    )


def _from_roughness(tiles: _Tiles) -> DepthNoise:
    noisy = _noisy(tiles.depth[0], tiles.roughness[0])
    if not noisy.any():
        return DepthNoise()
    # In a cluttered scene most tiles hold an edge. Terraces look like edges, but are flat between.
    edges = (tiles.finest > _EDGE * tiles.finest_mean) & (tiles.moving > 0.9)
    if (noisy & ~edges).sum() >= _ENOUGH:
        noisy &= ~edges
    depth, roughness = tiles.depth[:, noisy], tiles.roughness[:, noisy]
    white = _fit_law(depth[0], roughness[0])

    # White noise is as rough at every span. A sensor's is rougher at the next, up to its width.
    growth = 1 / _typical(tiles.finest[noisy] / white.at(depth[0]))
    if not growth > _CORRELATED:
        return white
    seen = roughness[1] > 0
    noise = _fit_law(depth[1, seen], roughness[1, seen], _UNEVEN) if seen.any() else white
    fine = _typical(roughness[0] / noise.at(depth[0]))
    if min(growth, 1 / fine) > _SURFACE:
        return white
    if fine * growth**3 < 1:  # the wider tiles all hold edges
        return replace(white.scaled(growth), wide=(math.sqrt(1 - growth**-2), 0.0))

    # Few of the widest tiles are free of edges, so only the smoothest count. Noise levels off as
    # the span grows: roughness that still grows fourfold is the scene's, and none of it is taken.
    middle, broad = (_lowest(one, 0.03) for one in roughness[1:] / noise.at(depth[1:]))
    levelled = np.clip(4 - np.divide(broad, middle), 0, 1)
    left = np.nan_to_num(np.sqrt([1 - fine**2, broad**2 - middle**2]) * (1, levelled))
    return replace(noise, wide=(float(left[0]), float(left[1])))


def _from_terraces(tiles: _Tiles) -> DepthNoise:
    """Quantised depth shows terraces, which count as noise of half their height. Unlike the edges
    of flat objects, their steps follow each other in one direction."""
    step, depth = tiles.step, tiles.depth[0]
    terraced = np.isfinite(step * depth) & (tiles.moving < 0.6) & (tiles.climb >= 3)
    if 5 * terraced.sum() <= np.isfinite(depth).sum():
        return DepthNoise()
    return replace(_fit_law(depth[terraced], step[terraced] / 2), wide=(0.5, 0.0))


def _from_scattered_points(frames: np.ndarray) -> DepthNoise:
    """Where tiles find too little, as in scan lines or a projected point cloud: from the distances
    to planes, each fitted to the points in one square."""
    frame, y, x = np.nonzero(frames == frames)
    for side in 4, 6, 10, 16, 26, 42, 68:
        squares = (frame * frames.shape[1] + y // side) * frames.shape[2] + x // side
        _, square, counts = np.unique(squares, return_inverse=True, return_counts=True)
        if 2 * counts[counts >= 2 * _ENOUGH].sum() > len(x):
            break

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(square, values, len(counts))

    def without(values: np.ndarray, axis: np.ndarray) -> np.ndarray:
        """What is left in each square after a least-squares fit of `axis`."""
        return values - axis * (total(values * axis) / total(axis**2).clip(1e-9))[square]

    points, level = frames[frame, y, x], np.ones(len(x))
    across = without(x, level)
    down = without(without(y, level), across)
    errors = without(without(without(points, level), across), down)
    depth, roughness = total(points) / counts, np.sqrt(total(errors**2) / (counts - 3))
    noisy = _noisy(depth, np.where(counts >= _ENOUGH, roughness, np.nan))
    return _fit_law(depth[noisy], roughness[noisy]) if noisy.any() else DepthNoise()


def _noisy(depth: np.ndarray, roughness: np.ndarray) -> np.ndarray:
    """The tiles that are rougher than rounding error, or none if those are a minority."""
    measured = np.isfinite(roughness)
    noisy = measured & (roughness > 16 * np.spacing(abs(depth)))
    return noisy & (2 * noisy.sum() > measured.sum())


def _fit_law(depth: np.ndarray, size: np.ndarray, limit: float = _EVEN) -> DepthNoise:
    """A regression that follows the quiet tiles, and is then scaled to the typical ones.

    The law cannot fall with distance, and growth is penalised. Otherwise the relief of the only
    object at some distance would be taken for the noise there.
    """
    near, far = _lowest(depth, 0.005), _lowest(depth, 0.995)
    distance = ((depth - near) / (far - near or 1)).clip(0, 1).astype(np.float32)
    errors = np.log(size / size[0]).astype(np.float32) / 2 - np.log1p((_GROWTHS - 1) * distance)
    rank = int(_QUIET * len(size))
    errors = (errors - np.partition(errors, rank)[:, rank, None]).clip(max=0.5)
    losses = (_QUIET * errors - errors.clip(max=0)).mean(1) + _GROWTH_PRICE * np.log(_GROWTHS[:, 0])
    shape = DepthNoise((near, far), (1.0, float(_GROWTHS[losses.argmin(), 0]) ** 2))
    return shape.scaled(_typical(size / shape.at(depth), limit))


def _lowest(values: np.ndarray, share: float) -> float:
    """A quantile of the finite values, or NaN."""
    values = values[np.isfinite(values)]
    rank = int(share * len(values))
    return float(np.partition(values, rank)[rank]) if len(values) else math.nan


def _typical(roughness: np.ndarray, limit: float = _EVEN) -> float:
    """The RMS of the tiles that are at most `limit` times as rough as the quiet ones, or NaN."""
    kept = roughness[roughness <= limit * _lowest(roughness, _QUIET)]
    return math.sqrt(np.square(kept).mean()) if kept.any() else math.nan
