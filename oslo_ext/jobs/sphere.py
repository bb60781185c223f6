"""Runs a SphereDRUNet over a whole sphere in bounded memory."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from ..geometry.grid import Grid
from ..models.drunet import SphereDRUNet
from ..ops.recycling import recycled_signals
from .arrays import check_sigma
from .blocks import cut
from .devices import placed_on, shipped_on
from .noise_map import for_each_pixel

_CPU_BYTES = 2 << 30  # for the network's features
_MAX_PIXELS = 52_000_000  # whose plans still fit their cache
_LIVE_FEATURES = 6  # maps of the finest scale that exist at once, with the coarser ones
_TRAINED_RANGE = 300  # times the noise level: values further from the mean are left as they are
_LARGEST_CHANGE = 10  # times the noise level, or times the largest step in a run of pixels
_RUN = 32

Part = TypeVar("Part")


def check_levels(sigma: float | None, strength: float) -> None:
    check_sigma(sigma)
    if not 0 <= strength <= 100:
        raise ValueError(f"strength must be from 0 to 100, where 1 is normal, not {strength}")


def bounded(level: float) -> float:
    """A positive noise level, for values of ordinary size, that is safe to use in float32."""
    return min(max(level, 1e-15), 1e15)


def model_on(device: torch.device, model: SphereDRUNet | None) -> SphereDRUNet:
    """The shipped model, or the caller's, which is left where it is."""
    if model is None:
        return shipped_on(device, SphereDRUNet)
    if not isinstance(model, SphereDRUNet) or model.channels not in (1, 3):
        raise TypeError("model must be a SphereDRUNet of 1 or 3 channels: see SphereDRUNet.load")
    return placed_on(device, model)


def nside_step(model: SphereDRUNet) -> int:
    return 2 ** len(model.downs)


def pixels_at_once(model: SphereDRUNet, device: torch.device) -> int:
    features = _LIVE_FEATURES * model.head.out_channels * (3 // model.channels)
    if device.type == "cpu":
        return _CPU_BYTES // (4 * features)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = 0.8 * (torch.cuda.mem_get_info(device)[0] + cached)
    # In powers of two, so that blocks and their plans stay the same from call to call.
    return min(2 ** int(math.log2(max(free / (2 * features + 128), 1))), _MAX_PIXELS)


def _cpu_block(nside: int) -> int:
    """Larger blocks save little on margins, and cost memory that a huge sphere needs."""
    return (1088 if nside < 3000 else 800) ** 2


def counted(parts: Sequence[Part], progress: bool) -> Iterable[Part]:
    return tqdm(parts, desc="denoising", leave=False, unit="block", disable=not progress)


@recycled_signals()
def denoise_sphere(
    model: SphereDRUNet,
    noisy: Tensor,
    noise_map: Tensor,
    *,
    max_pixels: int | None = None,
    progress: bool = False,
) -> Tensor:
    """Denoises float32 (pixels, lanes) in xy order. A fourth lane is padding. `noise_map` is the
    noise level on each ring."""
    whole, step = Grid.whole(len(noisy), "xy"), nside_step(model)
    nside, channels = whole.nside, min(noisy.shape[1], 3)
    max_pixels = max_pixels or pixels_at_once(model, noisy.device)
    # A network with no path from input to output expects a picture as it is.
    centre = centre_of(noisy.unflatten(0, (12, -1))) * model.residual

    def denoised(values: Tensor, levels: Tensor, grid: Grid) -> Tensor:
        change = network_change(model, (values - centre)[:, :channels], levels, grid)
        values = values.clone()
        values[:, :channels] += change
        return values

    if len(noisy) <= max_pixels and nside % step == 0:
        (out,) = (denoised(noisy, for_each_pixel(noise_map), g) for g in counted([whole], progress))
        return out
    blocks = cut(nside, step, max_pixels if noisy.is_cuda else min(max_pixels, _cpu_block(nside)))
    out = noisy.clone()
    for block in counted(blocks, progress):
        grid, square = block.layout(step, noisy.device)
        there = square >= 0
        rows = square.flatten() if grid.npix == square.numel() else square[there]
        values = denoised(noisy.index_select(0, rows), for_each_pixel(noise_map, rows), grid)
        if len(rows) < square.numel():
            values = values.index_select(0, there.flatten().cumsum(0).sub_(1).clamp_(min=0))
        block.place(out).copy_(block.core(values.unflatten(0, square.shape)))
    return out


def centre_of(faces: Tensor) -> Tensor:
    """Each lane's mean in (faces, pixels, lanes), less the pull of a few extreme values. The faces'
    order does not matter."""
    some = faces[:, :: faces.shape[1] // 1024 | 1].flatten(0, 1).sort(0).values
    return some[len(some) // 12 : len(some) - len(some) // 12].mean(0)


def network_change(model: SphereDRUNet, values: Tensor, levels: Tensor, grid: Grid) -> Tensor:
    """What the network adds to (pixels, channels), within bounds that keep it safe on any values.
    It has no biases, so any scale suits it."""
    scale = levels.amax() * _TRAINED_RANGE
    values = (values / scale).clamp_(-1, 1)
    x = values.T[:, None] if model.channels == 1 else values.T[None]
    with torch.autocast(values.device.type, torch.float16, enabled=values.is_cuda):
        y = model(x.expand(-1, model.channels, -1), (levels / scale).T[None], grid)
    change = (y - x).flatten(0, 1).T
    if values.shape[1] == 1:
        change = change.mean(1, keepdim=True)

    # Where nothing varies there is no noise, so flat and clamped stretches stay as they are.
    runs = values.unflatten(0, (-1, math.gcd(len(values), _RUN)))
    steps = (runs[:, 1:] - runs[:, :-1]).abs_().amax((1, 2), keepdim=True)
    limit = torch.minimum(levels.view(len(runs), -1, 1), steps * scale).view(-1, 1)
    limit *= _LARGEST_CHANGE
    return change.mul_(scale).clamp_(-limit, limit)
