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
    native.launch("resample", photo.contiguous(), sphere, nside, view.edges, False)
    return sphere


def sphere_to_photo(sphere: Tensor, height: int, width: int, view: View) -> Tensor:
    """In float32."""
    nside = Grid.whole(len(sphere), "xy").nside
    photo = sphere.new_empty(height, width, min(sphere.shape[1], 3))
    native.launch("resample", photo, sphere.contiguous(), nside, view.edges, True)
    return photo
