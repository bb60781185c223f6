"""Convolution layers."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..functional.conv import (
    Size,
    sphere_conv2d,
    sphere_conv_transpose2d,
    sphere_subpixel_conv2d,
    square,
    stencil_of,
)
from ..geometry.grid import Grid
from .base import SphereLayer, require_same_padding


class ConvLayer(SphereLayer):
    """nn.Conv2d's arguments, attributes and parameters."""

    default_corners = "zero"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size | str = "same",
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        corners: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        grid: Grid | None = None,
    ) -> None:
        super().__init__(grid=grid)
        if padding_mode != "zeros":
            raise ValueError(
                f"padding_mode={padding_mode!r} is not supported: a face is padded by its true "
                "neighbours, and a missing one counts as zero"
            )
        self.corners = self.default_corners if corners is None else corners
        halo = stencil_of(kernel_size, stride, dilation, self.corners)[0].halo
        require_same_padding(padding, halo)
        if min(in_channels, out_channels) < 1:
            raise ValueError("in_channels and out_channels must be positive")
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide in_channels and out_channels")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride = _pair("kernel_size", kernel_size), _pair("stride", stride)
        self.padding, self.dilation = (halo, halo), _pair("dilation", dilation)
        self.padding_mode = padding_mode
        shape = (*self._weight_channels(), *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        biases = self._bias_channels()
        self.bias = nn.Parameter(self.weight.new_empty(biases)) if bias else None
        self.reset_parameters()

    def _weight_channels(self) -> tuple[int, int]:
        return self.out_channels, self.in_channels // self.groups

    def _bias_channels(self) -> int:
        return self.out_channels

    def reset_parameters(self) -> None:
        """As nn.Conv2d: one seed gives both the same parameters."""
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(self.weight[0].numel())
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        parts = [
            f"{self.in_channels}, {self.out_channels}",
            f"kernel_size={self.kernel_size[0]}, stride={self.stride[0]}",
            "" if self.dilation[0] == 1 else f"dilation={self.dilation[0]}",
            "" if self.groups == 1 else f"groups={self.groups}",
            "bias=False" if self.bias is None else "",
            "" if self.corners == self.default_corners else f"corners={self.corners!r}",
            super().extra_repr(),
        ]
        return ", ".join(filter(None, parts))


def _pair(name: str, value: Size) -> tuple[int, int]:
    return square(name, value), square(name, value)


def arguments_of(conv: nn.Conv2d) -> dict[str, Any]:
    """What `conv` was made with."""
    names = "in_channels out_channels kernel_size stride padding dilation groups padding_mode"
    return {name: getattr(conv, name) for name in names.split()} | {
        "bias": conv.bias is not None,
        "device": conv.weight.device,
        "dtype": conv.weight.dtype,
    }


class SphereConv2d(ConvLayer):
    """nn.Conv2d on the sphere, with the same arguments and state dict. See `sphere_conv2d`."""

    @classmethod
    def from_conv2d(
        cls, conv: nn.Conv2d, *, corners: str = "zero", grid: Grid | None = None
    ) -> Self:
        """A layer with a copy of `conv`'s parameters."""
        layer = cls(**arguments_of(conv), corners=corners, grid=grid)
        layer.load_state_dict(conv.state_dict())
        return layer

    def forward(
        self,
        x: Tensor,
        grid: Grid | None = None,
        *,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        return sphere_conv2d(
            x,
            self.weight,
            self.bias,
            self.stride,
            self._grid(grid),
            dilation=self.dilation,
            groups=self.groups,
            corners=self.corners,
            residual=residual,
            relu=relu,
        )


# torch's spectral_norm tells by this second base class which dimension holds the outputs.
class SphereConvTranspose2d(ConvLayer, nn.ConvTranspose2d):  # type: ignore[misc]
    """The adjoint of SphereConv2d, as nn.ConvTranspose2d is. Its grid is the result's.

    `output_padding` can only be the one that multiplies a face's side by the stride.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 2,
        padding: Size | str = "same",
        output_padding: Size | None = None,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        *,
        corners: str = "zero",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        grid: Grid | None = None,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(*shape, corners=corners, device=device, dtype=dtype, grid=grid)
        span = self.dilation[0] * (self.kernel_size[0] - 1) + 1
        extra = self.stride[0] + 2 * self.padding[0] - span
        self.output_padding = extra, extra
        if output_padding is not None and square("output_padding", output_padding) != extra:
            raise ValueError(
                f"output_padding={output_padding} is not supported: a face's side must grow by "
                f"the stride, so use {extra}"
            )

    def _weight_channels(self) -> tuple[int, int]:
        return self.in_channels, self.out_channels // self.groups

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:  # type: ignore[override]
        return sphere_conv_transpose2d(
            x,
            self.weight,
            self.bias,
            self.stride,
            self._grid(grid),
            dilation=self.dilation,
            groups=self.groups,
            corners=self.corners,
        )


class SphereSubpixelConv2d(ConvLayer):
    """SphereConv2d to 4 * out_channels and SpherePixelShuffle in one. Its grid is the result's."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        grid: Grid | None = None,
    ) -> None:
        shape = in_channels, out_channels, kernel_size
        super().__init__(*shape, bias=bias, device=device, dtype=dtype, grid=grid)

    def _weight_channels(self) -> tuple[int, int]:
        return 4 * self.out_channels, self.in_channels

    def _bias_channels(self) -> int:
        return 4 * self.out_channels

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        return sphere_subpixel_conv2d(x, self.weight, self.bias, self._grid(grid))
