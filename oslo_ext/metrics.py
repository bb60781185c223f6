"""PSNR on the sphere.

An equirectangular image is (height, width) or (height, width, channels). A HEALPix map is (pixels,)
or (channels, pixels), and is told from an image by its `order`.
"""

import math
import os
from functools import cache

import healpy
import numpy as np
import torch
from numpy.typing import ArrayLike

from .functional.hierarchy import reorder
from .functional.resample import healpix_to_equirectangular
from .geometry.faces import pixel_places
from .geometry.grid import Grid

Orders = str | tuple[str | None, str | None] | None


def ws_psnr(
    a: ArrayLike, b: ArrayLike, peak: float | None = None, *, order: Orders = None
) -> float:
    """PSNR in dB with each pixel weighted by its area (Sun, Lu and Yu, 2017).

    Args:
        peak: by default the largest value of an 8-bit or 16-bit type, or 1 for floats.
        order: None for two images, the order of two maps, or a pair with one of these for each.
            A map is scored against an image on the image's grid.
    """
    (a, a_order), (b, b_order), peak = _signals(a, b, peak, order)
    if a_order and b_order:
        a = reorder(torch.from_numpy(a.astype(np.float64)), a_order, b_order).numpy()
    elif a_order:
        a = _as_image(a, a_order, *b.shape[:2])
    elif b_order:
        b = _as_image(b, b_order, *a.shape[:2])
    if a.shape != b.shape:
        raise ValueError(f"the shapes differ, {a.shape} and {b.shape}: s_psnr compares any two")
    errors = [
        np.square(one.astype(np.float64) - other).mean() for one, other in zip(a, b, strict=True)
    ]
    weights = None if a_order and b_order else np.sin((np.arange(len(a)) + 0.5) * np.pi / len(a))
    return decibels(float(np.average(errors, weights=weights)), peak)


def s_psnr(
    a: ArrayLike,
    b: ArrayLike,
    peak: float | None = None,
    *,
    order: Orders = None,
    points: str | os.PathLike[str] | None = None,
) -> float:
    """PSNR in dB at evenly spread points, each read from its nearest pixel (Yu, Lakshman and Girod,
    2015). The two signals may differ in size and kind; the arguments are those of `ws_psnr`.

    The 655,362 points of a subdivided icosahedron are comparable with the official list, but not
    the same. `points` names a file such as that list: a count, then each point's latitude and
    longitude in degrees.
    """
    first, second, peak = _signals(a, b, peak, order)
    latitude, longitude = icosahedron_points() if points is None else _read_points(points)
    a, b = (_at_points(*signal, latitude, longitude) for signal in (first, second))
    if a.shape != b.shape:
        raise ValueError(f"the signals have {len(a)} and {len(b)} channels")
    return decibels(float(np.square(a - b).mean()), peak)


def decibels(mean_square: float, peak: float) -> float:
    """The PSNR of this mean squared error."""
    return 20 * math.log10(peak) - 10 * math.log10(mean_square) if mean_square else math.inf


@cache
def icosahedron_points(halvings: int = 8) -> tuple[np.ndarray, np.ndarray]:
    """Latitudes and longitudes, in degrees, of the 10 * 4**halvings + 2 vertices."""
    golden = (1 + math.sqrt(5)) / 2
    corners = [np.roll([0, y, z * golden], k) for y in (-1, 1) for z in (-1, 1) for k in range(3)]
    points = np.array(corners) / math.hypot(1, golden)
    near = np.triu(points @ points.T > 0, 1)
    triangles = np.argwhere(near[:, :, None] & near[:, None] & near[None])
    for _ in range(halvings):
        ends = np.sort([triangles, np.roll(triangles, -1, 1)], 0)
        edges, index = np.unique(ends[0] * len(points) + ends[1], return_inverse=True)
        halves = points[edges // len(points)] + points[edges % len(points)]
        middles = index.reshape(-1, 3) + len(points)
        outer = np.stack([triangles, middles, np.roll(middles, 1, 1)], -1).reshape(-1, 3)
        triangles = np.concatenate([outer, middles])
        points = np.concatenate([points, halves / np.linalg.norm(halves, axis=1, keepdims=True)])
    longitude, latitude = healpy.vec2ang(points, lonlat=True)
    return latitude, longitude


def _read_points(path: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray]:
    with open(path) as file:
        words = file.read().split()
    try:
        latitude, longitude = np.array(words[len(words) % 2 :], np.float64).reshape(-1, 2).T
        if not (len(latitude) and (abs(latitude) <= 90).all() and np.isfinite(longitude).all()):
            raise ValueError
    except ValueError:
        raise ValueError(f"{path}: each line must be a latitude and a longitude") from None
    return latitude, longitude


_Signal = tuple[np.ndarray, str | None]


def _signals(
    a: ArrayLike, b: ArrayLike, peak: float | None, order: Orders
) -> tuple[_Signal, _Signal, float]:
    def checked(values: np.ndarray, order: str | None) -> _Signal:
        shaped = values.ndim in ((1, 2) if order else (2, 3)) and values.size > 0
        # A few long rows are a map or an image with its channels first, which would score wrongly.
        if not shaped or (not order and len(values) <= 4 and values[0].size > 32):
            raise ValueError(
                f"{values.shape} is not the shape of {'a map' if order else 'an image'}: an image "
                "is (height, width[, channels]), and a map, with order=, is ([channels,] pixels)"
            )
        if order:
            Grid.whole(values.shape[-1], order)
        return (np.atleast_2d(values) if order else np.atleast_3d(values)), order

    a, b = np.asarray(a), np.asarray(b)
    if peak is None:
        if wide := [x.dtype for x in (a, b) if x.dtype.kind in "ui" and x.itemsize > 2]:
            raise ValueError(f"{wide[0]} says nothing of the signal's range: give peak=")
        peaks = [np.iinfo(x.dtype).max if x.dtype.kind in "ui" else 1 for x in (a, b)]
        if peaks[0] != peaks[1]:
            raise ValueError(f"the signals are {a.dtype} and {b.dtype}: give their common peak=")
        peak = peaks[0]
    if not 0 < peak < math.inf:
        raise ValueError(f"peak must be positive and finite, not {peak}")
    orders = order if isinstance(order, tuple) else (order, order)
    return checked(a, orders[0]), checked(b, orders[1]), float(peak)


def _as_image(values: np.ndarray, order: str, height: int, width: int) -> np.ndarray:
    signal = torch.from_numpy(values.astype(np.float32))
    return healpix_to_equirectangular(signal, height, width, order).permute(1, 2, 0).numpy()


def _at_points(
    values: np.ndarray, order: str | None, latitude: np.ndarray, longitude: np.ndarray
) -> np.ndarray:
    """float64 (channels, points)."""
    if order:
        grid = Grid.whole(values.shape[-1], order)
        ring = healpy.ang2pix(grid.nside, longitude, latitude, lonlat=True)
        rows = grid.rows(*pixel_places(grid.nside, "ring", torch.from_numpy(ring)))
        return values[:, rows.numpy()].astype(np.float64)
    height, width, _ = values.shape
    rows = ((90 - latitude) / 180 * height).astype(int).clip(0, height - 1)
    columns = np.floor((longitude + 180) / 360 * width).astype(int) % width
    return values[rows, columns].T.astype(np.float64)
