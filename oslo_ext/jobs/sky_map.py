"""Denoises a HEALPix map."""

import healpy
import numpy as np
import torch
from torch import Tensor

from ..geometry.grid import Grid
from ..models.drunet import SphereDRUNet
from .arrays import Normalised, download, fill_holes, real_array, upload
from .devices import pick_device
from .noise import patch_noise, sample_patches
from .sphere import bounded, check_levels, denoise_sphere, model_on


def denoise_map(
    values: np.ndarray,
    sigma: float | None = None,
    order: str = "nested",
    *,
    strength: float = 1.0,
    model: SphereDRUNet | None = None,
    device: str | torch.device | None = None,
    progress: bool = False,
) -> np.ndarray:
    """The map with less noise, in the same shape and dtype.

    Args:
        values: (pixels,) or (3, pixels), a whole sphere of any range and sign. Pixels that are
            UNSEEN, masked or not finite are holes: they stay, and their values reach no other.
        sigma: the white noise's standard deviation, in the map's own units. None measures it, for
            each channel by itself.
        order: "nested", "ring" or "xy".

    The other arguments are those of `denoise_panorama`.
    """
    shape = real_array(values, "values").shape
    if not shape or shape[:-1] not in ((), (1,), (3,)):
        raise ValueError(f"a map is (pixels,) or (3, pixels), not {shape}: pass others one by one")
    grid = Grid.whole(shape[-1], order)
    check_levels(sigma, strength)
    device = pick_device(device)
    model = model_on(device, model)
    if sigma == 0 or strength == 0:
        return values.copy()

    result = values.copy()
    channels = result.reshape(-1, grid.npix) if values.ndim == 1 else result
    normalised = [Normalised.of(channel, _known(channel)) for channel in channels]
    with torch.no_grad():
        faces = torch.empty(12, grid.nside, grid.nside, len(channels), dtype=torch.float32)
        for face in range(12):
            rows = _face_rows(grid, face)
            faces[face] = torch.from_numpy(np.stack([one.values[rows] for one in normalised], -1))
        faces = upload(faces.numpy(), device)
        levels = [
            _noise(faces[..., index, None]) if sigma is None else bounded(float(sigma) / one.scale)
            for index, one in enumerate(normalised)
        ]
        if not any(levels):
            return result
        denoised = download(_denoised(faces, levels, strength, model, progress))
    restored = np.empty(channels.shape, np.float32)
    for face in range(12):
        restored[:, _face_rows(grid, face)] = np.moveaxis(denoised[face], -1, 0)
    for channel, one, level, new in zip(channels, normalised, levels, restored, strict=True):
        if level:
            np.asarray(channel)[:] = np.asarray(one.restored(new))
    return result


def _known(values: np.ndarray) -> np.ndarray:
    plain = np.asarray(values)
    known = np.isfinite(plain) & ~np.ma.getmaskarray(values)
    return known & ~healpy.mask_bad(plain) if plain.dtype.itemsize >= 4 else known


def _face_rows(grid: Grid, face: int) -> np.ndarray:
    along = torch.arange(grid.nside, device="cpu")
    return grid.rows(along.new_tensor(face), along, along[:, None]).numpy()


def _noise(faces: Tensor) -> float:
    """Where holes leave no large patch whole, smaller ones serve."""
    patches = sample_patches(faces)
    while True:
        whole = patches[~patches.isnan().flatten(1).any(1)]
        if patches.shape[-1] < 8 or len(whole) >= min(len(patches) / 4, 256):
            return float(patch_noise(whole, white=True))
        half = patches.shape[-1] // 2
        patches = patches.unfold(2, half, half).unfold(3, half, half).reshape(-1, 1, half, half)


def _denoised(
    faces: Tensor, levels: list[float], strength: float, model: SphereDRUNet, progress: bool
) -> Tensor:
    """Channels are scaled to one noise level; one with no noise is left out."""
    for face in faces:
        face.copy_(fill_holes(face.permute(2, 0, 1)[None])[0].permute(1, 2, 0))
    scales = faces.new_tensor(levels)
    noisy = faces.mul_((1 / scales).where(scales > 0, 0)).flatten(0, 2)
    noise_map = faces.new_ones(4 * faces.shape[1] - 1)
    clean = denoise_sphere(model, noisy, noise_map, strength, progress=progress)
    return clean.mul_(scales).view(faces.shape)
