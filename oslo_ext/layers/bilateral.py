"""Bilateral filters whose two sigmas are learnt."""

import math

import torch
from torch import Tensor, nn

from ..functional import bilateral
from ..geometry.grid import Grid
from .base import SphereLayer


class _Sigmas(nn.Module):
    """The parameters are the sigmas' logarithms, so that no update can make one negative."""

    def _start(
        self,
        sigma_space: float,
        sigma_range: float,
        learnable: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        bilateral.check_sigmas(sigma_space, sigma_range)
        self.log_sigma_space, self.log_sigma_range = (
            nn.Parameter(torch.tensor(math.log(sigma), device=device, dtype=dtype), learnable)
            for sigma in (sigma_space, sigma_range)
        )

    @property
    def sigma_space(self) -> Tensor:
        return self.log_sigma_space.exp()

    @property
    def sigma_range(self) -> Tensor:
        return self.log_sigma_range.exp()


class BilateralFilter(_Sigmas):
    """`functional.bilateral_filter`, starting from these sigmas."""

    def __init__(
        self,
        kernel_size: int,
        sigma_space: float,
        sigma_range: float,
        window: str = "square",
        *,
        learnable: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        bilateral.check_window(kernel_size, window)
        self.kernel_size, self.window = kernel_size, window
        self._start(sigma_space, sigma_range, learnable, device, dtype)

    def forward(self, x: Tensor, guide: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        sigmas = self.sigma_space, self.sigma_range
        return bilateral.filter_plane(x, self.kernel_size, *sigmas, guide, mask, self.window)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, window={self.window!r}"


class SphereBilateralFilter(SphereLayer, _Sigmas):
    """`functional.sphere_bilateral_filter`, starting from these sigmas."""

    def __init__(
        self,
        radius: float,
        sigma_space: float,
        sigma_range: float,
        *,
        learnable: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        grid: Grid | None = None,
    ) -> None:
        super().__init__(grid=grid)
        bilateral.check_radius(radius)
        self.radius = radius
        self._start(sigma_space, sigma_range, learnable, device, dtype)

    def forward(
        self,
        x: Tensor,
        grid: Grid | None = None,
        *,
        guide: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        sigmas = self.sigma_space, self.sigma_range
        return bilateral.filter_sphere(x, self.radius, *sigmas, guide, mask, self._grid(grid))

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [f"radius={self.radius}", super().extra_repr()]))
