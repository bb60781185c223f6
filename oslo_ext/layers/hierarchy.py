"""Layers between four children and their parent."""

from torch import Tensor

from ..functional import hierarchy
from ..geometry.grid import Grid
from .base import SphereLayer


class SphereAvgPool2d(SphereLayer):
    """The mean of each parent's children."""

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        return hierarchy.sphere_avg_pool2d(x, self._grid(grid))


class SphereMaxPool2d(SphereLayer):
    """The largest of each parent's children."""

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        return hierarchy.sphere_max_pool2d(x, self._grid(grid))


class SpherePixelShuffle(SphereLayer):
    """Channel 4c + j becomes child j of channel c. Its grid is the result's."""

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        return hierarchy.sphere_pixel_shuffle(x, self._grid(grid))


class SpherePixelUnshuffle(SphereLayer):
    """Child j of channel c becomes channel 4c + j."""

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        return hierarchy.sphere_pixel_unshuffle(x, self._grid(grid))


class SphereUpsample(SphereLayer):
    """Copies each pixel to its children. Its grid is the result's."""

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        return hierarchy.sphere_upsample(x, self._grid(grid))
