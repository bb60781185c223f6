"""Denoises a depth map."""

import numpy as np
import torch

from ..models.pcnn import PCNN
from ..models.srcnn import DepthDenoiser
from .arrays import add_change, check_sigma, real_array
from .depth_holes import default_valid, fill_small_holes
from .depth_noise import NoiseCurve, estimate_noise
from .devices import pick_device, placed_on, shipped_on

# Times the noise. Beyond it lie only markers of "no data", which float32 may not hold.
_LARGEST = 1e30


def denoise_depth(
    depth: np.ndarray,
    sigma: float | None = None,
    valid: np.ndarray | None = None,
    *,
    fill_holes: bool = False,
    model: DepthDenoiser | None = None,
    device: str | torch.device | None = None,
) -> np.ndarray:
    """Denoises (height, width) depths or disparities in any unit. Returns the same shape and dtype.

    Holes stay as they are, and never pull on their neighbours.

    Args:
        sigma: the noise's standard deviation, in the units of `depth`. None measures it, as a
            function of distance.
        valid: true where a pixel holds a measurement. By default, where it is positive. A pixel
            that is not finite, or is masked in a masked array, is always a hole.
        fill_holes: fills holes up to 16 pixels wide from their nearest valid pixels.
        model: by default the shipped PCNN. Yours is left as it is, and copied if it is elsewhere.
        device: by default a GPU if there is one.
    """
    result = real_array(depth, "depth").copy()
    plain = np.asarray(result)
    if plain.ndim != 2:
        raise ValueError(f"a depth map is (height, width), not {plain.shape}")
    check_sigma(sigma)
    device = pick_device(device)
    model = _model_on(device, model)
    known = _known(plain, valid) & ~np.ma.getmaskarray(depth)
    if not known.any():
        return result

    values = np.where(known, plain.astype(np.float64), np.nan)
    with np.errstate(over="ignore", invalid="ignore"):  # at markers near the largest float
        if sigma is None:
            noise = estimate_noise(values)
        else:
            noise = NoiseCurve.constant(values, sigma) if sigma else None
        if noise is not None:
            add_change(plain, _change(values, noise, model, device))
    if valid is None:  # no pixel may turn into a hole
        np.copyto(plain, np.asarray(depth), where=known & (plain <= 0))
    if fill_holes:
        fill_small_holes(plain, known)
    return result


def _known(depth: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    if valid is None:
        return default_valid(depth)
    valid = np.asarray(valid)
    if valid.shape != depth.shape or valid.dtype.kind not in "bui":
        raise ValueError(
            f"valid must be booleans of the depth map's shape, {depth.shape}, "
            f"not {valid.dtype} of shape {valid.shape}"
        )
    return (valid != 0) & np.isfinite(depth)


def _model_on(device: torch.device, model: DepthDenoiser | None) -> DepthDenoiser:
    if model is None:
        return shipped_on(device, PCNN)
    if not isinstance(model, DepthDenoiser):
        raise TypeError(f"model must be a PCNN or an SRCNN, not {type(model).__name__}")
    return placed_on(device, model)


def _change(
    depth: np.ndarray, noise: NoiseCurve, model: DepthDenoiser, device: torch.device
) -> np.ndarray:
    units = noise.to_noise_units(depth)
    units[abs(units) > _LARGEST] = np.nan
    noisy = torch.from_numpy(units.astype(np.float32)).to(device)
    with torch.no_grad():
        change = model.denoise(noisy[None, None])[0, 0] - noisy
    return noise.to_depth(units + change.cpu().numpy()) - depth
