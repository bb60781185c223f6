"""Depth maps of any type, as arrays or tensors, on their way to a device and back."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import download, real_array, upload
from ..devices import pick_device
from .holes import NO_RETURN

# Torch can convert its wider unsigned types, but do little else with them.
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class DepthFrames:
    """`values` is float64 (frames, height, width), with NaN for holes. The methods edit a copy of
    the input, in its own type, so that a pixel that they leave alone keeps every bit."""

    def __init__(
        self,
        depth: np.ndarray | Tensor,
        valid: np.ndarray | Tensor | None,
        device: str | torch.device | None,
    ) -> None:
        device = pick_device(
            depth.device if device is None and isinstance(depth, Tensor) else device
        )
        stored = _on(device, _checked(depth))
        shape = (math.prod(stored.shape[:-2]), *stored.shape[-2:])
        self._dtype, self._marks_holes = stored.dtype, valid is None
        self._bits = self._as_bits(stored).reshape(shape).clone()
        values = stored.double()
        if valid is None:
            known = self._unmarked(values)
        else:
            known = _on(device, _checked_mask(valid, values.shape))
        self._mask = None
        if isinstance(depth, np.ma.MaskedArray):
            self._mask = np.ma.getmaskarray(depth).reshape(shape).copy()
            known = known & ~_on(device, self._mask.reshape(depth.shape))
        if stored.is_floating_point():
            known = known & values.isfinite()
        self.values = values.where(known, math.nan).reshape(shape)

    def move(self, index: int, change: Tensor) -> None:
        """Adds to a frame, rounded and clipped to its type. A NaN is no change."""
        floating = self._dtype.is_floating_point
        limits = torch.finfo(self._dtype) if floating else torch.iinfo(self._dtype)
        # The largest 64-bit integers round up, out of their range.
        top = math.nextafter(limits.max, 0) if self._dtype.itemsize == 8 else float(limits.max)
        change = change if floating else change.round()
        moved = (self.values[index] + change).clamp(float(limits.min), top).to(self._dtype)
        changed = change.abs() > 0
        if self._marks_holes:  # no pixel may turn into a hole
            changed &= self._unmarked(moved.double())
        self._bits[index] = self._as_bits(moved).where(changed, self._bits[index])

    def make_holes(self, index: int, where: np.ndarray) -> None:
        hole = torch.tensor(math.nan if self._dtype.is_floating_point else 0, dtype=self._dtype)
        mask = _on(self.values.device, where)
        self.values[index].masked_fill_(mask, math.nan)
        self._bits[index].masked_fill_(mask, int(self._as_bits(hole)))

    def copy_pixels(self, index: int, sources: np.ndarray) -> None:
        """Each pixel of a frame takes the value of the one with that flat index."""
        self._bits[index] = self._bits[index].take(_on(self.values.device, sources).long())
        if self._mask is not None:
            self._mask[index] = self._mask[index].take(sources)

    def like(self, depth: Any) -> Any:
        """The edited frames, in the form that `depth` came in."""
        result = self._bits.view(self._dtype).reshape(depth.shape)
        if isinstance(depth, Tensor):
            return result.to(depth.device)
        array = download(result).astype(depth.dtype, copy=False)
        if self._mask is None:
            return array
        return np.ma.array(array, mask=self._mask.reshape(depth.shape), fill_value=depth.fill_value)

    def _unmarked(self, values: Tensor) -> Tensor:
        return (values > 0) & (values < NO_RETURN) if self._dtype == torch.uint16 else values > 0

    @staticmethod
    def _as_bits(tensor: Tensor) -> Tensor:
        return tensor.view(_SIGNED[tensor.dtype.itemsize])


def _checked(depth: np.ndarray | Tensor) -> np.ndarray | Tensor:
    if not isinstance(depth, np.ndarray | Tensor):
        raise TypeError(f"depth must be a NumPy array or a tensor, not {type(depth).__name__}")
    if isinstance(depth, np.ndarray):
        real_array(depth, "depth")
    elif depth.is_complex() or depth.dtype == torch.bool:
        raise TypeError(f"depth must hold integers or floats, not {depth.dtype}")
    # A batch of maps that are so narrow is far more likely to be a picture with channels.
    if depth.ndim < 2 or (depth.ndim > 2 and depth.shape[-1] <= 4):
        raise ValueError(
            "a depth map is (height, width), and a batch is (..., height, width), "
            f"not {tuple(depth.shape)}"
        )
    return depth


def _checked_mask(valid: np.ndarray | Tensor, shape: torch.Size) -> np.ndarray | Tensor:
    if isinstance(valid, Tensor):
        whole = not (valid.is_floating_point() or valid.is_complex())
    else:
        valid = np.asarray(valid)
        whole = valid.dtype.kind in "bui"
    if not whole or tuple(valid.shape) not in (shape, shape[-2:]):
        raise ValueError(
            f"valid must be booleans of the depth map's shape, {tuple(shape)}, "
            f"not {valid.dtype} of shape {tuple(valid.shape)}"
        )
    return valid.bool() if isinstance(valid, Tensor) else valid != 0


def _on(device: torch.device, values: np.ndarray | Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to(device)
    native = np.float64 if values.dtype.itemsize > 8 else values.dtype.newbyteorder("=")
    plain = np.asarray(values, native)
    # NumPy calls a reversed axis of length 1 contiguous, and torch refuses it.
    return upload(plain.copy() if min(plain.strides) < 0 else plain, device)
