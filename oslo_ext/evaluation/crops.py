"""Zoomed crops of the Mollweide projection, side by side."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from .methods import MID_GREY
from .projections import mollweide_crop

_CENTRES = (0.3, 0.0), (0.2, 0.75)  # on the equator, and at 59 degrees south
_SIZE, _REACH = 320, 0.12
_SIGMA = 30


def crop_sigma(sigmas: Iterable[float]) -> float:
    """The one of these noise levels that the crops show."""
    return min(sigmas, key=lambda sigma: abs(sigma - _SIGMA))


def crop_sheet(images: Sequence[Tensor]) -> np.ndarray:
    """uint8 RGB, with a column for each centred image and a row for each place."""
    rows = [
        torch.cat([mollweide_crop(image.cpu(), _SIZE, centre, _REACH) for image in images], 2)
        for centre in _CENTRES
    ]
    pixels = ((torch.cat(rows, 1) + MID_GREY).clamp(0, 1) * 255).byte()
    return pixels.permute(1, 2, 0).contiguous().numpy()
