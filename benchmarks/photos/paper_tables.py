"""Repeats the SphereDRUNet paper's comparisons at a small scale: sphere, equirectangular (ERP) and
cubemap; graph convolutions; a network trained on perspective views.

Four networks of one shape train for the same number of updates, and are saved in the output folder.
They are scored as by `oslo-ext evaluate panorama --tables`.
"""

import argparse
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from oslo_ext import SphereDRUNet
from oslo_ext.data.draws import Draws
from oslo_ext.data.photos import PhotoStream, list_photos, read_panorama
from oslo_ext.evaluation.protocols import SIGMAS, compare, photo_sizes
from oslo_ext.evaluation.protocols.crops import CropFiles
from oslo_ext.evaluation.protocols.methods import MID_GREY, Networks, on_sphere
from oslo_ext.evaluation.protocols.projections import resized, views
from oslo_ext.evaluation.protocols.sizes import DEFAULT_WIDTH, Sizes
from oslo_ext.evaluation.protocols.tables import format_tables
from oslo_ext.functional import equirectangular_to_healpix
from oslo_ext.jobs.devices import pick_device
from oslo_ext.jobs.panorama import fitted_nside
from oslo_ext.training.loop import train
from oslo_ext.training.panorama import PRESETS, WEIGHTS_NAME
from oslo_ext.training.panorama.pairs import CLEAN, NOISE_MAP, NOISY
from oslo_ext.training.panorama.patches import PatchLayout, PatchPool

PATCHES = 18  # to an update
SPHERICAL, PLANAR = ("sphere", "graph"), ("ERP", "perspective")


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


def training_pair(kind: str, photo: Tensor, sizes: Sizes, draws: Draws) -> Tensor:
    """Twelve squares of pixels, with the noise of either protocol."""
    clean = (photo.permute(2, 0, 1) / 255 - MID_GREY).roll(int(draws.host.integers(sizes.high)), 2)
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
    torch.manual_seed(0)
    model, spherical = SphereDRUNet(**PRESETS["shipped"].model), kind in SPHERICAL
    model.tail.weight.data.mul_(0.1)
    if kind == "graph":
        for layer in [layer for layer in model.modules() if hasattr(layer, "weight")]:
            parametrize.register_parametrization(layer, "weight", Isotropic())
    patch = max(sizes.nside // 56, 1) * 16
    layout = PatchLayout(fitted_nside(sizes.width), patch, spherical, args.device)

    def pair(number: int) -> Tensor:
        return training_pair(kind, photos(number), sizes, Draws((1, number), args.device))

    def loss(model: SphereDRUNet, batch: Tensor) -> Tensor:
        noisy, clean, levels = (batch[..., part].mT for part in (NOISY, CLEAN, NOISE_MAP))
        return (model(noisy, levels, layout.grid) - clean).abs().mean()

    batches = PatchPool(pair, layout, 1 if spherical else PATCHES, PATCHES, 25, seed=0)
    recipe = replace(PRESETS["shipped"].recipe, steps=args.steps)
    train(model, batches, loss, recipe, args.output / kind, args.device)
    for layer in filter(parametrize.is_parametrized, list(model.modules())):
        parametrize.remove_parametrizations(layer, "weight")  # leaves the tied taps as plain ones
    model.save(args.output / kind / WEIGHTS_NAME)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", help="a folder of clean panoramas")
    parser.add_argument("test", help="another")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--high", type=int, default=DEFAULT_WIDTH, help="the photos' width")
    parser.add_argument("--sigma", type=int, nargs="+", default=SIGMAS)
    parser.add_argument("--overwrite", action="store_true", help="replace crops that exist")
    parser.add_argument("--device")
    args = parser.parse_args()
    args.device, sizes = pick_device(args.device), Sizes.of(args.high)
    tests = list_photos(args.test)
    photo_sizes(tests, args.high)  # refuses an unusable photo before the training
    crops = CropFiles(args.output, tests, args.overwrite)
    read = partial(read_panorama, max_width=sizes.high)
    photos = PhotoStream(list_photos(args.train), read, 48, args.device, seed=0)
    spherical, planar = (
        {kind: trained(kind, photos, sizes, args) for kind in kinds}
        for kinds in (SPHERICAL, PLANAR)
    )
    networks = Networks(spherical, planar)
    comparison = compare(
        tests, networks, args.sigma, width=args.high, device=args.device, on_crops=crops
    )
    print(format_tables(comparison), crops.legend(networks.rows, args.sigma), sep="\n\n")


if __name__ == "__main__":
    main()
