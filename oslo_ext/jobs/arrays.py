"""NumPy arrays of any type, range and holes, on their way to a network and back."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def real_array(values: np.ndarray, name: str) -> np.ndarray:
    if not isinstance(values, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array, not {type(values).__name__}")
    if values.dtype.kind not in "uif":
        raise TypeError(f"{name} must hold integers or floats, not {values.dtype}: use astype")
    return values


def check_sigma(sigma: float | None) -> None:
    if sigma is None:
        return
    if isinstance(sigma, bool) or not (
        isinstance(sigma, Real) or (isinstance(sigma, np.ndarray | Tensor) and sigma.ndim == 0)
    ):
        raise TypeError(f"sigma must be one number, or None to measure it, not {sigma!r:.60}")
    if not 0 <= sigma < math.inf:
        raise ValueError(f"sigma must be a finite number, zero or more, not {sigma}")


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if device.type == "cpu":
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def download(tensor: Tensor) -> np.ndarray:
    if not tensor.is_cuda:
        return tensor.numpy()
    pinned = torch.empty_like(tensor, device="cpu", pin_memory=True)
    pinned.copy_(tensor, non_blocking=True)
    # Zeroing faults its pages in now, while the GPU is still working.
    result = torch.zeros_like(tensor, device="cpu")
    torch.cuda.current_stream(tensor.device).synchronize()
    return result.copy_(pinned).numpy()


@dataclass
class Normalised:
    """`values` is float32 (original - offset) / scale, within [-1, 1], and NaN in the holes."""

    original: np.ndarray
    values: np.ndarray
    scale: float

    @classmethod
    def of(cls, original: np.ndarray, known: np.ndarray) -> "Normalised":
        plain = np.asarray(original)
        kept = plain if known.all() else plain[known]
        low, high = (float(kept.min()), float(kept.max())) if kept.size else (0.0, 0.0)
        # An offset is taken out only where it would cost precision.
        offset = min(max(0.0, low), high) if min(abs(low), abs(high)) > high - low else 0.0
        scale = max(high - offset, offset - low) or 1.0
        values = np.full(plain.shape, np.nan, np.float32)
        for part in _parts(plain):
            shifted = np.where(known[part], plain[part], np.float64(np.nan)) - offset
            values[part] = shifted / scale
        return cls(original, values, scale)

    def restored(self, values: np.ndarray) -> np.ndarray:
        """The original, changed as `values` differ from ours. Holes stay as they were."""
        result = self.original.copy()
        plain = np.asarray(result)
        for part in _parts(plain):
            add_change(
                plain[part], (values[part] - self.values[part]).astype(np.float64) * self.scale
            )
        return result


def add_change(values: np.ndarray, change: np.ndarray) -> None:
    """In place, rounded and clipped to the type of `values`. A NaN is no change."""
    dtype = values.dtype
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    # The largest 64-bit integers round up, out of their range.
    top = np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else limits.max
    moved = values + (change if dtype.kind == "f" else np.rint(change))
    np.copyto(values, moved.clip(limits.min, top), "unsafe", abs(change) > 0)


def _parts(array: np.ndarray) -> list[tuple[slice, ...]]:
    """Slices that keep float64 temporaries small."""
    axis = int(np.argmax(array.shape))
    length = array.shape[axis]
    step = max(length * 2**20 // array.size, 1)
    return [(*[slice(None)] * axis, slice(at, at + step)) for at in range(0, length, step)]


def fill_holes(images: Tensor) -> Tensor:
    """(batch, channels, height, width) with each NaN replaced by a mean of values nearby."""
    holes = images.isnan()
    if not holes.any():
        return images
    if images.shape[2:] == (1, 1):
        return images.nan_to_num()
    padding = (0, images.shape[3] % 2, 0, images.shape[2] % 2)
    sums, counts = (
        functional.avg_pool2d(functional.pad(part, padding), 2)
        for part in (images.nan_to_num(), (~holes).float())
    )
    coarse = functional.interpolate(fill_holes(sums / counts), scale_factor=2, mode="bilinear")
    return images.where(~holes, coarse[:, :, : images.shape[2], : images.shape[3]])
