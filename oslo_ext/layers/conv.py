"""Convolution layers."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from ..functional.conv import (
    Size,
    sphere_conv2d,
    sphere_conv_transpose2d,
    sphere_subpixel_conv2d,
    square,
    stencil_name,
)
from ..geometry.grid import Grid
from .base import SphereLayer


class _SphereConv(SphereLayer):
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
        stencil_name(kernel_size, stride)
        size, step = square("kernel_size", kernel_size), square("stride", stride)
        margin = (size - 1) // 2
        names = ("same", "valid") if margin == 0 else ("same",)
        if padding not in (*names, margin, (margin, margin), [margin, margin]):
            raise ValueError(
                f'padding={padding!r} is not supported: the sphere has no border, so use "same" '
                f"or {margin}"
            )
        for name, value in ("dilation", square("dilation", dilation)), ("groups", groups):
            if value != 1:
                raise ValueError(f"{name}={value} is not supported: only {name}=1 is")
        if min(in_channels, out_channels) < 1:
            raise ValueError("in_channels and out_channels must be positive")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = (size, size), (step, step)
        shape = (*self._weight_channels(), size, size)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        biases = self._bias_channels()
        self.bias = nn.Parameter(self.weight.new_empty(biases)) if bias else None
        self.reset_parameters()

    def _weight_channels(self) -> tuple[int, int]:
        return self.out_channels, self.in_channels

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
            "bias=False" if self.bias is None else "",
            super().extra_repr(),
        ]
        return ", ".join(filter(None, parts))


class SphereConv2d(_SphereConv):
    """nn.Conv2d on the sphere, with the same arguments and state dict. See `sphere_conv2d`."""

    @classmethod
    def from_conv2d(cls, conv: nn.Conv2d, *, grid: Grid | None = None) -> "SphereConv2d":
        """A layer with a copy of `conv`'s parameters."""
        layer = cls(
            conv.in_channels,
            conv.out_channels,
            *cast(
                "tuple[Size, Size, Size, Size]",
                (conv.kernel_size, conv.stride, conv.padding, conv.dilation),
            ),
            conv.groups,
            conv.bias is not None,
            conv.padding_mode,
            device=conv.weight.device,
            dtype=conv.weight.dtype,
            grid=grid,
        )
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
        grid = self._grid(grid)
        return sphere_conv2d(
            x, self.weight, self.bias, self.stride, grid, residual=residual, relu=relu
        )


class SphereConvTranspose2d(_SphereConv):
    """The adjoint of SphereConv2d, as nn.ConvTranspose2d is. Its grid is the result's."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 2,
        padding: Size | str = "same",
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        grid: Grid | None = None,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, padding
        super().__init__(*shape, bias=bias, device=device, dtype=dtype, grid=grid)

    def _weight_channels(self) -> tuple[int, int]:
        return self.in_channels, self.out_channels

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        return sphere_conv_transpose2d(x, self.weight, self.bias, self.stride, self._grid(grid))


class SphereSubpixelConv2d(_SphereConv):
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
