"""Whole noisy spheres with their clean twins, made by the path that the jobs take."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...data.camera import in_8_bits, in_grey, photograph, softened
from ...data.draws import Draws
from ...data.views import random_sky
from ...geometry.view import View
from ...jobs.noise_map import for_each_pixel, resampled_noise
from ...jobs.panorama.noise import best_sigma, sample_patches
from ...ops.resample import photo_to_sphere

# A pair is float32 (pixels, 7), in xy order.
NOISY, CLEAN, NOISE_MAP = slice(0, 3), slice(3, 6), slice(6, 7)

Scene = Callable[[int, float, Draws], Tensor]  # from a width and a zoom: see data/views.py

_KINDS = {"white": 0.5, "camera": 0.32, "on the sphere": 0.1, "clean": 0.07, "blank": 0.01}
_GREY_SHARE = 0.09
_SKY_SHARE = 0.3  # of the scenes with noise on the sphere
_NSIDE_PER_WIDTH = (0.21, 0.27)


def paper_pair(photo: Tensor, nside: int, draws: Draws) -> Tensor:
    """The paper's data: white noise on the photo, with sigma from 0 to 50."""
    clean, sigma = photo.permute(2, 0, 1) / 255, draws.uniform(0, 50) / 255
    return _resampled(clean + sigma * draws.noise(*clean.shape), clean, sigma, 0, nside)


def mixed_pair(scene: Scene, nside: int, draws: Draws) -> Tensor:
    """One of all the kinds of noise that the jobs meet."""
    kind = draws.host.choice(list(_KINDS), p=list(_KINDS.values()))
    width = 32 * math.ceil(nside / draws.uniform(*_NSIDE_PER_WIDTH) / 32)
    # Cameras' own pixels are softer than those of a reduced photo.
    zooms = (0.8, 3.2) if kind == "camera" else (0.6, 1.4)
    zoom = draws.log_uniform(*zooms) if draws.chance(0.85 if kind == "camera" else 0.7) else 1
    sky = kind == "on the sphere" and draws.chance(_SKY_SHARE)
    clean = random_sky(width, draws) if sky else scene(width, zoom, draws)
    if kind == "camera" and zoom > 1.3:
        clean = softened(clean, draws)
    grey = sky or draws.chance(0.3 if kind == "on the sphere" else _GREY_SHARE)
    if grey:
        clean = in_grey(clean)
    if kind == "blank":
        clean = torch.zeros_like(clean)

    # The jobs take out each channel's mean.
    centre = clean.mean((1, 2)) + draws.uniform(-0.15, 0.15) * draws.chance(0.5)
    if kind != "on the sphere":
        noisy, level = _noisy_photo(clean, kind, grey, draws)
        return _resampled(noisy, clean, level, centre, nside)
    sphere, sigma = _on_sphere(clean, centre, nside), _white_sigma(draws)
    noisy = sphere + sigma * draws.noise(len(sphere), 1 if grey else 3)
    return torch.cat([noisy, sphere, sphere.new_full((len(sphere), 1), sigma)], 1)


def camera_level(draws: Draws) -> float:
    """From 1 to 22 of 255, and mostly near 5."""
    return math.sqrt(draws.log_uniform(1, 22) * draws.log_uniform(1, 22)) / 255


def _white_sigma(draws: Draws) -> float:
    return (draws.uniform(5, 60) if draws.chance(0.72) else draws.log_uniform(0.5, 12)) / 255


def _measured(image: Tensor) -> Tensor:
    return best_sigma(sample_patches(image.permute(1, 2, 0)))


def _on_sphere(image: Tensor, centre: float | Tensor, nside: int) -> Tensor:
    return photo_to_sphere(image.permute(1, 2, 0), nside, View()).sub_(centre)


def _resampled(
    noisy: Tensor, clean: Tensor, sigma: float | Tensor, centre: float | Tensor, nside: int
) -> Tensor:
    area = 2 * math.pi**2 / clean[0].numel()
    noise_map = for_each_pixel(resampled_noise(sigma, area, nside, clean.device))
    return torch.cat([*(_on_sphere(one, centre, nside) for one in (noisy, clean)), noise_map], 1)


def _noisy_photo(
    clean: Tensor, kind: str, grey: bool, draws: Draws
) -> tuple[Tensor, float | Tensor]:
    """The noisy photo, and the sigma that a user or the estimator would give for it."""
    if kind == "blank":
        return clean, draws.uniform(0, 60) / 255
    if kind == "white":
        sigma = _white_sigma(draws)
        noisy = clean + sigma * draws.noise(1 if grey else 3, *clean.shape[1:])
        return in_8_bits(noisy) if draws.chance(0.15) else noisy, sigma
    if kind == "clean":
        return clean, _measured(clean) * draws.log_uniform(0.4, 1.25)
    noisy = photograph(clean, draws.log_uniform(1.5, 24) / 255, draws)
    if grey:
        noisy = in_grey(noisy)
    level = _measured(noisy) if draws.chance(0.55) else (noisy - clean).square().mean().sqrt()
    # One number cannot describe such noise, so the network learns to take it as a hint.
    return noisy, level * math.exp(draws.host.normal(-0.1, 0.25))
