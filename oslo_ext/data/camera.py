"""A simulated camera: sensor noise in linear light, then all that a camera does to that noise."""

import math

import numpy as np
from torch import Tensor
from torch.nn import functional

from .draws import Draws, constant, mix_channels
from .jpeg import compress

_TOE = 0.055  # keeps the tone curve's slope finite at black


def softened(scene: Tensor, draws: Draws) -> Tensor:
    """A scene as a camera's own pixels show it: a lens blurs it, and its colour is smoothed."""
    luma = scene.mean(0, keepdim=True)
    scene = luma + blurred(scene - luma, draws.uniform(1, 4))
    return blurred(scene, draws.uniform(0.4, 2)).clamp(0, 1)


def photograph(clean: Tensor, level: float, draws: Draws) -> Tensor:
    """(3, height, width) in [0, 1], with sides that are multiples of 16, as a random camera with
    noise of about `level` would save it. The scene is not blurred, so `clean` stays the truth."""
    gamma = draws.uniform(1.6, 2.4)
    lifted = clean + _TOE
    linear = lifted**gamma
    balance = [draws.uniform(1, 2.4), 1, draws.uniform(1, 2.4)] if draws.chance(0.7) else [1] * 3
    gains = constant(balance, clean.device)[:, None, None]
    read = draws.log_uniform(3e-4, 0.1)
    noise = _grain(clean, draws) * (gains * (linear + read * gains)).sqrt()
    saturation = draws.uniform(0, 0.7) if draws.chance(0.6) else 0
    noise = mix_channels(np.eye(3) * (1 + saturation) - saturation / 3, noise)
    if draws.chance(0.65):
        noise = _left_by_own_denoiser(noise, clean, draws)

    shown = (noise * lifted / linear).square().mean().sqrt() / gamma
    noisy = (linear + noise * (level / shown)).clamp(min=0) ** (1 / gamma) - _TOE
    noisy = noisy.clamp(0, 1)
    if draws.chance(0.85):
        return compress(noisy, 99 - 50 * draws.uniform(0, 1) ** 1.5, draws.chance(0.75))
    return in_8_bits(noisy)


def in_8_bits(image: Tensor) -> Tensor:
    return (image * 255).round().clamp(0, 255) / 255


def in_grey(image: Tensor) -> Tensor:
    return image.mean(0, keepdim=True).expand_as(image)


def _left_by_own_denoiser(noise: Tensor, clean: Tensor, draws: Draws) -> Tensor:
    """A camera smooths colour into weak blotches, and smooths flat areas more than edges."""
    luma, reach = noise.mean(0, keepdim=True), draws.log_uniform(0.6, 4)
    noise = luma + blurred(noise - luma, reach) * (reach * draws.log_uniform(0.3, 1.6))
    if draws.chance(0.2):
        return noise
    detail = blurred((clean - blurred(clean, 1.5)).abs().mean(0, keepdim=True), 1.0)
    edge = detail / (detail + draws.log_uniform(0.005, 0.05))
    smoothed = noise.lerp(blurred(noise, draws.uniform(0.7, 1.8)), draws.uniform(0.3, 0.8))
    return (smoothed * draws.uniform(0.3, 1)).lerp(noise, edge)


def _grain(like: Tensor, draws: Draws) -> Tensor:
    """Noise with the correlation that demosaicing, stitching, blur and sharpening give it."""
    _, height, width = like.shape
    zoom = draws.uniform(1, 1.8) if draws.chance(0.3) else 1
    noise = draws.noise(3, 2 * math.ceil(height / zoom / 2), 2 * math.ceil(width / zoom / 2))
    if draws.chance(0.5):
        noise = _demosaiced(noise[0], draws.uniform(0, 1) if draws.chance(0.6) else 0)
    if zoom > 1:
        noise = functional.interpolate(noise[None], (height, width), mode="bilinear")[0]
    if draws.chance(0.5):
        noise = blurred(noise, draws.uniform(0.3, 1.1))
    if draws.chance(0.2):
        noise = noise + (noise - blurred(noise, 1.0)) * draws.uniform(0.3, 1.5)
    return noise


def _demosaiced(mosaic: Tensor, shared_detail: float) -> Tensor:
    """Bilinear, from a Bayer pattern. Better methods share fine detail among the colours."""
    planes = mosaic.new_zeros(3, *mosaic.shape)
    for colour, y, x in (0, 0, 0), (1, 0, 1), (1, 1, 0), (2, 1, 1):
        planes[colour, y::2, x::2] = mosaic[y::2, x::2]
    tent = [0.5, 1, 0.5]
    colours = _filtered(planes, tent)
    colours[1] = planes[1] + (colours[1] - planes[1]) * (planes[1] == 0) / 2
    return colours + shared_detail * (mosaic - _filtered(mosaic[None], tent) / 4)


def blurred(image: Tensor, sigma: float) -> Tensor:
    reach = math.ceil(2 * sigma)
    weights = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    return _filtered(image, (weights / weights.sum()).tolist())


def _filtered(image: Tensor, weights: list[float]) -> Tensor:
    """A separable filter as shifted sums: cuDNN would plan anew for every size of image."""
    reach = len(weights) // 2
    padded = functional.pad(image, (reach,) * 4, "reflect")
    for dim in -1, -2:
        total = padded.narrow(dim, 0, image.shape[dim]) * weights[0]
        for offset, weight in enumerate(weights[1:], 1):
            total.add_(padded.narrow(dim, offset, image.shape[dim]), alpha=weight)
        padded = total
    return padded
