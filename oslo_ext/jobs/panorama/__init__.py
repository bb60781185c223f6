"""Denoises an equirectangular photo."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...geometry.view import View
from ...models.drunet import SphereDRUNet
from ...models.refiner import Refiner
from ..arrays import Normalised, download, fill_holes, real_array, upload
from ..devices import pick_device, shipped_on
from ..outcome import Outcome, Report, tell
from ..sphere import bounded, check_levels, model_on
from .linear_light import in_compressed_range
from .noise import best_sigma, sample_patches, working_scale
from .padding import inside_padding
from .passes import first_pass, fitted_nside, second_pass

__all__ = ["View", "denoise_panorama", "estimate_sigma", "fitted_nside"]

_ROUNDED_AWAY = 0.35  # for integers: what removing weaker noise gains is lost in rounding
_NO_NOISE = "no noise was found; if it has some, give sigma"
_TOO_WEAK = "sigma is too small to improve whole numbers"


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
        oversampling: from 0.85 to 1.3, a factor on the resolution that the denoiser works at.
            Time and memory grow with its square.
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
    device = pick_device(device)
    model = model_on(device, model)
    if sigma == 0 or strength == 0:
        tell(report, Outcome(0, "given", f"{'sigma' if sigma == 0 else 'strength'} is 0"))
        return image.copy()
    inside, view = inside_padding(image, view or View())
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        photo, normalised = _as_photo(image, device)
        unit = normalised.scale if normalised else 1.0
        patches = sample_patches(photo)
        level = float(best_sigma(patches)) if sigma is None else bounded(float(sigma) / unit)
        source, assumed = "measured" if sigma is None else "given", level * max(strength, 1)
        if assumed * unit <= _ROUNDED_AWAY * (image.dtype.kind != "f"):
            found = 0 if sigma is None else level * unit
            tell(report, Outcome(found, source, _NO_NOISE if sigma is None else _TOO_WEAK))
            return image.copy()
        part = photo[inside].contiguous()
        scale = oversampling * working_scale(patches, assumed)
        first = first_pass(model, part, assumed, view, scale, progress)
        refiner = shipped_on(device, Refiner)
        denoised = second_pass(refiner, part, first, assumed, view.wraps, min(strength, 1))
        if not first.kept.sum().isfinite():  # which integers would hide
            raise ValueError("the network's output is not finite: its weights are unsound")
        if part.shape != photo.shape:
            part, denoised = denoised, photo.clone()
            denoised[inside] = part
        result = download(denoised).reshape(image.shape)
    result = normalised.restored(result) if normalised else result
    unchanged = "nothing in it looks like noise" if _equal(result, image) else None
    tell(report, Outcome(level * unit, source, unchanged))
    return result


def estimate_sigma(image: np.ndarray) -> float:
    """The sigma that `denoise_panorama` takes when it is given none."""
    _check_image(image)
    photo, normalised = _as_photo(image, torch.device("cpu"))
    return float(best_sigma(sample_patches(photo))) * (normalised.scale if normalised else 1.0)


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
