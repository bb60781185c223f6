"""Resampling in float64, with every position taken from healpy."""

import healpy
import numpy as np
import torch
from torch import Tensor

from ..geometry.grid import Grid


def _lanczos(distance: np.ndarray) -> np.ndarray:
    weights = np.sinc(distance) * np.sinc(distance / 4) * (abs(distance) < 4)
    return weights / weights.sum()


def equirectangular_to_healpix(image: Tensor, nside: int) -> Tensor:
    """A whole (channels, height, width) to (channels, pixels) in RING order."""
    channels, height, width = image.shape
    values = image.double().numpy()
    # Going on over a pole leads down the far side, and after two poles back to the start.
    far_side = np.roll(values, -(width // 2), 2)[:, ::-1]
    around = np.concatenate([values, far_side], 1)
    colatitude, longitude = healpy.pix2ang(nside, np.arange(12 * nside**2))
    _, ring, lengths = np.unique(colatitude, return_inverse=True, return_counts=True)
    down = max(0.9 * height / (np.pi * nside), 1)
    across = np.maximum(width / lengths[ring] / np.clip(width / (4 * nside), 1, 4 / 3), 1)
    out = np.empty((channels, len(ring)))
    for pixel, stretch in enumerate(across):
        row = colatitude[pixel] / np.pi * height - 0.5
        column = (longitude[pixel] / (2 * np.pi) + 0.5) * width - 0.5
        ys = np.arange(int(row - 4 * down) - 1, int(row + 4 * down) + 2)
        xs = np.arange(int(column - 4 * stretch) - 1, int(column + 4 * stretch) + 2)
        window = around[:, ys[:, None] % (2 * height), xs % width]
        out[:, pixel] = window @ _lanczos((xs - column) / stretch) @ _lanczos((ys - row) / down)
    return torch.from_numpy(out)


def healpix_to_equirectangular(x: Tensor, height: int, width: int) -> Tensor:
    """(channels, pixels) in RING order to (channels, height, width). Within eight rings of a pole,
    where the kernels' window leaves the sphere, the result is NaN."""
    nside, values = Grid.whole(x.shape[1], "ring").nside, x.double().numpy()
    out = np.full((len(values), height, width), np.nan)
    steps = np.arange(-3, 5)
    of_pixels = healpy.pix2ang(nside, np.arange(x.shape[1]))[0]
    colatitudes, lengths = np.unique(of_pixels, return_counts=True)
    for row, column in np.ndindex(height, width):
        z = np.cos((row + 0.5) * np.pi / height)
        from_pole = nside * (np.sqrt(3 - 3 * abs(z)) if abs(z) > 2 / 3 else 2 - 1.5 * abs(z))
        ring = from_pole if z > 0 else 4 * nside - from_pole
        quadrant, within = divmod(4 * (column + 0.5) / width + 2, 1)
        east = (2 * within - 1) * min(from_pole, nside)
        position = (2 * nside - 1 - ring + np.array([east, -east])) / 2
        xs, ys = np.floor(position).astype(int)[:, None] + steps
        rings = 2 * nside - 1 - xs - ys[:, None]
        if rings.min() >= 1 and rings.max() < 4 * nside:
            angles = np.pi * ((quadrant + 0.5) / 2 + (xs - ys[:, None]) / lengths[rings - 1])
            window = values[:, healpy.ang2pix(nside, colatitudes[rings - 1], angles)]
            out[:, row, column] = window @ _lanczos(xs - position[0]) @ _lanczos(ys - position[1])
    return torch.from_numpy(out)
