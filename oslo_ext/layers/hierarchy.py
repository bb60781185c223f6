"""Layers between four children and their parent."""

from torch import Tensor

from ..functional import hierarchy
from ..geometry.grid import Grid
from .base import SphereLayer


class SpherePixelShuffle(SphereLayer):
    """Channel 4c + j becomes child j of channel c. Its grid is the result's."""

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        return hierarchy.sphere_pixel_shuffle(x, self._grid(grid))


class SpherePixelUnshuffle(SphereLayer):
    """Child j of channel c becomes channel 4c + j."""

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        return hierarchy.sphere_pixel_unshuffle(x, self._grid(grid))


class SphereUpsample(SphereLayer):
    """nn.Upsample by a power of two, "nearest" or "bilinear". Its grid is the result's."""

    def __init__(
        self,
        scale_factor: hierarchy.Scale = 2,
        mode: str = "nearest",
        align_corners: bool | None = None,
        *,
        grid: Grid | None = None,
    ) -> None:
        super().__init__(grid=grid)
        hierarchy.upsampling_doublings(scale_factor, mode)
        if align_corners:
            raise ValueError("align_corners=True is not supported: it would tear the faces apart")
        self.scale_factor, self.mode = scale_factor, mode

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        return hierarchy.sphere_upsample(
            x, self._grid(grid), scale_factor=self.scale_factor, mode=self.mode
        )

    def extra_repr(self) -> str:
        own = f"scale_factor={self.scale_factor}, mode={self.mode!r}"
        return ", ".join(filter(None, [own, super().extra_repr()]))
