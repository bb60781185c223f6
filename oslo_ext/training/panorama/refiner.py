"""The refiner's data and loss: photos, with what the denoiser's first pass made of them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...data.camera import in_8_bits, in_grey, photograph, softened
from ...data.draws import Draws
from ...data.views import with_fine_texture
from ...geometry.view import View
from ...jobs.panorama.passes import first_pass, refiner_inputs
from ...models.drunet import SphereDRUNet
from ...models.refiner import Refiner
from .pairs import Scene, camera_level

_WIDTH = 512
_PATCH = 64
_KINDS = {"white": 0.64, "camera": 0.34, "clean": 0.02}
_ERROR_FLOOR = 0.15  # in sigmas: errors far below this count for little


def refiner_example(scene: Scene, model: SphereDRUNet, draws: Draws) -> Tensor:
    """float16 (height, width, 12), in sigmas: the refiner's inputs, and the noise."""
    kind = draws.host.choice(list(_KINDS), p=list(_KINDS.values()))
    soft = draws.chance(0.7 if kind == "camera" else 0.15)
    zoom = draws.log_uniform(1.3, 3.2) if soft else min(draws.log_uniform(0.6, 1.6), 1)
    clean, grey = scene(_WIDTH, zoom, draws), draws.chance(0.08)
    if soft and draws.chance(0.9 if kind == "camera" else 0.3):
        clean = softened(clean, draws)
    elif draws.chance(0.06):
        clean = with_fine_texture(clean, draws)
    clean = in_grey(clean) if grey else clean
    if kind == "camera":
        noisy = photograph(clean, camera_level(draws), draws)
        noisy = in_grey(noisy) if grey else noisy
        sigma = float((noisy - clean).square().mean().sqrt() * draws.host.lognormal(0.3, 0.4))
    elif kind == "white":
        sigma = draws.log_uniform(*((2.5, 55) if draws.chance(0.8) else (0.1, 2.5))) / 255
        noisy = clean + sigma * draws.noise(1 if grey else 3, *clean.shape[1:])
        noisy = in_8_bits(noisy) if draws.chance(0.15) else noisy
    else:
        noisy, sigma = clean, draws.log_uniform(0.2, 3) / 255

    is_coarse = soft and kind == "camera"
    scales = (0.75, 0.75, 0.75, 1) if is_coarse else (0.75, 1, 1, 1, 1, 1, 1.15, 1.15)
    view = View() if draws.chance(0.62) else View(-40, 40, -20, 20)
    noisy, clean = (image.permute(1, 2, 0).contiguous() for image in (noisy, clean))
    with torch.no_grad():
        first = first_pass(model, noisy, sigma, view, float(draws.host.choice(scales)), False)
    centre = first.kept.mean((0, 1))  # for float16's sake
    parts = refiner_inputs(noisy - centre, first.held - centre, first.kept - centre, sigma)
    return torch.cat([*parts, (noisy - clean)[None] / sigma], 3)[0].half()


def refiner_batches(examples: Tensor, batch: int, seed: int) -> Callable[[int], tuple[Tensor]]:
    """Patches of the examples, mirrored at random. Rows are drawn by their area on a sphere, but
    for some at the poles, where resampling loses nearly all of the noise."""

    def batches(step: int) -> tuple[Tensor]:
        host, patches = np.random.default_rng((seed, 0, step)), []
        for example in (examples[index] for index in host.integers(len(examples), size=batch)):
            height = np.clip(host.uniform(-1.05, 1.05), -1, 1)
            top = int(np.arccos(height) / np.pi * (len(example) - _PATCH))
            left = host.integers(_WIDTH - _PATCH)
            patch = example[top : top + _PATCH, left : left + _PATCH]
            patches.append(patch.flip([axis for axis in (0, 1) if host.random() < 0.5]))
        return (torch.stack(patches).float(),)

    return batches


def refiner_loss(refiner: Refiner, batch: Tensor) -> Tensor:
    """In decibels, as scores are, above the floor."""
    *parts, noise = batch.chunk(4, 3)
    error = refiner(*parts) - noise
    return 10 * (1 + error.square().mean((1, 2, 3)) / _ERROR_FLOOR**2).log10().mean()
