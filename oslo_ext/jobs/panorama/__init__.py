"""Denoises an equirectangular photo on the sphere."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...geometry.view import View
from ...models.drunet import SphereDRUNet
from ...ops.resample import photo_to_sphere, sphere_to_photo
from ..arrays import Normalised, download, fill_holes, real_array, upload
from ..blocks import MARGIN, Block
from ..devices import pick_device
from ..noise_map import resampled_noise
from ..outcome import Outcome, Report, tell
from ..sphere import bounded, check_levels, denoise_sphere, model_on, nside_step
from .linear_light import in_compressed_range
from .noise import photo_noise
from .padding import inside_padding

__all__ = ["MAX_WIDTH", "View", "denoise_panorama", "estimate_sigma", "fitted_nside"]

MAX_WIDTH = 32768  # of the whole sphere at the photo's resolution
_NSIDE_PER_WIDTH = 7 / 32
_KNEE = 5.5  # times sigma: detail that the sphere cannot hold is put back where it is stronger
_BELT = 83.0  # degrees of latitude within which HEALPix rings keep their full length


def denoise_panorama(
    image: np.ndarray,
    sigma: float | None = None,
    *,
    strength: float = 1.0,
    model: SphereDRUNet | None = None,
    device: str | torch.device | None = None,
    progress: bool = False,
    view: View | None = None,
    oversampling: float = 1.0,
    linear: bool = False,
    report: Report | None = None,
) -> np.ndarray:
    """The photo with less noise, in the same shape and dtype.

    Args:
        image: (height, width, 3) RGB or (height, width) grey, equirectangular. Floats may have any
            range and are not clipped; those that are not finite stay as they are.
        sigma: the noise's standard deviation, in the image's own units. None measures it.
        strength: below 1, the share of the noise to remove; above 1, a factor on sigma.
        model: by default a shipped one: the large one on a GPU, else the compact one.
        device: by default a GPU, if there is one.
        view: what a partial panorama shows. By default the image is the whole sphere.
        oversampling: from 0.85 to 1.3, a factor on the sphere's nside. More keeps a little more
            of a very sharp photo's detail; time and memory grow with its square.
        linear: the floats are light itself, as in an HDR file. They are denoised on a compressed
            scale, where white is 1 and sigma is taken, and keep their total.
        report: is told the sigma used, or why nothing changed.
    """
    if not 0.85 <= oversampling <= 1.3:
        raise ValueError(f"oversampling must be from 0.85 to 1.3, not {oversampling}")
    _check_image(image)
    check_levels(sigma, strength)
    job = partial(denoise_panorama, sigma=sigma, strength=strength, model=model, device=device)
    job = partial(job, progress=progress, view=view, oversampling=oversampling, report=report)
    if image.shape[2:] == (3,) and _equal(image[..., :2], image[..., 1:]):  # grey stays grey
        return job(image[..., :1], linear=linear).repeat(3, 2)
    if linear:
        return in_compressed_range(image, job, (view or View()).wraps)
    inside, view = inside_padding(image, view or View())
    size = image[inside].shape[:2]
    view = _working_view(view, *size)
    device = pick_device(device)
    model = model_on(device, model)
    if sigma == 0 or strength == 0:
        tell(report, Outcome(0, "given", f"{'sigma' if sigma == 0 else 'strength'} is 0"))
        return image.copy()
    with torch.no_grad():
        photo, normalised = _as_photo(image, device)
        unit = normalised.scale if normalised else 1.0
        level = float(photo_noise(photo)) if sigma is None else bounded(float(sigma) / unit)
        if level == 0:
            tell(report, Outcome(0, "measured", "no noise was found; if it has some, give sigma"))
            return image.copy()
        width = 360 / min(_pixel_angles(view, *size))
        nside = fitted_nside(width * oversampling, nside_step(model))
        part = photo[inside].contiguous()
        denoised, is_finite = _denoised(part, level, strength, model, view, nside, progress)
        if part.shape != photo.shape:
            part, denoised = denoised, photo.clone()
            denoised[inside] = part
        result = download(denoised).reshape(image.shape)
    if not is_finite:
        raise ValueError("the network's output is not finite: its weights are unsound")
    result = normalised.restored(result) if normalised else result
    unchanged = "nothing in it looks like noise" if _equal(result, image) else None
    tell(report, Outcome(level * unit, "measured" if sigma is None else "given", unchanged))
    return result


def estimate_sigma(image: np.ndarray) -> float:
    """The sigma that `denoise_panorama` takes when it is given none."""
    _check_image(image)
    photo, normalised = _as_photo(image, torch.device("cpu"))
    return float(photo_noise(photo)) * (normalised.scale if normalised else 1.0)


def fitted_nside(width: float, step: int = 8) -> int:
    """The sphere for a photo of this whole width, a multiple of `step`."""
    return step * math.ceil(width * _NSIDE_PER_WIDTH / step - 1e-6)


def _check_image(image: np.ndarray) -> None:
    shape = real_array(image, "image").shape
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)) or 0 in shape:
        raise ValueError(
            f"a panorama is (height, width, 3) or (height, width), not {shape}: put the channels "
            "last, and leave alpha out"
        )


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    """A few rows tell nearly all images apart."""
    return all(np.array_equal(first[::step], second[::step], equal_nan=True) for step in (256, 1))


def _as_photo(image: np.ndarray, device: torch.device) -> tuple[Tensor, Normalised | None]:
    """The image as the kernels take it, and the way back if it had to be converted."""
    ordinary = image.dtype == np.float32 and 1e-3 < max(image.max(), -image.min()) < 1e9
    if ordinary or image.dtype in (np.uint8, np.uint16):
        return upload(np.atleast_3d(image), device), None
    normalised = Normalised.of(image, np.isfinite(image))
    planes = upload(np.atleast_3d(normalised.values), device).permute(2, 0, 1)
    return fill_holes(planes[None])[0].permute(1, 2, 0).contiguous(), normalised


def _pixel_angles(view: View, height: int, width: int) -> tuple[float, float]:
    return (view.east - view.west) / width, (view.north - view.south) / height


def _working_view(view: View, height: int, width: int) -> View:
    """Where to put the photo. Ends that do not meet are kept apart, and a small part of the sphere
    is enlarged, so that the work follows the photo's size."""
    if not view.wraps:
        widest = 360 / (width + 4 * MARGIN)
        across, down = _pixel_angles(view, height, width)
        if (enlarged := min(widest, _BELT / height)) >= min(across, down):
            half_width, half_height = enlarged * width / 2, enlarged * height / 2
            view = View(-half_width, half_width, -half_height, half_height)
        else:
            half_width = min(across, widest) * width / 2
            view = View(-half_width, half_width, view.south, view.north)
    if (whole := round(360 / min(_pixel_angles(view, height, width)))) > MAX_WIDTH:
        raise ValueError(
            f"the whole sphere would be {whole} pixels wide at this panorama's resolution, and the "
            f"limit is {MAX_WIDTH}: reduce it"
        )
    return view


def _denoised(
    photo: Tensor,
    sigma: float,
    strength: float,
    model: SphereDRUNet,
    view: View,
    nside: int,
    progress: bool,
) -> tuple[Tensor, Tensor]:
    """The photo, and whether the network's output was finite, which integers would hide."""
    height, width, channels = photo.shape
    across, down = _pixel_angles(view, height, width)
    noisy = photo_to_sphere(photo, nside, view, 4 if photo.is_cuda and channels == 3 else channels)
    area = math.radians(across) * math.radians(down)
    noise_map = resampled_noise(sigma, area, nside, photo.device)
    cropped = not view.wraps or view.north - view.south < _BELT
    wanted = (lambda block: _shows(view, block)) if cropped else None
    clean = denoise_sphere(model, noisy, noise_map, strength, wanted=wanted, progress=progress)
    knee = _KNEE * sigma * strength
    result = sphere_to_photo(clean, torch.empty_like(photo), view, (photo, noisy), knee)
    return result, clean.sum().isfinite()


def _shows(view: View, block: Block) -> bool:
    """Whether the photo reads the block, as told by every eighth pixel and some slack."""
    import healpy  # slow to import, and whole panoramas do without it

    x, y = (np.arange(r.start + MARGIN, r.stop - MARGIN, 8) for r in (block.xs, block.ys))
    numbers = healpy.xyf2pix(block.nside, x, y[:, None], block.face)
    longitude, latitude = healpy.pix2ang(block.nside, numbers, lonlat=True)
    slack = 16 * 90 / block.nside
    between = (latitude > view.south - slack) & (latitude < view.north + slack)
    slack = slack / np.cos(np.radians(latitude))
    beside = (longitude - view.west + slack) % 360 < view.east - view.west + 2 * slack
    return bool((between & beside).any())
