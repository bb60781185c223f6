"""Layers between a latitude-longitude grid and the sphere."""

from numpy.typing import ArrayLike
from torch import Tensor, nn

from ..functional.regrid import folded, require_method
from ..functional.signals import grid_of
from ..geometry.grid import Grid
from ..geometry.latlon import LatLon
from ..ops.latlon_tables import METHODS, Regridding
from ..ops.regrid import regrid


class _Regridder(nn.Module):
    """It has no parameters or buffers, and follows its input's device and dtype."""

    def __init__(self, latlon: LatLon, grid: Grid, method: str, to_sphere: bool) -> None:
        super().__init__()
        if not isinstance(grid, Grid):
            raise TypeError(f"grid must be an oslo_ext.Grid, not {type(grid).__name__}")
        require_method(method, METHODS, grid)
        self.grid, self.method, self.shape = grid, method, latlon.shape
        self._regridding = Regridding.of(latlon, grid, method, to_sphere)

    def _regrid(self, signal: Tensor, pixels: int, planes: bool) -> Tensor:
        regridding = self._regridding
        return regrid(signal, None, regridding.key, regridding.method, pixels, planes)

    def extra_repr(self) -> str:
        return f"{self.shape[0]}x{self.shape[1]}, grid={self.grid}, method={self.method!r}"


class LatLonToSphere(_Regridder):
    """(..., len(lat), len(lon)) to (..., grid.npix).

    Args:
        lat, lon: the centres of the rows and columns in degrees, in the data's order.
        method: "nearest", "bilinear", "lanczos" or "conservative".

    NaN in the input is left out. Pixels that the input does not cover are NaN.
    """

    def __init__(
        self, lat: ArrayLike | Tensor, lon: ArrayLike | Tensor, grid: Grid, method: str = "bilinear"
    ) -> None:
        super().__init__(LatLon.of(lat, lon), grid, method, to_sphere=True)

    def forward(self, x: Tensor) -> Tensor:
        signal = folded(x, spatial=2)
        if x.shape[-2:] != self.shape:
            raise ValueError(
                f"the last two dimensions must be latitude and longitude, {self.shape}, "
                f"not {tuple(x.shape[-2:])}"
            )
        out = self._regrid(signal, self.grid.npix, planes=False)
        return out if x.dim() == 4 else out.view(*x.shape[:-2], self.grid.npix)


class SphereToLatLon(_Regridder):
    """(..., grid.npix) to (..., len(lat), len(lon)), with the arguments of `LatLonToSphere`."""

    def __init__(
        self, grid: Grid, lat: ArrayLike | Tensor, lon: ArrayLike | Tensor, method: str = "bilinear"
    ) -> None:
        super().__init__(LatLon.of(lat, lon), grid, method, to_sphere=False)

    def forward(self, x: Tensor) -> Tensor:
        signal = folded(x)
        grid_of(signal, self.grid)
        out = self._regrid(signal, self.shape[0] * self.shape[1], planes=True)
        return out.view(*x.shape[:-1], *self.shape)
