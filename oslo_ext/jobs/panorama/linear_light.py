"""Linear light of any range, as the display-like values that the network was trained on."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# _GAIN * asinh(light / knee) is linear in the shadows and logarithmic above. With the knee at a
# quarter of the median, the median lands at 0.42, and 18 times the median at 1.
_GAIN = 0.2
_KNEE = 0.25
_LIGHT_SOURCE = 2048  # in knees
# Light is balanced among pixels that are near in place and in brightness: in a grid of such cells.
_CELL = 24  # pixels a side
_LEVELS, _BRIGHTEST = 16, 2.4  # along the compressed scale
_BAND = 64  # rows at a time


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
    light: np.ndarray, denoise: Callable[[np.ndarray], np.ndarray], wraps: bool
) -> np.ndarray:
    """Runs `denoise` on compressed values, and applies its change to `light`, unclipped.

    The mean of a logarithm lies below the logarithm of the mean, so noise removed there takes light
    with it. What each cell has lost or gained is given back to its pixels.
    """
    if light.dtype.kind != "f":
        raise TypeError(f"linear light must be floats, not {light.dtype}: use astype")
    typical = typical_light(light)
    values = compressed(light, typical)
    before, after = (torch.from_numpy(np.atleast_3d(one)) for one in (values, denoise(values)))
    height, width, channels = before.shape
    bands = [slice(top, top + _BAND) for top in range(0, height, _BAND)]
    cells = torch.tensor([max(width // _CELL, 1), max(height // _CELL, 1), _LEVELS], device="cpu")

    sums = before.new_zeros(int(cells.prod()), 2 * channels)
    for rows in bands:
        change, share, position = _changes(before, after, rows)
        x, y, level = (position * cells).int().minimum(cells - 1).flatten(0, 1).T
        cell = (level * cells[1] + y) * cells[0] + x
        sums.index_add_(0, cell, torch.cat([change, share], 2).flatten(0, 1))
    gained, shares = _smoothed(sums.T.unflatten(1, cells.flip(0).tolist()), wraps).chunk(2)
    excess = (gained / shares).nan_to_num()

    result, limits = np.empty(light.shape, light.dtype), np.finfo(light.dtype)
    for rows in bands:
        change, share, position = _changes(before, after, rows)
        position = (2 * position - 1) * cells / (cells + 2)  # `excess` has a border of one cell
        local = functional.grid_sample(excess[None], position[None, None], align_corners=False)
        change -= share * local[0, :, 0].permute(1, 2, 0)
        source = light[rows]
        changed = source + change.double().numpy().reshape(source.shape) * (_KNEE * typical)
        changed = changed.clip(np.where(source < 0, limits.min, 0), limits.max)
        result[rows] = np.where(np.isfinite(source), changed, source)
    return result


def _changes(before: Tensor, after: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
    """For some rows: each value's change of light, in knees; its share of a correction; and each
    pixel's position across, down and in brightness, from 0 to 1."""
    height, width, _ = before.shape
    before, after = before[rows], after[rows]
    old, new = ((values / _GAIN).exp_() for values in (before, after))  # far faster than sinh
    old, new, slope = (old - 1 / old) / 2, (new - 1 / new) / 2, (new + 1 / new) / 2
    # A small step in the logarithm is a great deal of light in the sun: fade it out there.
    fade = (_LIGHT_SOURCE / torch.minimum(old, new).abs()).clamp(max=1)
    change = (new - old) * fade
    moved = change.isfinite() & (before != after)
    across, down = ((torch.arange(size, device="cpu") + 0.5) / size for size in (width, height))
    brightness = (after.nan_to_num().mean(2) / _BRIGHTEST).clamp(0, 1)
    position = torch.stack(torch.broadcast_tensors(across, down[rows, None], brightness), 2)
    return change.where(moved, 0), (slope * fade).where(moved, 0), position


def _smoothed(cells: Tensor, wraps: bool) -> Tensor:
    """Sums over neighbours in (channels, levels, rows, columns), with one more cell all round."""
    cells = functional.pad(cells, (0, 0, 1, 1, 1, 1), "replicate")
    cells = functional.pad(cells, (0, 0, 1, 1, 1, 1))
    columns = torch.arange(-2, cells.shape[3] + 2, device="cpu")
    cells = cells[..., columns % cells.shape[3] if wraps else columns.clamp(0, cells.shape[3] - 1)]
    for axis in (1, 2, 3):
        first, second, third = cells.unfold(axis, 3, 1).unbind(-1)
        cells = first + 2 * second + third
    return cells
