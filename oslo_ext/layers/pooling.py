"""Pooling layers, with the arguments of torch's."""

from typing import Any

from torch import Tensor

from ..functional.conv import Size
from ..functional.pooling import (
    pooling_window,
    sphere_avg_pool2d,
    sphere_max_pool2d,
    sphere_max_unpool2d,
)
from ..geometry.grid import Grid
from .base import SphereLayer, require_same_padding


class PoolingLayer(SphereLayer):
    """Checks the window. `options` are the other keywords of the layer's function."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None,
        padding: Size | str,
        ceil_mode: bool,
        grid: Grid | None,
        **options: Any,
    ) -> None:
        super().__init__(grid=grid)
        stencil, _ = pooling_window(kernel_size, stride, options.get("dilation", 1))
        require_same_padding(padding, stencil.halo)
        if ceil_mode and stencil.stride == 2 and stencil.size % 2:
            raise ValueError(
                "ceil_mode=True is not supported with this window: it would add a line of pixels "
                "to each face"
            )
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self._names = ["kernel_size", "stride", *options]
        vars(self).update(options)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def extra_repr(self) -> str:
        parts = [f"{name}={value}" for name, value in self._options().items()]
        return ", ".join(filter(None, [*parts, super().extra_repr()]))


class SphereAvgPool2d(PoolingLayer):
    """nn.AvgPool2d, except that by default missing pixels are left out of the count."""

    def __init__(
        self,
        kernel_size: Size = 2,
        stride: Size | None = None,
        padding: Size | str = "same",
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        divisor_override: int | None = None,
        *,
        grid: Grid | None = None,
    ) -> None:
        options = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
        super().__init__(kernel_size, stride, padding, ceil_mode, grid, **options)

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        return sphere_avg_pool2d(x, self._grid(grid), **self._options())


class SphereMaxPool2d(PoolingLayer):
    """nn.MaxPool2d. An index is a position on the input's last dimension."""

    def __init__(
        self,
        kernel_size: Size = 2,
        stride: Size | None = None,
        padding: Size | str = "same",
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        grid: Grid | None = None,
    ) -> None:
        options = {"dilation": dilation, "return_indices": return_indices}
        super().__init__(kernel_size, stride, padding, ceil_mode, grid, **options)

    def forward(self, x: Tensor, grid: Grid | None = None) -> Any:
        return sphere_max_pool2d(x, self._grid(grid), **self._options())


class SphereMaxUnpool2d(PoolingLayer):
    """nn.MaxUnpool2d. Its grid is the result's."""

    def __init__(
        self,
        kernel_size: Size = 2,
        stride: Size | None = None,
        padding: Size | str = "same",
        *,
        grid: Grid | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, False, grid)

    def forward(self, x: Tensor, indices: Tensor, grid: Grid | None = None) -> Tensor:
        return sphere_max_unpool2d(x, indices, self._grid(grid), **self._options())
