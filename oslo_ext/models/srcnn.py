"""SRCNN as a depth denoiser (Li, Zhu, Zhang, Yang and Chen, 2020).

The layers are the paper's; what the first one sees is not raw depth. A network corrects an
*estimate*, and works in units of the noise. With d the estimate at a tap less the estimate at the
window's centre, and a gate g = 1 / (1 + (d / 6)²), the 9x9 window has three planes:

    relief    g * d
    noise     g * (the noisy depth at the tap, less its estimate), or 0 in a hole
    absence   1 - g, or 1 in a hole

So neither the unit nor the offset of depth matters, every input is small enough for bfloat16, and
the far side of a high step looks like a hole, or like the outside of the image: it cannot pull.
"""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise, product

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..functional.bilateral import bilateral_filter
from ..functional.conv import sphere_conv2d
from ..functional.signals import autocast_dtype
from ..geometry.plane import plane
from ..ops.conv.kernel_choice import choose_conv_kernel
from ..ops.layout import empty_signal
from ..ops.recycling import recycled_signals
from ..ops.windows import FEATURES, PLANES, WINDOW, windows
from .stored import SHIPPED, StoredModel, read_weights

# These two are part of the architecture: every weight file was trained with them.
_ROUGH_FILTER = (7, 2.0, 2.5)  # makes the first estimate: window, sigma_space, sigma_range
_OUTPUT_SCALE = 0.1  # corrections are about this size, so the last layer's output is near 1
_TILE_SIDE = {"cpu": 320, "cuda": 1280}
# Lines of a tile that each CPU thread unfolds at once. Their windows take a kilobyte a pixel.
_LINES_IN_CACHE = 8


class DepthDenoiser(StoredModel):
    """What SRCNN and PCNN share: depth in any unit goes in, and comes out denoised."""

    def forward(self, depth: Tensor, sigma: float | Tensor = 1.0) -> Tensor:
        """Denoises (batch, 1, height, width). `sigma`, in the units of `depth`, is a number or one
        for each sample. Values that are not finite are holes, and stay as they are."""
        if depth.dim() != 4 or depth.shape[1] != 1 or not depth.is_floating_point():
            raise ValueError(
                "expected floating-point depth as (batch, 1, height, width), "
                f"not {depth.dtype} {tuple(depth.shape)}"
            )
        if isinstance(sigma, Tensor):
            sigma = sigma.to(depth.device).reshape(-1, 1, 1, 1)
        if not bool(torch.as_tensor((sigma > 0) & (sigma < math.inf)).all()):
            raise ValueError(f"sigma must be positive and finite, not {sigma}")
        wide = depth.to(torch.promote_types(depth.dtype, torch.float32))
        known = wide.isfinite()
        middle = wide.detach().where(known, math.nan).flatten(1).nanmedian(1).values
        # The holes are NaN only after the division, or they would reach the gradient of sigma.
        centred = (wide - middle[:, None, None, None]).where(known, 0)
        noisy = (centred / sigma).float().where(known, math.nan)
        change = (self.denoise(noisy) - noisy).nan_to_num(0, 0, 0)
        return (depth + change.to(wide.dtype) * sigma).to(depth.dtype)

    def denoise(self, noisy: Tensor) -> Tensor:
        """`forward` on float32 depth whose noise is 1, with NaN for holes."""
        raise NotImplementedError


class SRCNN(DepthDenoiser):
    """9-5-5 with 3 layers, 9-5-3-5 with 4, 9-5-3-3-5 with 5, and so on: 64 channels, then 32."""

    stored_as = "srcnn"

    def __init__(self, layers: int = 3) -> None:
        super().__init__()
        if layers < 3:
            raise ValueError(f"an SRCNN has at least 3 layers, not {layers}")
        self.config = {"layers": layers}
        self.kernel_sizes = (WINDOW, 5, *[3] * (layers - 3), 5)
        widths = (PLANES, 64, *[32] * (layers - 2), 1)
        convolutions = [
            nn.Conv2d(narrow, wide, size, padding=size // 2)
            for (narrow, wide), size in zip(pairwise(widths), self.kernel_sizes, strict=True)
        ]
        for layer in convolutions:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
        self.head, self.tail = convolutions[0], convolutions[-1]
        self.body = nn.ModuleList(convolutions[1:-1])
        nn.init.zeros_(self.tail.weight)

    @classmethod
    def pretrained(cls) -> "SRCNN":
        """The first network of the shipped PCNN."""
        config, tensors = read_weights(SHIPPED / "pcnn.safetensors", "pcnn")
        first = {k.removeprefix("first."): v for k, v in tensors.items() if k.startswith("first.")}
        return cls.with_tensors({"layers": config["first"]}, first)

    def denoise(self, noisy: Tensor) -> Tensor:
        return self.correct(bilateral_filter(noisy, *_ROUGH_FILTER), noisy)

    def correct(self, estimate: Tensor, noisy: Tensor) -> Tensor:
        """A better estimate of the depth in `noisy`. Both have NaN for holes, and noise of 1."""
        margins = (WINDOW // 2,) * 4
        spread = functional.pad(_spread_into_holes(estimate[:, 0]), margins, value=math.nan)
        residual = functional.pad((noisy - estimate)[:, 0], margins, value=math.nan)
        if torch.is_grad_enabled():
            correction = self._layers(spread, residual)
        else:
            correction = self._in_tiles(spread, residual)
        bias = self.tail.get_parameter("bias").float()
        return estimate + _OUTPUT_SCALE * (correction[:, None] + bias)

    def _head_weight(self) -> Tensor:
        weight = self.head.weight.mT.flatten(1)
        return functional.pad(weight, (0, FEATURES - weight.shape[1]))

    def _layers(self, estimate: Tensor, residual: Tensor) -> Tensor:
        """From two padded maps to (batch, height, width), without the last layer's bias."""
        weight = self._head_weight()
        seen = windows(estimate, residual, autocast_dtype(weight) or weight.dtype)
        features = functional.linear(seen, weight, self.head.bias).relu().permute(0, 3, 1, 2)
        for layer in self.body:
            features = layer(features).relu()  # not in place, since a hook may keep the output
        # A layer with one output channel is slow. So each of the kernel's five columns becomes an
        # output channel, padded to the eight that tensor cores need, and those are then summed.
        weight = functional.pad(self.tail.weight.transpose(0, 3), (0, 0, 0, 0, 0, 0, 0, 3))
        columns = functional.conv2d(features, weight, padding=(2, 0)).float()
        columns, width = functional.pad(columns, (2, 2)), features.shape[3]
        return reduce(torch.add, (columns[:, x, :, x : x + width] for x in range(5)))

    def _layers_on_own_kernels(self, estimate: Tensor, residual: Tensor) -> Tensor:
        """`_layers` on the sphere's kernels."""
        height, width = (size - WINDOW + 1 for size in estimate.shape[1:])
        head, grid = self._head_weight()[..., None, None], plane(height, width)
        dtype = autocast_dtype(head) or head.dtype
        lines = height if head.is_cuda else _LINES_IN_CACHE * torch.get_num_threads()

        def first_layer(top: int) -> Tensor:
            part = slice(top, top + lines + WINDOW - 1)
            seen = windows(estimate[:, part], residual[:, part], dtype)
            strip = plane(*seen.shape[1:3])
            return sphere_conv2d(seen.flatten(1, 2).mT, head, self.head.bias, grid=strip, relu=True)

        if lines >= height:
            features = first_layer(0)
        else:
            features = empty_signal(
                head.new_empty(len(estimate), dtype=dtype), len(head), grid.npix
            )
            for top in range(0, height, lines):
                features[..., top * width : (top + lines) * width] = first_layer(top)
        for layer in self.body:
            weight, bias = layer.parameters()
            features = sphere_conv2d(features, weight, bias, grid=grid, relu=True)
        return sphere_conv2d(features, self.tail.weight, grid=grid).view(-1, height, width).float()

    @recycled_signals()
    def _in_tiles(self, estimate: Tensor, residual: Tensor) -> Tensor:
        """`_layers` in bounded memory."""
        layers = self._layers_on_own_kernels if _own_kernels_win(estimate) else self._layers
        margin, padding = sum(size // 2 for size in self.kernel_sizes[1:]), WINDOW - 1
        out = estimate.new_empty(len(estimate), *(size - padding for size in estimate.shape[1:]))
        side = _TILE_SIDE[estimate.device.type]
        down, across = (_spans(length, side, margin) for length in out.shape[1:])
        for (ys, own_ys), (xs, own_xs) in product(down, across):
            seen = (..., slice(ys.start, ys.stop + padding), slice(xs.start, xs.stop + padding))
            tile = layers(estimate[seen], residual[seen])
            out[:, ys, xs][:, own_ys, own_xs] = tile[:, own_ys, own_xs]
        return out


def _own_kernels_win(estimate: Tensor) -> bool:
    """True where ours were measured faster than torch's: on a CPU, and in 16 bits on Hopper."""
    dtype = autocast_dtype(estimate)
    if not estimate.is_cuda or dtype is None:
        return not estimate.is_cuda
    return choose_conv_kernel(estimate.device, dtype).kernel.startswith("hopper")


def _spans(length: int, side: int, margin: int) -> Iterator[tuple[slice, slice]]:
    """Equal tiles that cover an axis, and the part of each that has its whole margin."""
    step = -(-length // -(-length // side))
    size = min(step + 2 * margin, length)
    for first in range(0, length, step):
        start = min(max(first - margin, 0), length - size)
        yield slice(start, start + size), slice(first - start, first - start + step)


def _spread_into_holes(estimate: Tensor) -> Tensor:
    """Each NaN beside a number takes one neighbour's value, so that a window can centre on it."""
    for _ in range(2):
        padded = functional.pad(estimate, (1, 1), value=math.nan)
        for neighbour in (padded[..., :-2], padded[..., 2:]):
            estimate = torch.where(estimate.isnan(), neighbour, estimate)
        estimate = estimate.mT
    return estimate
