"""Repeats the SphereDRUNet paper's comparisons at a small scale: sphere, equirectangular (ERP) and
cubemap; graph convolutions; a network trained on perspective views.

Four networks of one shape train for the same number of updates. Two protocols score them:

paper    noise is added at high resolution; each method is scored on its own resampled grid
matched  all methods get one noisy ERP image, and are scored on its grid
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import torch
from projections import CUBE, from_cube, mollweide_crop, resized, views
from torch import Tensor, nn
from torch.nn.utils import parametrize

from oslo_ext import Grid, SphereDRUNet, denoise_panorama
from oslo_ext.functional import equirectangular_to_healpix
from oslo_ext.jobs.devices import pick_device
from oslo_ext.jobs.noise_map import for_each_pixel, resampled_noise
from oslo_ext.jobs.panorama import fitted_nside
from oslo_ext.metrics import icosahedron_points, s_psnr, ws_psnr
from oslo_ext.training.draws import Draws
from oslo_ext.training.loop import train
from oslo_ext.training.panorama import PRESETS
from oslo_ext.training.panorama_pairs import CLEAN, NOISE_MAP, NOISY
from oslo_ext.training.panorama_patches import PatchLayout, PatchPool
from oslo_ext.training.panorama_photos import PhotoStream, list_photos, read_panorama

SIGMAS = (10, 20, 30, 40, 50)
PATCHES = 18  # to an update
Networks = dict[str, SphereDRUNet]


class Sizes:
    """Grids with about as many pixels each, reduced from `high` as much as the paper's are."""

    def __init__(self, high: int) -> None:
        self.high, self.width = high, round(high * 5056 / 9104 / 16) * 16
        self.nside, self.cube = (round(self.width / math.sqrt(2 * n) / 8) * 8 for n in (12, 6))
        self.patch = max(self.nside // 56, 1) * 16


class Isotropic(nn.Module):
    """A first-order Chebyshev filter, with equal edge weights: one weight for the pixel and one for
    its neighbours. A change of scale becomes mean pooling, or copying, and a 1x1 convolution."""

    def forward(self, weight: Tensor) -> Tensor:
        taps = weight.flatten(2)
        if taps.shape[2] == 4:
            return taps.mean(2, keepdim=True).expand_as(taps).reshape_as(weight)
        centre = taps[..., 4:5]
        around = ((taps.sum(2, keepdim=True) - centre) / 8).expand(-1, -1, 4)
        return torch.cat([around, centre, around], 2).view_as(weight)


def on_sphere(noisy: Tensor, sigma: float, nside: int) -> tuple[Tensor, Tensor]:
    area = (2 * math.pi / noisy.shape[2]) ** 2
    levels = for_each_pixel(resampled_noise(sigma, area, nside, noisy.device))
    return equirectangular_to_healpix(noisy, nside, "xy"), levels.T


def training_pair(kind: str, photo: Tensor, sizes: Sizes, draws: Draws) -> Tensor:
    """Twelve squares of pixels, with the noise of either protocol."""
    clean = (photo.permute(2, 0, 1) / 255 - 0.5).roll(int(draws.host.integers(sizes.high)), 2)
    sigma, side = draws.uniform(0, 50) / 255, fitted_nside(sizes.width)
    if kind == "perspective":
        axes = np.linalg.qr(draws.host.normal(size=(12, 3, 3)))[0]
        clean = views(clean, axes, side, side * math.pi / sizes.width, 2).transpose(0, 1).flatten(1)
        noisy = clean + sigma * draws.noise(*clean.shape)
        return torch.cat([noisy, clean, torch.full_like(clean[:1], sigma)]).T
    if draws.chance(0.5):
        clean = resized(clean, sizes.width)
    noisy = clean + sigma * draws.noise(*clean.shape)
    if kind == "ERP":
        both = resized(torch.cat([noisy, clean]), sizes.width)
        both = torch.cat([both, torch.full_like(both[:1], sigma * sizes.width / clean.shape[2])])
        corners = draws.host.integers(np.subtract(both.shape[1:], side), size=(12, 2))
        return torch.cat([both[:, y : y + side, x : x + side].flatten(1) for y, x in corners], 1).T
    noisy, levels = on_sphere(noisy, sigma, side)
    return torch.cat([noisy, equirectangular_to_healpix(clean, side, "xy"), levels]).T


def trained(kind: str, photos: PhotoStream, sizes: Sizes, args: argparse.Namespace) -> SphereDRUNet:
    """On a Grid inside one face, SphereDRUNet is exactly its planar twin."""
    torch.manual_seed(0)
    model, spherical = SphereDRUNet(**PRESETS["shipped"].model), kind in ("sphere", "graph")
    model.tail.weight.data.mul_(0.1)
    if kind == "graph":
        for layer in [layer for layer in model.modules() if hasattr(layer, "weight")]:
            parametrize.register_parametrization(layer, "weight", Isotropic())
    layout = PatchLayout(fitted_nside(sizes.width), sizes.patch, spherical, args.device)

    def pair(number: int) -> Tensor:
        return training_pair(kind, photos(number), sizes, Draws((1, number), args.device))

    def loss(model: SphereDRUNet, batch: Tensor) -> Tensor:
        noisy, clean, levels = (batch[..., part].mT for part in (NOISY, CLEAN, NOISE_MAP))
        return (model(noisy, levels, layout.grid) - clean).abs().mean()

    batches = PatchPool(pair, layout, 1 if spherical else PATCHES, PATCHES, 25, seed=0)
    recipe = replace(PRESETS["shipped"].recipe, steps=args.steps)
    train(model, batches, loss, recipe, args.output / kind, args.device)
    return model


@cache
def plane(height: int, width: int) -> Grid:
    return Grid.block(width, 0, range(width), range(height))


def planar(model: SphereDRUNet, images: Tensor, sigma: float) -> Tensor:
    return model(images.flatten(2), sigma, plane(*images.shape[2:])).reshape(images.shape)


def results(
    networks: Networks, clean: Tensor, noise: Tensor, sigma: float, sizes: Sizes
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each method's name, result and truth. Values are centred on zero."""
    noisy, reduced = clean + sigma * noise, clean.shape[2] > sizes.width
    for name in "sphere", "graph":
        model = networks[name]
        if reduced:
            result = model(*on_sphere(noisy, sigma, sizes.nside), Grid(sizes.nside, "xy"))
            yield name, result, equirectangular_to_healpix(clean, sizes.nside, "xy")
        else:
            photo = noisy.permute(1, 2, 0).cpu().numpy()
            result = denoise_panorama(photo, sigma, model=model, device=clean.device)
            yield name, torch.from_numpy(result).permute(2, 0, 1), clean
    truth, level = resized(clean, sizes.width), sigma * sizes.width / clean.shape[2]
    for name in "ERP", "perspective":
        yield name, planar(networks[name], resized(noisy, sizes.width)[None], level)[0], truth
    faces, grain = (views(x, CUBE, sizes.cube, 1, 1 + reduced) for x in (noisy, noise))
    faces = planar(networks["ERP"], faces, sigma * float(grain.std()))
    yield "cubemap", from_cube(faces, sizes.width), truth


def scorer(result: Tensor, truth: Tensor) -> Callable[[], list[float]]:
    order = "xy" if truth.dim() == 2 else None
    a, b = (
        (x + 0.5).clamp(0, 1).movedim(0, 0 if order else 2).cpu().numpy() for x in (result, truth)
    )
    return lambda: [metric(a, b, order=order) for metric in (ws_psnr, s_psnr)]


def save_crops(path: Path, images: list[Tensor]) -> None:
    rows = [
        torch.cat([mollweide_crop(image.cpu(), 320, centre, 0.12) for image in images], 2)
        for centre in ((0.3, 0.0), (0.2, 0.75))
    ]
    pixels = ((torch.cat(rows, 1) + 0.5).clamp(0, 1) * 255).byte().flip(0).permute(1, 2, 0)
    cv2.imwrite(str(path), pixels.numpy())


@torch.no_grad()
def tables(networks: Networks, sizes: Sizes, args: argparse.Namespace) -> Iterator[str]:
    scores = defaultdict(list)
    icosahedron_points()  # once, before the threads want them
    with ThreadPoolExecutor() as threads:
        for seed, path in enumerate(list_photos(args.test)):
            photo = torch.from_numpy(read_panorama(path, sizes.high)).to(args.device) - 0.5
            cleans = {"paper": photo.permute(2, 0, 1)}
            cleans["matched"] = resized(cleans["paper"], sizes.width)
            for (protocol, clean), sigma in product(cleans.items(), args.sigma):
                noise = Draws((seed, sigma), args.device).noise(*clean.shape)
                shown = [clean, clean + sigma / 255 * noise]
                for name, result, truth in results(networks, clean, noise, sigma / 255, sizes):
                    scores[protocol, name, sigma].append(threads.submit(scorer(result, truth)))
                    shown.append(result)
                if protocol == "matched" and sigma == 30:
                    save_crops(args.output / f"{path.stem}.png", shown)
    names = dict.fromkeys(name for _, name, _ in scores)
    for protocol, (index, metric) in product(cleans, enumerate(("WS-PSNR", "S-PSNR"))):
        yield f"\n| {protocol} protocol, {metric} | {' | '.join(map(str, args.sigma))} |"
        yield "|---" * (1 + len(args.sigma)) + "|"
        for name in names:
            cells = ([one.result()[index] for one in scores[protocol, name, s]] for s in args.sigma)
            yield f"| {name} | {' | '.join(f'{np.mean(cell):.2f}' for cell in cells)} |"
    yield f"\nCrops in {args.output} (sigma 30, matched): clean, noisy, {', '.join(names)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", help="a folder of clean panoramas")
    parser.add_argument("test", help="another")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--high", type=int, default=3072, help="the width that photos start at")
    parser.add_argument("--sigma", type=int, nargs="+", default=SIGMAS)
    parser.add_argument("--device")
    args = parser.parse_args()
    args.device, sizes = pick_device(args.device), Sizes(args.high)
    photos = PhotoStream(list_photos(args.train), sizes.high, args.device, seed=0)
    kinds = "sphere", "graph", "ERP", "perspective"
    networks = {kind: trained(kind, photos, sizes, args) for kind in kinds}
    print(vars(sizes), *tables(networks, sizes, args), sep="\n")


if __name__ == "__main__":
    main()
