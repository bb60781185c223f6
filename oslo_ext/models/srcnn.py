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
from functools import partial, reduce
from itertools import chain, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..functional.bilateral import bilateral_filter
from ..functional.signals import autocast_dtype
from ..ops.windows import FEATURES, PLANES, WINDOW, windows
from .stored import StoredModel

_ROUGH_FILTER = (7, 2.0, 2.5)  # makes the first estimate: window, sigma_space, sigma_range
_OUTPUT_SCALE = 0.1  # corrections are this small, and Adam's steps are not scaled to them
_PIXELS_IN_A_BAND = {"cpu": 1 << 13, "cuda": 1 << 20}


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
        if depth.requires_grad and torch.is_grad_enabled():
            raise ValueError("this network has no gradient for its input: pass depth.detach()")
        if isinstance(sigma, Tensor):
            sigma = sigma.to(depth.device).reshape(-1, 1, 1, 1)
        if not bool(torch.as_tensor((sigma > 0) & (sigma < math.inf)).all()):
            raise ValueError(f"sigma must be positive and finite, not {sigma}")
        wide = depth.to(torch.promote_types(depth.dtype, torch.float32))
        wide = wide.where(wide.isfinite(), math.nan)
        middle = wide.flatten(1).nanmedian(1).values[:, None, None, None]
        noisy = ((wide - middle) / sigma).float()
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
        from .pcnn import PCNN

        return PCNN.pretrained().first.requires_grad_()

    def denoise(self, noisy: Tensor) -> Tensor:
        return self.correct(bilateral_filter(noisy, *_ROUGH_FILTER), noisy)

    def correct(self, estimate: Tensor, noisy: Tensor) -> Tensor:
        """A better estimate of the depth in `noisy`. Both have NaN for holes, and noise of 1."""
        margins = (WINDOW // 2,) * 4
        spread = functional.pad(_spread_into_holes(estimate[:, 0]), margins, value=math.nan)
        residual = functional.pad((noisy - estimate)[:, 0], margins, value=math.nan)
        batch, _, height, width = noisy.shape
        rows = max(_PIXELS_IN_A_BAND[noisy.device.type] // max(batch * width, 1), 4)
        if torch.is_grad_enabled() or rows >= height:
            features = self._first_layer(spread, residual)
            for layer in self.body:
                features = layer(features).relu_()
            correction = self._last_layer(features, self.tail.kernel_size[0] // 2)
        else:
            correction = self._in_bands(spread, residual, rows)
        return estimate + _OUTPUT_SCALE * (correction + self.tail.get_parameter("bias").float())

    def _first_layer(self, estimate: Tensor, residual: Tensor) -> Tensor:
        weight = self.head.weight.mT.flatten(1)
        weight = functional.pad(weight, (0, FEATURES - weight.shape[1]))
        unfolded = windows(estimate, residual, autocast_dtype(weight) or weight.dtype)
        if unfolded.is_cuda:
            return functional.linear(unfolded, weight, self.head.bias).relu().permute(0, 3, 1, 2)
        # The dilation changes nothing but the library: oneDNN, which is far faster here than MKL.
        weight, image = weight[..., None, None], unfolded.permute(0, 3, 1, 2)
        return functional.conv2d(image, weight, self.head.bias, dilation=2).relu_()

    def _last_layer(self, features: Tensor, row_padding: int) -> Tensor:
        """Without its bias. One output channel would leave most of a chip idle, so each of the
        kernel's five columns gets its own, and tensor cores get the eight that they need."""
        weight = functional.pad(self.tail.weight.transpose(0, 3), (0, 0, 0, 0, 0, 0, 0, 3))
        columns = functional.conv2d(features, weight, padding=(row_padding, 0)).float()
        columns, width = functional.pad(columns, (2, 2)), features.shape[3]
        return reduce(torch.add, (columns[:, x : x + 1, :, x : x + width] for x in range(5)))

    def _in_bands(self, estimate: Tensor, residual: Tensor, rows: int) -> Tensor:
        """Passes a few rows at a time through all layers, to bound memory and stay in cache."""
        bands: Iterator[Tensor] = (
            self._first_layer(
                *(one[:, top : top + rows + WINDOW - 1] for one in (estimate, residual))
            )
            for top in range(0, estimate.shape[1] - WINDOW + 1, rows)
        )
        for layer, size in zip(self.body, self.kernel_sizes[1:], strict=False):
            weight = layer.get_parameter("weight").contiguous(memory_format=torch.channels_last)
            convolve = partial(
                functional.conv2d, weight=weight, bias=layer.bias, padding=(0, size // 2)
            )
            bands = map(torch.relu_, map(convolve, _overlapping(bands, size // 2)))
        return torch.cat([self._last_layer(band, 0) for band in _overlapping(bands, 2)], 2)


def _overlapping(bands: Iterator[Tensor], reach: int) -> Iterator[Tensor]:
    """Runs of rows, each with the `reach` rows above and below it: zeros at the image's ends."""
    held = next(bands)
    zeros = held.new_zeros(len(held), reach, held.shape[3], held.shape[1]).permute(0, 3, 1, 2)
    held = torch.cat([zeros, held], 2)
    for band in chain(bands, [zeros]):
        if held.shape[2] > 2 * reach:
            yield held
        held = torch.cat([held[:, :, -2 * reach :], band], 2)
    yield held


def _spread_into_holes(estimate: Tensor) -> Tensor:
    """Each NaN beside a number takes one neighbour's value, so that a window can centre on it."""
    for _ in range(2):
        padded = functional.pad(estimate, (1, 1), value=math.nan)
        for neighbour in (padded[..., :-2], padded[..., 2:]):
            estimate = torch.where(estimate.isnan(), neighbour, estimate)
        estimate = estimate.mT
    return estimate
