"""Denoises one noisy image on the sphere, as an equirectangular (ERP) image and as a cubemap.

Images are (3, height, width) and spheres (3, pixels) in xy order, with values from -0.5 to 0.5.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...functional.resample import equirectangular_to_healpix
from ...geometry.grid import Grid
from ...geometry.plane import plane
from ...jobs.noise_map import for_each_pixel, resampled_noise
from ...jobs.panorama import denoise_panorama
from ...jobs.sphere import model_on, nside_step
from ...models.drunet import SphereDRUNet
from .projections import CUBE, from_cube, resized, views
from .sizes import Sizes

MID_GREY = 0.5


@dataclass(frozen=True)
class Networks:
    """The networks to compare, under the names of their rows.

    Attributes:
        spherical: run on the sphere.
        planar: run on the ERP image, and the first on the cubemap too. On a Grid inside one face,
            a SphereDRUNet is exactly its planar twin.
    """

    spherical: Mapping[str, SphereDRUNet]
    planar: Mapping[str, SphereDRUNet]

    def __post_init__(self) -> None:
        if not self.planar or len(set(self.rows)) < len(self.rows):
            raise ValueError(f"give a planar network, and each row its own name: {self.rows}")

    @property
    def rows(self) -> list[str]:
        return [*self.spherical, *self.planar, "cubemap"]

    @property
    def step(self) -> int:
        """What every grid's sides must be a multiple of."""
        return max(8, *map(nside_step, [*self.spherical.values(), *self.planar.values()]))

    def on(self, device: torch.device) -> "Networks":
        spherical, planar = (
            {name: model_on(device, model) for name, model in group.items()}
            for group in (self.spherical, self.planar)
        )
        return Networks(spherical, planar)


class Attempt(NamedTuple):
    """What the method of one row of the table made of a photo, and what it should have made."""

    row: str
    result: Tensor
    truth: Tensor


def attempts(
    networks: Networks, clean: Tensor, noise: Tensor, sigma: float, sizes: Sizes
) -> Iterator[Attempt]:
    """What each method makes of `clean + sigma * noise`. If that is wider than the ERP grid, each
    resamples it to a grid of its own, as in the paper. Otherwise all results are on its grid."""
    noisy, reduced = clean + sigma * noise, clean.shape[2] > sizes.width
    for row, model in networks.spherical.items():
        if reduced:
            sphere, levels = on_sphere(noisy, sigma, sizes.nside)
            result = _run(model, sphere[None], levels[None], Grid(sizes.nside, "xy"))[0]
            yield Attempt(row, result, equirectangular_to_healpix(clean, sizes.nside, "xy"))
        else:
            yield Attempt(row, _as_photo(model, noisy, sigma), clean)
    truth, level = resized(clean, sizes.width), sigma * sizes.width / clean.shape[2]
    for row, model in networks.planar.items():
        yield Attempt(row, _on_planes(model, resized(noisy, sizes.width)[None], level)[0], truth)
    faces, grain = (views(x, CUBE, sizes.cube, 1, 1 + reduced) for x in (noisy, noise))
    faces = _on_planes(next(iter(networks.planar.values())), faces, sigma * float(grain.std()))
    yield Attempt("cubemap", from_cube(faces, sizes.width), truth)


def on_sphere(noisy: Tensor, sigma: float, nside: int) -> tuple[Tensor, Tensor]:
    """The image as a sphere, and the (1, pixels) level of its noise there."""
    area = (2 * math.pi / noisy.shape[2]) ** 2
    levels = for_each_pixel(resampled_noise(sigma, area, nside, noisy.device))
    return equirectangular_to_healpix(noisy, nside, "xy"), levels.T


def _lift(model: SphereDRUNet) -> float:
    """A network with no path from input to output expects a picture as it is, not centred."""
    return 0.0 if model.residual else MID_GREY


def _run(model: SphereDRUNet, signals: Tensor, sigma: float | Tensor, grid: Grid) -> Tensor:
    """On (batch, 3, pixels). A grey network takes each colour by itself."""
    lifted = (signals + _lift(model)).reshape(-1, model.channels, grid.npix)
    return model(lifted, sigma, grid).reshape(signals.shape) - _lift(model)


def _as_photo(model: SphereDRUNet, noisy: Tensor, sigma: float) -> Tensor:
    photo = (noisy + _lift(model)).permute(1, 2, 0).cpu().numpy()
    result = denoise_panorama(photo, sigma, model=model, device=noisy.device)
    return torch.from_numpy(result).permute(2, 0, 1) - _lift(model)


def _on_planes(model: SphereDRUNet, images: Tensor, sigma: float) -> Tensor:
    return _run(model, images.flatten(2), sigma, plane(*images.shape[2:])).reshape(images.shape)
