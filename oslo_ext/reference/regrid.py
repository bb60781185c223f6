"""Regridding as dense matrices in float64, with every position on the sphere taken from healpy.

A matrix is (results, sources). Latitude-longitude grids are whole here: their columns go all round
in equal steps, and their rows run from north to south.
"""

import healpy
import numpy as np
import torch
from torch import Tensor

from ..geometry.grid import Grid
from .indices import ring_numbers


def regrid(x: Tensor, matrix: np.ndarray, least_weight: float = 0.01) -> Tensor:
    """Weighted means over the last dimension that leave NaN out."""
    weights = torch.from_numpy(matrix).T
    present = (~x.isnan()).double() @ weights
    enough = present > least_weight
    return (x.nan_to_num() @ weights / present.where(enough, 1)).where(enough, torch.nan)


def lonlat(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    return healpy.pix2ang(grid.nside, ring_numbers(grid), lonlat=True)


def _normalised(matrix: np.ndarray) -> np.ndarray:
    totals = matrix.sum(1, keepdims=True)
    return matrix / np.where(totals > 0, totals, np.inf)


def sampling(grid: Grid, lon: np.ndarray, lat: np.ndarray, method: str) -> np.ndarray:
    """From the sphere to a list of points, by "nearest" or "bilinear"."""
    holders, kept = healpy.ang2pix(grid.nside, lon, lat, lonlat=True), ring_numbers(grid)
    pixels, weights = holders, 1
    if method == "bilinear":
        pixels, weights = healpy.get_interp_weights(grid.nside, lon, lat, lonlat=True)
    matrix = np.zeros((len(lon), 12 * grid.nside**2))
    np.add.at(matrix, (np.arange(len(lon)), pixels), weights)
    return _normalised(matrix[:, kept]) * np.isin(holders, kept)[:, None]


def rotating(grid: Grid, rotation: np.ndarray, method: str) -> np.ndarray:
    origins = healpy.ang2vec(*lonlat(grid), lonlat=True) @ np.linalg.inv(rotation).T
    lon, lat = healpy.vec2ang(origins, lonlat=True)
    return sampling(grid, lon, lat, method)


def bilinear_to_sphere(lat: np.ndarray, lon: np.ndarray, grid: Grid) -> np.ndarray:
    """For an even number of columns. A meridian goes on over a pole and down the far side."""
    pixel_lon, pixel_lat = lonlat(grid)
    columns = np.stack([np.interp(pixel_lon, lon, one, period=360) for one in np.eye(len(lon))], 1)
    around = np.r_[180 - lat[0], lat, -180 - lat[-1]]
    rows = np.stack([np.interp(-pixel_lat, -around, one) for one in np.eye(len(around))], 1)
    matrix = rows[:, 1:-1, None] * columns[:, None]
    for end in 0, -1:
        matrix[:, end] += rows[:, end, None] * np.roll(columns, len(lon) // 2, 1)
    return matrix.reshape(grid.npix, -1)


def overlaps(lat: np.ndarray, lon: np.ndarray, grid: Grid, split: int = 64) -> np.ndarray:
    """The share of each pixel that lies in each cell, counted over `split` squared parts of it."""
    parts = np.arange(12 * (grid.nside * split) ** 2)
    part_lon, part_lat = healpy.pix2ang(grid.nside * split, parts, lonlat=True)
    rows = np.searchsorted(-(lat[1:] + lat[:-1]) / 2, -part_lat)
    columns = np.rint((part_lon - lon[0]) / 360 * len(lon)).astype(int) % len(lon)
    pixels = healpy.ang2pix(grid.nside, part_lon, part_lat, lonlat=True)
    matrix = np.zeros((12 * grid.nside**2, len(lat) * len(lon)))
    np.add.at(matrix, (pixels, rows * len(lon) + columns), split**-2)
    return matrix[ring_numbers(grid)]


def harmonics(lon: np.ndarray | Tensor, lat: np.ndarray | Tensor) -> Tensor:
    """The real spherical harmonics up to degree 3, each with a peak of about 1."""
    lon, lat = (torch.as_tensor(angle).double().deg2rad() for angle in (lon, lat))
    z, r = lat.sin(), lat.cos()
    zonal = [z**0, z, (3 * z**2 - 1) / 2, (5 * z**3 - 3 * z) / 2]
    others = [(1, r), (1, 2 * r * z), (1, r * (5 * z**2 - 1) / 1.377)]
    others += [(2, r**2), (2, 2.598 * r**2 * z), (3, r**3)]
    waves = [size * wave(m * lon) for m, size in others for wave in (torch.cos, torch.sin)]
    return torch.stack(torch.broadcast_tensors(*zonal, *waves))


def cell_areas(lat: np.ndarray) -> Tensor:
    """The share of the sphere in each row of cells."""
    edges = np.r_[90, (lat[1:] + lat[:-1]) / 2, -90]
    return torch.from_numpy(-np.diff(np.sin(np.radians(edges))) / 2)
