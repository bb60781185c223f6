"""Lanczos-4 resampling between equirectangular images and the sphere."""

from torch import Tensor

from ..geometry.grid import Grid
from ..geometry.view import View
from ..ops.equirectangular import Equirectangular
from ..ops.registry import run
from .hierarchy import reorder
from .signals import batched, shaped_like

_WHOLE = View()


def _resampled(
    rows: Tensor, nside: int, height: int, width: int, view: View | None, to_image: bool
) -> Tensor:
    if min(height, width) < 1:
        raise ValueError(f"height and width must be positive, not {height} and {width}")
    view = _WHOLE if view is None else view
    edges = float(view.west), float(view.east), float(view.south), float(view.north)
    return run(Equirectangular, rows[None], nside, height, width, *edges, to_image, False)[0]


def equirectangular_to_healpix(
    image: Tensor, nside: int, order: str = "nested", view: View | None = None
) -> Tensor:
    """(batch, channels, height, width), or without the batch, to a whole sphere.

    Detail too fine for `nside` is filtered out. At nside = width / 4 next to none is. Nothing is
    clipped. Beyond a partial `view` the image is mirrored.
    """
    if not isinstance(image, Tensor) or image.dim() not in (3, 4) or not image.is_floating_point():
        raise TypeError("an image is a floating-point tensor ([batch,] channels, height, width)")
    grid, (height, width) = Grid(nside, order), image.shape[-2:]
    signal = _resampled(image.flatten(0, -3).flatten(1), grid.nside, height, width, view, False)
    signal = signal if order == "xy" else reorder(signal, "xy", order)
    return signal.unflatten(0, image.shape[:-2])


def healpix_to_equirectangular(
    x: Tensor, height: int, width: int, order: str = "nested", view: View | None = None
) -> Tensor:
    """Interpolates a whole sphere at the pixels of a (batch, channels, height, width) image."""
    signal = batched(x)
    nside = Grid.whole(signal.shape[-1], order).nside
    rows = signal.flatten(0, 1) if order == "xy" else reorder(signal.flatten(0, 1), order, "xy")
    image = _resampled(rows, nside, height, width, view, True)
    return shaped_like(x, image.view(*signal.shape[:2], height, width))
