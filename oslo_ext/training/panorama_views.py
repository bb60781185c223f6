"""New clean panoramas from old ones: turned, mirrored, scaled and recoloured."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .draws import Draws, mix_channels


def random_view(photo: Tensor, width: int, zoom: float, draws: Draws) -> Tensor:
    """(3, width / 2, width) in [0, 1] from a uint8 (height, width, 3) photo."""
    image = _turned(photo.permute(2, 0, 1).contiguous() / 255, width, zoom, draws)
    # Many photos are dark, so this brightens more often than not.
    image = image.clamp(0, 1) ** (draws.uniform(0.55, 1.15) if draws.chance(0.6) else 1)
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
