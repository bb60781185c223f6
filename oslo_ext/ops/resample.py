"""Resampling between an equirectangular photo and a sphere. It has no gradient.

A photo is (height, width, 1 or 3) in uint8, uint16 or float32. A sphere is float32 (pixels, lanes)
in xy order; three channels may take four lanes, which a GPU reads faster.
"""

import torch
from torch import Tensor

from ..geometry.grid import Grid
from ..geometry.view import View
from . import native


def photo_to_sphere(photo: Tensor, nside: int, view: View, lanes: int | None = None) -> Tensor:
    """Beyond the edges of a partial view, the photo is mirrored."""
    shape = Grid(nside, "xy").npix, lanes or photo.shape[2]
    sphere = torch.empty(shape, dtype=torch.float32, device=photo.device)
    native.launch("resample", photo.contiguous(), sphere, nside, view.edges, False, None, None, 0.0)
    return sphere


def sphere_to_photo(
    sphere: Tensor,
    photo: Tensor,
    view: View,
    original: tuple[Tensor, Tensor] | None = None,
    knee: float = 0.0,
) -> Tensor:
    """Fills `photo`. Given an `original` photo and its sphere, adds back the detail which that
    sphere could not hold, as far as it stands out above `knee`."""
    nside = Grid.whole(len(sphere), "xy").nside
    extras = original or (None, None)
    native.launch("resample", photo, sphere.contiguous(), nside, view.edges, True, *extras, knee)
    return photo
