"""A photo's two passes: the denoiser, on a sphere or a plane, then the refiner on its own pixels.

A photo is a contiguous (height, width, 1 or 3) in uint8, uint16 or float32.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...geometry.plane import plane
from ...geometry.view import View
from ...models.drunet import SphereDRUNet
from ...models.refiner import Refiner
from ...ops.recycling import recycled_signals
from ...ops.resample import photo_to_sphere, sphere_to_photo
from ..blocks import MARGIN
from ..noise_map import resampled_noise
from ..sphere import centre_of, counted, denoise_sphere, network_change, nside_step, pixels_at_once
from .image_blocks import cut_image

_NSIDE_PER_WIDTH = 7 / 32
_MAX_NSIDE = 9600
_WORTHWHILE = 1.6  # a sphere may be this many times as large as the part of it that a photo fills
_REFINER_MARGIN = 32  # as far as its layers reach
_LITTLE_NOISE, _STRONG_DETAIL = 0.07, 300.0  # powers over sigma squared, by trial on sharp photos
_BLOCK_PIXELS = {"cpu": 640**2, "cuda": 2560**2}


class FirstPass(NamedTuple):
    """Two float32 images of the photo's shape."""

    held: Tensor  # the photo, resampled to the denoiser's pixels and back
    kept: Tensor  # the same, denoised in between


def fitted_nside(width: float, step: int = 8) -> int:
    """The sphere for a photo of this whole width, a multiple of `step`."""
    return step * math.ceil(width * _NSIDE_PER_WIDTH / step - 1e-6)


def first_pass(
    model: SphereDRUNet, photo: Tensor, sigma: float, view: View, scale: float, progress: bool
) -> FirstPass:
    """Runs the denoiser at `scale` times its usual resolution."""
    height, width, channels = photo.shape
    across, down = (view.east - view.west) / width, (view.north - view.south) / height
    whole_width = 360 / min(across, down)
    nside = fitted_nside(whole_width * scale, nside_step(model))
    if not view.wraps or whole_width**2 / 2 > _WORTHWHILE * height * width or nside > _MAX_NSIDE:
        return _on_plane(model, photo, sigma, view.wraps, scale, progress)
    area = math.radians(across) * math.radians(down)
    noise_map = resampled_noise(sigma, area, nside, photo.device)
    sphere = photo_to_sphere(photo, nside, view, 4 if photo.is_cuda and channels == 3 else channels)
    kept = denoise_sphere(model, sphere, noise_map, progress=progress)
    kept = sphere_to_photo(kept, height, width, view)
    return FirstPass(sphere_to_photo(sphere, height, width, view), kept)


@recycled_signals()
def _on_plane(
    model: SphereDRUNet, photo: Tensor, sigma: float, wraps: bool, scale: float, progress: bool
) -> FirstPass:
    step, channels = nside_step(model), photo.shape[2]
    limit = min(_BLOCK_PIXELS[photo.device.type], pixels_at_once(model, photo.device))
    result = FirstPass(*(torch.empty_like(photo, dtype=torch.float32) for _ in range(2)))
    for block in counted(cut_image(photo, wraps, step, MARGIN, limit), progress):
        noisy = block.read(photo)
        height, width = (step * math.ceil(side * scale / step) for side in noisy.shape[:2])
        values = _resized(noisy, height, width).reshape(-1, channels)
        levels = values.new_full((len(values), 1), sigma * scale)
        centred = values - centre_of(values[None]) * model.residual
        change = network_change(model, centred, levels, plane(height, width))
        for image, part in zip(result, (values, values + change), strict=True):
            block.write(image, _resized(part.view(height, width, channels), *noisy.shape[:2]))
    return result


def _resized(image: Tensor, height: int, width: int) -> Tensor:
    if image.shape[:2] == (height, width):
        return image
    planes, shrinks = image.permute(2, 0, 1)[None], height * width < image[..., 0].numel()
    planes = functional.interpolate(planes, (height, width), mode="bicubic", antialias=shrinks)
    return planes[0].permute(1, 2, 0)


def refiner_inputs(photo: Tensor, held: Tensor, kept: Tensor, sigma: float) -> list[Tensor]:
    parts = (photo - held).div_(sigma), (held - kept).div_(sigma), kept / sigma
    return [part.expand(1, -1, -1, 3) for part in parts]


def _trust_in(noise: Tensor, photo: Tensor, sigma: float, step: int) -> Tensor:
    """From 0 to 1 for each pixel. Where the refiner finds next to no noise, under detail that is
    far stronger than sigma, what it finds is mostly its own error."""
    slopes = (photo[::step, ::step] - photo[1::step, 1::step]) / sigma
    samples = torch.stack([part.square().mean(2) for part in (noise[::step, ::step], slopes)])
    found, detail = functional.avg_pool2d(samples, 5, 1, 2, count_include_pad=False)
    trust = (found / _LITTLE_NOISE + _STRONG_DETAIL / detail - 0.5).clamp_(0, 1)
    return functional.interpolate(trust[None, None], noise.shape[:2])[0, 0, :, :, None]


@recycled_signals()
def second_pass(
    refiner: Refiner, photo: Tensor, first: FirstPass, sigma: float, wraps: bool, share: float = 1.0
) -> Tensor:
    """The photo, in its own type, less `share` of its noise."""
    result, limit = torch.empty_like(photo), _BLOCK_PIXELS[photo.device.type]
    for block in cut_image(photo, wraps, refiner.step, _REFINER_MARGIN, limit):
        noisy, held, kept = map(block.read, (photo, *first))
        noise = refiner(*refiner_inputs(noisy, held, kept, sigma))[0]
        noise *= _trust_in(noise, noisy, sigma, refiner.step)
        noise = noise if photo.shape[2] == 3 else noise.mean(2, keepdim=True)
        block.write(result, noisy.sub_(noise, alpha=sigma * share))
    return result
