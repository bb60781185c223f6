"""Linear light of any range, as the display-like values that the network was trained on."""

from collections.abc import Callable

import numpy as np

from .codecs.exr import EXR
from .codecs.radiance import RADIANCE
from .image import ImageFile

# _GAIN * asinh(light / knee) is linear in the shadows and logarithmic above. With the knee at a
# quarter of the median, the median lands at 0.42, and 18 times the median at 1.
_GAIN = 0.2
_KNEE = 0.25
_LIGHT_SOURCE = 256  # in knees
_FAR_PAST_WHITE = 4


def is_linear(photo: ImageFile) -> bool:
    """Other formats with floats do not say, but display values stay near 0 to 1 even with noise."""
    pixels = photo.stored.pixels
    if photo.format in (RADIANCE, EXR):
        return True
    return pixels.dtype.kind == "f" and bool(((pixels > _FAR_PAST_WHITE) & (pixels < np.inf)).any())


def typical_light(light: np.ndarray) -> float:
    """The median of the positive values, which stands in for the exposure."""
    step = max(1, len(light) // 256)
    sample = light[::step].astype(np.float32)
    positive = sample[(sample > 0) & (sample < np.inf)]
    return float(np.median(positive)) if positive.size else 1.0


def compressed(light: np.ndarray, typical: float) -> np.ndarray:
    values = np.divide(light, _KNEE * typical, dtype=np.float32)
    np.arcsinh(values, out=values)
    values *= _GAIN
    return values


def in_compressed_range(
    light: np.ndarray, denoise: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Runs `denoise` on compressed values, and applies its change to `light`, unclipped."""
    typical = typical_light(light)
    knee, limits = _KNEE * typical, np.finfo(light.dtype)
    denoised = denoise(compressed(light, typical))
    result = np.empty_like(light)
    with np.errstate(invalid="ignore"):
        for row, (source, after) in enumerate(zip(light, denoised, strict=True)):
            before = compressed(source, typical)
            change = knee * (
                np.sinh(after / _GAIN, dtype=float) - np.sinh(before / _GAIN, dtype=float)
            )
            # A small step in the logarithm is a great deal of light in the sun: fade it out there.
            change /= np.maximum(1, np.abs(source, dtype=float) / (_LIGHT_SOURCE * knee))
            floor = np.where(source < 0, limits.min, 0)
            changed = (source + change).clip(floor, limits.max)
            result[row] = np.where(np.isfinite(change), changed, source)
    return result
