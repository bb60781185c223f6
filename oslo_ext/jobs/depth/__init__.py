"""Denoises depth maps."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...models.pcnn import PCNN
from ...models.srcnn import DepthDenoiser
from ..arrays import check_sigma
from ..devices import placed_on
from ..outcome import Outcome, Report, tell
from .frames import DepthFrames
from .holes import small_hole_sources
from .noise import SCALES, DepthNoise, measure_noise
from .outliers import find_outliers
from .replay import replayed

Depth = TypeVar("Depth", np.ndarray, Tensor)
Network = Callable[[Tensor], Tensor]

# In units of the noise. Larger values can only be markers of "no data", and may overflow float32.
_LARGEST = 1e30
_WORTH_A_PASS = 0.1  # a coarser scale is denoised if more than this share of the noise is left
# The paper's network is the better one under white noise so heavy that all depths lie within this
# many sigmas of their median. On the training maps it does best when told a little less than sigma.
_HEAVY_RANGE, _HEAVY_SIGMA = 50, 0.96


def denoise_depth(
    depth: Depth,
    sigma: float | DepthNoise | None = None,
    valid: np.ndarray | Tensor | None = None,
    *,
    strength: float = 1.0,
    remove_outliers: bool = False,
    fill_holes: bool = False,
    model: DepthDenoiser | None = None,
    device: str | torch.device | None = None,
    report: Report | None = None,
) -> Depth:
    """Denoises depths or disparities in any unit: an array or a tensor of (height, width), or a
    batch of (..., height, width). Returns the same kind, shape, dtype and device, with no gradient.

    Holes stay as they are, and never pull on their neighbours.

    Args:
        sigma: the noise's standard deviation, in the units of `depth`, or what
            `estimate_depth_noise` found. None measures each frame's own noise.
        valid: true where a pixel holds a measurement. By default, where it is positive, and in
            16 bits not 65535. A pixel that is not finite, or is masked, is always a hole.
        strength: multiplies the noise: more is smoother, and 0 smooths nothing.
        remove_outliers: turns flying pixels and speckles into holes: 0, or NaN among floats.
        fill_holes: fills holes up to 16 pixels wide from their nearest valid pixels.
        model: by default the shipped PCNN that suits the noise. Yours is left as it is, and
            copied if it is elsewhere.
        device: where the work is done: by default a tensor's own, or else a GPU if there is one.
        report: is called with each frame's `Outcome`: the noise used, or why nothing was smoothed.
    """
    if not 0 <= strength < math.inf:
        raise ValueError(f"strength must be a finite number, zero or more, not {strength}")
    if sigma is not None and not isinstance(sigma, DepthNoise):
        check_sigma(sigma)
        sigma = DepthNoise(sigmas=(float(sigma), float(sigma)))
    frames = DepthFrames(depth, valid, device)
    network = None if model is None else _callers_network(frames.values.device, model)
    for index, frame in enumerate(frames.values if frames.values.numel() else ()):
        noise = measure_noise(frame[None]) if sigma is None else sigma
        if remove_outliers:
            frames.make_holes(index, _outliers(frame, noise))
        noise, unchanged = noise.scaled(strength), None
        if noise.sigmas[0]:
            change, failed = _change(frame, noise, network)
            frames.move(index, change)
            if failed:
                raise ValueError("the network's result is not finite: its weights are broken")
        elif sigma is None and strength:
            unchanged = "it shows no noise, or has too few valid pixels to measure it"
        else:
            unchanged = "sigma is 0" if strength else "the strength is 0"
        if fill_holes:
            frames.copy_pixels(index, small_hole_sources(~frame.isnan().cpu().numpy()))
        typical = math.prod(map(math.sqrt, noise.sigmas))
        source = "measured" if sigma is None and strength else "given"
        edited = remove_outliers or fill_holes
        tell(report, Outcome(typical, source, None if edited else unchanged))
    return frames.like(depth)


def estimate_depth_noise(
    depth: np.ndarray | Tensor,
    valid: np.ndarray | Tensor | None = None,
    *,
    device: str | torch.device | None = None,
) -> DepthNoise:
    """The noise of a frame, or of a batch as a whole. Give it to `denoise_depth` as `sigma`, and
    every frame of a stream is treated alike. The arguments are those of `denoise_depth`."""
    return measure_noise(DepthFrames(depth, valid, device).values)


def _callers_network(device: torch.device, model: DepthDenoiser) -> Network:
    """A caller's model may change between calls, so it is never replayed as a CUDA graph."""
    if not isinstance(model, DepthDenoiser):
        raise TypeError(f"model must be a PCNN or an SRCNN, not {type(model).__name__}")
    return partial(_run, placed_on(device, model))


@cache
def _shipped_network(device: torch.device, for_sensors: bool) -> Network:
    with torch.inference_mode(False):  # it outlives the caller's mode
        model = PCNN.for_sensors() if for_sensors else PCNN.pretrained()
        return partial(replayed, partial(_run, model.to(device)))


def _run(model: DepthDenoiser, noisy: Tensor) -> Tensor:
    with torch.autocast(noisy.device.type, torch.float16, noisy.is_cuda, cache_enabled=False):
        return model.denoise(noisy)


def _in_noise_units(frame: Tensor, noise: DepthNoise) -> tuple[Tensor, Tensor | float]:
    """As float32 around zero, so that an offset costs no precision; and the noise at each pixel."""
    units, sigma = noise.in_noise_units(frame)
    sample = units.flatten()[:: units.numel() // 2000 | 1]
    units = units - sample.nanmedian(0).values.nan_to_num()
    return units.float().where(units.abs() < _LARGEST, math.nan), sigma


def _outliers(frame: Tensor, noise: DepthNoise) -> np.ndarray:
    if not noise.sigmas[0]:  # with no noise, any step beyond rounding error is a jump
        least = float(frame.abs().nanmedian().nan_to_num()) * 1e-3 or 1.0
        noise = DepthNoise(sigmas=(least, least))
    return find_outliers(_in_noise_units(frame, noise)[0].cpu().numpy())


@torch.no_grad()
def _change(frame: Tensor, noise: DepthNoise, network: Network | None) -> tuple[Tensor, Tensor]:
    """What to add to the frame, and whether the networks failed at any valid pixel.

    They see about 25 pixels, and a sensor's noise can be wider. So they run on the whole frame, and
    then on every third and every ninth pixel of the result.
    """
    noisy, sigma = _in_noise_units(frame, noise)
    if network is None:
        heavy = not any(noise.wide) and bool(noisy.nan_to_num().abs().amax() < _HEAVY_RANGE)
        network = _shipped_network(noisy.device, for_sensors=not heavy)
        if heavy:
            noisy, sigma = noisy / _HEAVY_SIGMA, sigma * _HEAVY_SIGMA
    smooth = network(noisy[None, None])
    for scale, left in zip(SCALES[1:], noise.wide, strict=True):
        if left > _WORTH_A_PASS and min(noisy.shape) > scale:
            coarse = smooth[..., scale // 2 :: scale, scale // 2 :: scale] / left
            change = ((network(coarse) - coarse) * left).nan_to_num()
            change = functional.pad(change, (0, 1, 0, 1), "replicate")
            change = functional.interpolate(change, scale_factor=scale, mode="bicubic")
            smooth = smooth + change[..., : len(noisy), : noisy.shape[1]]
    change = smooth[0, 0] - noisy
    return change.double() * sigma, (change.isfinite() == noisy.isnan()).any()
