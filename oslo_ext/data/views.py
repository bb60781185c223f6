"""Clean scenes to train on: turned panoramas, mosaics of flat photos, and simulated skies.

Each is (3, width / 2, width) in [0, 1]. `zoom` enlarges its content.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .camera import blurred
from .draws import Draws, mix_channels

MOSAIC_PHOTOS = 8  # two rows of four


def random_view(photo: Tensor, width: int, zoom: float, draws: Draws) -> Tensor:
    """From a uint8 (height, width, 3) panorama."""
    image = _turned(photo.permute(2, 0, 1).contiguous() / 255, width, zoom, draws)
    return _recoloured(image, (0.55, 1.15), draws)  # many panoramas are dark


def random_mosaic(photos: Sequence[Tensor], width: int, zoom: float, draws: Draws) -> Tensor:
    """From `MOSAIC_PHOTOS` uint8 (height, width, 3) flat photos."""
    squares = torch.stack([_square(photo, width // 4, zoom, draws) for photo in photos])
    image = squares.unflatten(0, (2, 4)).permute(2, 0, 3, 1, 4).reshape(3, width // 2, width)
    return _recoloured(image / 255, (0.75, 1.5), draws)


def random_crop(photo: Tensor, width: int, zoom: float, draws: Draws) -> Tensor:
    """From one uint8 (height, width, 3) photo of any kind."""
    return _recoloured(_square(photo, width, zoom, draws)[:, : width // 2] / 255, (0.6, 1.8), draws)


def with_fine_texture(scene: Tensor, draws: Draws) -> Tensor:
    """Grey grains down to single pixels, as of gravel or cloth, which few photos keep."""
    grains = blurred(draws.noise(1, *scene.shape[1:]), draws.uniform(0.3, 1))
    return (scene * (1 + grains * draws.log_uniform(0.03, 0.4))).clamp(0, 1)


def random_sky(width: int, draws: Draws) -> Tensor:
    """A grey Gaussian field with a power-law spectrum, often with point sources and a beam."""
    field = draws.noise(width // 2, width)
    down = torch.fft.fftfreq(width // 2, device=field.device)[:, None]
    across = torch.fft.rfftfreq(width, device=field.device)
    frequency = torch.hypot(down, across).clamp(min=1 / 256)
    amplitude = frequency ** -draws.uniform(0.4, 1.7)
    spectrum = torch.fft.rfft2(field) * (amplitude / amplitude.square().mean().sqrt())
    if draws.chance(0.4):
        sources = (draws.noise(*field.shape) - draws.uniform(2.8, 3.8)).relu()
        spectrum += torch.fft.rfft2(sources) * draws.log_uniform(5, 100)
    beam = draws.uniform(0.5, 3) if draws.chance(0.6) else 0
    field = torch.fft.irfft2(spectrum * (-2 * (math.pi * beam * frequency) ** 2).exp())
    return (0.5 + field * (draws.log_uniform(0.015, 0.15) / field.std())).expand(3, -1, -1)


def _square(photo: Tensor, side: int, zoom: float, draws: Draws) -> Tensor:
    """(3, side, side) from any place in the photo, mirrored and turned. At a zoom of 1, its own
    pixels."""
    if draws.chance(0.5):
        photo = photo.transpose(0, 1)
    span = min(math.ceil(side / zoom), *photo.shape[:2])
    top, left = (int(draws.host.integers(size - span + 1)) for size in photo.shape[:2])
    square = photo[top : top + span, left : left + span].permute(2, 0, 1)[None].float()
    square = square.flip([axis for axis in (2, 3) if draws.chance(0.5)])
    if span != side:
        square = functional.interpolate(square, side, mode="bicubic", antialias=True)
    return square[0]


def _recoloured(image: Tensor, gammas: tuple[float, float], draws: Draws) -> Tensor:
    image = image.clamp(0, 1) ** (draws.uniform(*gammas) if draws.chance(0.6) else 1)
    saturation = draws.uniform(0.6, 1.5) if draws.chance(0.5) else 1
    colours = np.eye(3) * saturation + (1 - saturation) / 3
    colours *= draws.uniform(0.8, 1.4) * draws.host.uniform(0.9, 1.1, (3, 1))
    if draws.chance(0.2):
        colours = draws.host.permutation(colours)
    return mix_channels(colours, image).clamp(0, 1)


def _rotation(draws: Draws) -> np.ndarray:
    """Half are nearly level, as photos are. Half of each kind also mirror."""
    if draws.chance(0.5):
        matrix, triangle = np.linalg.qr(draws.host.normal(size=(3, 3)))
        return matrix * np.sign(triangle.diagonal())
    yaw, tilt = draws.uniform(0, 2 * math.pi), draws.host.normal(0, 0.02)
    (cos, tilt_cos), (sin, tilt_sin) = np.cos([yaw, tilt]), np.sin([yaw, tilt])
    turn = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    lean = np.array([[1, 0, 0], [0, tilt_cos, -tilt_sin], [0, tilt_sin, tilt_cos]])
    return turn @ lean * [1, draws.host.choice([-1, 1]), 1]


def _turned(image: Tensor, width: int, zoom: float, draws: Draws) -> Tensor:
    """Averages 2 x 2 samples to a pixel, which keeps it as sharp as a reduced photo's."""
    angles = (torch.arange(2 * width, device=image.device) + 0.5) * (math.pi / width)
    cos, sin = angles.cos(), angles.sin()
    radius, height = sin[:width, None], cos[:width, None]
    x, y, z = (
        torch.addcmul(c * height, radius, a * cos + b * sin)
        for a, b, c in _rotation(draws).tolist()
    )
    across = torch.atan2(y, x).mul_(1 / (math.pi * zoom)).add_(draws.uniform(-1, 1) * (zoom != 1))
    down = z.clamp_(-1, 1).asin_().mul_(-2 / (math.pi * zoom))
    places = torch.stack([across, down], -1)[None]
    sampled = functional.grid_sample(image[None], places, "bicubic", "reflection", False)
    return functional.avg_pool2d(sampled[0], 2)
