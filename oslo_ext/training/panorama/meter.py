"""The noise meter's data and loss: photos, with the decibels that each choice of sigma loses."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...data.camera import blurred, in_8_bits, in_grey, photograph, softened
from ...data.draws import Draws
from ...data.jpeg import compress
from ...geometry.view import View
from ...jobs.panorama.noise import without_blanks, working_scale
from ...jobs.panorama.passes import first_pass, second_pass
from ...models.drunet import SphereDRUNet
from ...models.meter import PATCH, NoiseMeter, described
from ...models.refiner import Refiner
from .pairs import Scene, camera_level

_WIDTH = 256
_CAMERA_EVERY = 3  # its examples are the costly ones, so they are fewer, and drawn more often
_RUNG = 2.5  # between the five sigmas of a ladder
_KNOTS = 17  # of the curve through a ladder's losses
_REACH = 2 * math.log(_RUNG)
_TOO_LOW, _TOO_HIGH = 0.2, 3.0  # decibels for each factor of e beyond the ladder
_SHOWN = 96  # patches of a photo in a batch

Example = tuple[Tensor, Tensor, Tensor]  # features, the ladder's middle as a log, and the curve


def meter_example(
    number: int, scene: Scene, model: SphereDRUNet, refiner: Refiner, draws: Draws
) -> Example:
    is_camera, grey = number % _CAMERA_EVERY == 0, draws.chance(0.08)
    soft = draws.chance(0.45 if is_camera else 0.2)
    zoom = draws.log_uniform(1.2, 3.5) if soft else min(draws.log_uniform(0.4, 2.5), 1)
    clean = scene(_WIDTH, zoom, draws)
    clean = softened(clean, draws) if soft and draws.chance(0.9 if is_camera else 0.4) else clean
    clean = in_grey(clean) if grey else clean
    if is_camera:
        level = camera_level(draws) * draws.log_uniform(0.6, 1.8)
        noisy = (photograph if draws.chance(0.75) else _with_coarse_noise)(clean, level, draws)
        noisy = in_grey(noisy) if grey else noisy
        middle, curve = _tried(noisy, clean, model, refiner)
    else:
        noisy, middle = _with_white_noise(clean, grey, draws)
        # White noise is to be read as it is, but too faint a noise may well be missed.
        error = torch.linspace(-_REACH, _REACH, _KNOTS, device=clean.device)
        curve = _TOO_HIGH * error.maximum(-error * min(255 * middle, 1))
    features, unit = described(without_blanks(_patches(noisy)))
    return features.half(), (middle / unit).log().clamp(-12, 6), curve


def _patches(image: Tensor) -> Tensor:
    return image.unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH).flatten(1, 2).transpose(0, 1)


def _with_coarse_noise(clean: Tensor, level: float, draws: Draws) -> Tensor:
    """As in a photo that was enlarged or developed from a raw file, with little or no JPEG."""
    noise = blurred(draws.noise(*clean.shape), draws.uniform(0.5, 1.7))
    noise = noise + draws.uniform(0, 1) * draws.chance(0.4) * noise.mean(0) * 2
    noise *= (clean + 0.1) ** draws.uniform(-0.8, 0.3)
    noisy = (clean + noise * (level / noise.std())).clamp(0, 1)
    if draws.chance(0.4):
        return compress(noisy, draws.uniform(88, 99), draws.chance(0.6))
    return in_8_bits(noisy)


def _with_white_noise(clean: Tensor, grey: bool, draws: Draws) -> tuple[Tensor, float]:
    """Whatever a drawing or a photo of good quality holds already is not noise."""
    if draws.chance(0.04):
        shades = int(draws.host.integers(2, 8))
        clean = (clean * shades).round() / shades
    elif draws.chance(0.05):
        clean = clean.lerp(clean.mean((1, 2), keepdim=True), 1 - draws.log_uniform(0.003, 0.3))
    elif draws.chance(0.4):
        clean = compress(clean, draws.uniform(92, 99), draws.chance(0.5))
    faint = draws.chance(0.45)
    sigma = draws.log_uniform(*((0.03, 1) if faint else (1, 70))) / 255
    grain = not faint and sigma > 3 / 255 and draws.chance(0.05)
    if not (faint or grey or grain) and draws.chance(0.06):  # the finest grey texture
        clean = clean + sigma * draws.uniform(0.5, 3) * draws.noise(1, *clean.shape[1:])
    noisy = clean + sigma * draws.noise(1 if grey or grain else 3, *clean.shape[1:])
    return in_8_bits(noisy) if draws.chance(0.4) else noisy, sigma


@torch.no_grad()
def _tried(
    noisy: Tensor, clean: Tensor, model: SphereDRUNet, refiner: Refiner
) -> tuple[float, Tensor]:
    """Denoises the photo's middle at a ladder's sigmas. The lowest is taken to change nothing."""
    middle = 0.75 * max(float((noisy - clean).square().mean().sqrt()), 0.3 / 255)
    scale = working_scale(_patches(noisy), 2 * middle)
    noisy, clean = (image[:, 32:-32, 64:-64].permute(1, 2, 0) for image in (noisy, clean))
    centre = noisy.mean((0, 1))
    sigmas = [middle * _RUNG**power for power in (-1, 0, 1, 2)]
    stacked = torch.cat([(noisy - centre) / sigma for sigma in sigmas]).contiguous()
    first = first_pass(model, stacked, 1.0, View(-10, 10, -20, 20), scale, False)
    parts = second_pass(refiner, stacked, first, 1.0, False).chunk(len(sigmas))
    results = [noisy, *(part * sigma + centre for part, sigma in zip(parts, sigmas, strict=True))]
    errors = (torch.stack(results) - clean)[:, 4:-4, 4:-4].square().mean((1, 2, 3))
    losses = 10 * (errors + (0.2 / 255) ** 2).log10().view(1, 1, 1, -1)
    curve = functional.interpolate(losses, (1, _KNOTS), mode="bicubic", align_corners=True)
    return middle, (curve - curve.min()).flatten()


def meter_batches(examples: Sequence[Tensor], batch: int, seed: int) -> Callable[[int], Example]:
    """About half are from cameras. Each shows a random part of its patches."""
    features, middles, curves = examples

    def batches(step: int) -> Example:
        host = np.random.default_rng((seed, 0, step))
        chosen = host.integers(len(features), size=batch)
        chosen[::3] -= chosen[::3] % _CAMERA_EVERY
        shown = host.permutation(features.shape[1])[:_SHOWN]
        return features[chosen[:, None], shown].float(), middles[chosen], curves[chosen]

    return batches


def meter_loss(meter: NoiseMeter, features: Tensor, middles: Tensor, curves: Tensor) -> Tensor:
    """The decibels lost against the best sigma."""
    error = meter(features) - middles
    knots = torch.linspace(-_REACH, _REACH, _KNOTS, device=error.device)
    distance = (error.clamp(-_REACH, _REACH)[:, None] - knots).abs() / (knots[1] - knots[0])
    lost = ((1 - distance).relu() * curves).sum(1)
    # The curve is level below its end, and would teach nothing there.
    lost = lost + (_TOO_LOW + curves[:, 0] / 2) * (-_REACH - error).relu()
    return (lost + _TOO_HIGH * (error - _REACH).relu()).mean()
