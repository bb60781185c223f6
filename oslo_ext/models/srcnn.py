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
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..functional.bilateral import bilateral_filter
from ..functional.signals import autocast_dtype
from ..ops.windows import FEATURES, PLANES, WINDOW, windows
from .stored import StoredModel

_ROUGH_FILTER = (7, 2.0, 2.5)  # makes the first estimate: window, sigma_space, sigma_range
_OUTPUT_SCALE = 0.1  # corrections are this small, and Adam's steps are not scaled to them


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

    @property
    def reach(self) -> int:
        """How many pixels away an input can affect the output."""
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

    @property
    def reach(self) -> int:
        return _ROUGH_FILTER[0] // 2 + self.correction_reach

    @property
    def correction_reach(self) -> int:
        return 1 + sum(size // 2 for size in self.kernel_sizes)

    def denoise(self, noisy: Tensor) -> Tensor:
        return self.correct(bilateral_filter(noisy, *_ROUGH_FILTER), noisy)

    def correct(self, estimate: Tensor, noisy: Tensor) -> Tensor:
        """A better estimate of the depth in `noisy`. Both have NaN for holes, and noise of 1."""
        margins = (WINDOW // 2,) * 4
        spread = functional.pad(_spread_into_holes(estimate[:, 0]), margins, value=math.nan)
        residual = functional.pad((noisy - estimate)[:, 0], margins, value=math.nan)
        weight = self.head.weight.mT.flatten(1)
        weight = functional.pad(weight, (0, FEATURES - weight.shape[1]))
        unfolded = windows(spread, residual, autocast_dtype(weight) or weight.dtype)
        features = functional.linear(unfolded, weight, self.head.bias).permute(0, 3, 1, 2).relu()
        for layer in self.body:
            features = layer(features).relu_()
        # cuDNN's tensor-core kernels need channels in eights.
        weight = functional.pad(self.tail.weight, (0, 0, 0, 0, 0, 0, 0, 7))
        correction = functional.conv2d(features, weight, padding=2)[:, :1].float()
        return estimate + _OUTPUT_SCALE * (correction + self.tail.get_parameter("bias").float())


def _spread_into_holes(estimate: Tensor) -> Tensor:
    """Each NaN beside a number takes one neighbour's value, so that a window can centre on it."""
    for _ in range(2):
        padded = functional.pad(estimate, (1, 1), value=math.nan)
        for neighbour in (padded[..., :-2], padded[..., 2:]):
            estimate = torch.where(estimate.isnan(), neighbour, estimate)
        estimate = estimate.mT
    return estimate
