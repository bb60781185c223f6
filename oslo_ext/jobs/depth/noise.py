"""A depth map's noise: how it grows with distance and how wide it is, measured from the map itself.

The map is sampled in tiles of 11x11 points, at each of the scales that the job works at. Sums that
are zero on a plane give each tile's roughness, and the smoother tiles are taken to hold only noise.
The device reduces the tiles to a few thousand numbers, and the host fits the law to those.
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
_TILES, _SIDE, _SPAN = 768, 11, 3  # a sum spans three points, since a sensor's noise is correlated
_ENOUGH = 8  # sums to give a tile a roughness, and tiles to give a map one
_QUIET = 0.25  # the share of tiles that is trusted to have no edges or relief
_EVEN, _UNEVEN = (
    1.6,
    2.1,
)  # how much rougher than those white noise, and a sensor's, may make a tile
# Candidates for the square root of the far noise over the near noise.
_GROWTHS = np.geomspace(1, 20, 40, dtype=np.float32)[:, None]


@dataclass(frozen=True)
class DepthNoise:
    """The noise is `sigmas` at the two `depths`, and stays as it is beyond them. Between them its
    square root is a straight line, which fits both a constant and the z² of triangulation.

    `wide` is the part of it that is left for every third and every ninth pixel, as multiples.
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
    climb: (
        np.ndarray
    )  # the most steps one way, less those back, on the first row or column at any scale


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
    # Noise that is near the terraces' height has broken them up, and then it is the better guide.
    return terraced if sum(terraced.sigmas) > 1.6 * sum(rough.sigmas) else rough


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
        squares = (sums - sums.nanmean(-1, keepdim=True)).square()  # their mean is the curvature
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
    edges = (tiles.finest > 1.3 * tiles.finest_mean) & (tiles.moving > 0.9)
    if (noisy & ~edges).sum() >= _ENOUGH:
        noisy &= ~edges
    depth, roughness = tiles.depth[:, noisy], tiles.roughness[:, noisy]
    white = _fit_law(depth[0], roughness[0])

    # White noise is as rough at every span. A sensor's is rougher at the next, up to its width.
    growth = 1 / _typical(tiles.finest[noisy] / white.at(depth[0]))
    if not growth > 1.15:
        return white
    seen = roughness[1] > 0
    noise = _fit_law(depth[1, seen], roughness[1, seen], _UNEVEN) if seen.any() else white
    fine = _typical(roughness[0] / noise.at(depth[0]))
    if min(growth, 1 / fine) > 7.5:  # a smooth surface is nine times rougher at each scale
        return white
    if fine * growth**3 < 1:  # the wider tiles all hold edges
        return replace(white.scaled(growth), wide=(math.sqrt(1 - growth**-2), 0.0))

    # Few of the widest tiles are free of edges, and what goes on growing there is the scene.
    middle, broad = (_lowest(one, 0.03) for one in roughness[1:] / noise.at(depth[1:]))
    levelled = np.clip(4 - np.divide(broad, middle), 0, 1)
    left = np.nan_to_num(np.sqrt([1 - fine**2, broad**2 - middle**2]) * (1, levelled))
    return replace(noise, wide=(float(left[0]), float(left[1])))


def _from_terraces(tiles: _Tiles) -> DepthNoise:
    """Terraces are as wrong as half their height, however clean they are. What tells them from the
    edges of flat objects is that step follows step in one direction."""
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
    """Where roughness passes floats' rounding; nowhere, unless it does so in most places."""
    measured = np.isfinite(roughness)
    noisy = measured & (roughness > 16 * np.spacing(abs(depth)))
    return noisy & (2 * noisy.sum() > measured.sum())


def _fit_law(depth: np.ndarray, size: np.ndarray, limit: float = _EVEN) -> DepthNoise:
    """A regression that follows the quiet tiles, and is then scaled to the typical ones.

    Noise never falls with distance, and growth has a price, so the relief of an object that is
    alone at its distance does not pass for that distance's noise.
    """
    near, far = _lowest(depth, 0.005), _lowest(depth, 0.995)
    place = ((depth - near) / (far - near or 1)).clip(0, 1).astype(np.float32)
    errors = np.log(size / size[0]).astype(np.float32) / 2 - np.log1p((_GROWTHS - 1) * place)
    rank = int(_QUIET * len(size))
    errors = (errors - np.partition(errors, rank)[:, rank, None]).clip(max=0.5)
    losses = (_QUIET * errors - errors.clip(max=0)).mean(1) + 0.01 * np.log(_GROWTHS[:, 0])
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
