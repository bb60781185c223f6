"""Trains a SphereDRUNet on a folder of clean panoramas, and optionally one of flat photos."""

import copy
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ...data.draws import Draws
from ...data.photos import list_photos, read_panorama
from ...data.views import random_view
from ...evaluation.panorama_scores import panorama_score
from ...jobs.panorama import denoise_panorama
from ...models.drunet import SphereDRUNet
from ..checkpoint import defaults_of
from ..loop import is_leader, train
from ..recipe import Recipe
from .pairs import CLEAN, NOISE_MAP, NOISY, mixed_pair, paper_pair
from .patches import PatchLayout, PatchPool
from .photos import TrainingPhotos

WEIGHTS_NAME = "sphere_drunet.safetensors"
_VALIDATION_SIGMA = 30
_ERROR_FLOOR = 0.5 / 255  # errors far below this count for little


@dataclass(frozen=True)
class Preset:
    """A network, its data and its recipe.

    Attributes:
        model: the arguments of SphereDRUNet.
        mixed: every kind of noise, on random views, across seams, with each patch's root mean
            square error as the loss. Otherwise the paper's: white noise, inside faces, L1.
        batch: samples to an update. A mixed sample is 18 patches.
        pool, renew_every: spheres to cut patches from, and the steps between two new ones.
        held_out: photos kept for validation, at most a fifth of the folder.
    """

    model: dict[str, Any]
    recipe: Recipe
    mixed: bool
    nside: int
    patch: int
    batch: int
    pool: int
    renew_every: int
    held_out: int = 3
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.nside, self.batch, self.pool, self.renew_every) < 1 or self.seed < 0:
            raise ValueError("nside, batch and pool must be positive, and the seed not negative")


PRESETS = {
    "shipped": Preset(
        {"widths": (32, 64, 128, 256), "blocks": (1, 2, 2, 1), "scale_kernel": 2, "residual": True},
        Recipe(
            120_000, 5e-4, warmup_steps=300, betas=(0.9, 0.99), weight_decay=0.02, clip_norm=0.25
        ),
        mixed=True,
        nside=384,
        patch=128,
        batch=2,
        pool=36,
        renew_every=10,
    ),
    "large": Preset(
        {
            "widths": (64, 128, 192, 256),
            "blocks": (2, 3, 3, 1),
            "scale_kernel": 2,
            "residual": True,
        },
        Recipe(
            50_000, 1e-3, warmup_steps=200, weight_decay=0.05, clip_norm=0.25, muon_momentum=0.95
        ),
        mixed=True,
        nside=384,
        patch=128,
        batch=2,
        pool=72,
        renew_every=8,
    ),
    "paper": Preset(
        {},
        Recipe(300_000, 5e-5, halve_every=50_000),
        mixed=False,
        nside=1024,
        patch=256,
        batch=8,
        pool=8,
        renew_every=20,
    ),
}


def split_photos(paths: list[Path], held_out: int) -> tuple[list[Path], list[Path]]:
    """Those to train on, and those to validate on, which are spread through the names."""
    count = min(held_out, len(paths) // 5)
    validation = [paths[(2 * index + 1) * len(paths) // (2 * count)] for index in range(count)]
    return [path for path in paths if path not in validation], validation


def patch_pool(
    paths: Sequence[Path],
    preset: Preset,
    layout: PatchLayout,
    device: torch.device,
    flat_paths: Sequence[Path] = (),
) -> PatchPool:
    """With `flat_paths`, every other sphere is a mosaic of those photos."""
    photos = TrainingPhotos(paths, flat_paths, 8 * preset.nside, device, preset.seed)

    def sphere(number: int) -> Tensor:
        draws = Draws((preset.seed, 1, number), device)
        if not preset.mixed:
            return paper_pair(photos.panorama(number), preset.nside, draws)
        turn, is_mosaic = divmod(number, 2 if flat_paths else 1)
        if is_mosaic:
            return mixed_pair(photos.mosaic(turn, draws), preset.nside, draws)
        return mixed_pair(partial(random_view, photos.panorama(turn)), preset.nside, draws)

    return PatchPool(sphere, layout, preset.batch, preset.pool, preset.renew_every, preset.seed)


def _new_model(preset: Preset) -> SphereDRUNet:
    with torch.random.fork_rng([]):
        torch.manual_seed(preset.seed)
        model = SphereDRUNet(**preset.model)
    if model.residual:
        model.tail.weight.data.mul_(0.1)  # starts near the identity
    return model


def train_panorama(
    photos: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    preset: Preset,
    device: torch.device,
    *,
    flat_photos: str | os.PathLike[str] | None = None,
    start: SphereDRUNet | None = None,
    progress: bool = True,
) -> SphereDRUNet:
    """Trains, or resumes, in `folder`, and writes the weights there in float16.

    Args:
        flat_photos: a folder of ordinary photos, whose mosaics make half of the data.
        start: a network to go on training, in place of the preset's new one. It is not changed.
    """
    if flat_photos is not None and not preset.mixed:
        raise ValueError("the paper's recipe takes panoramas alone: leave the flat photos out")
    if start is not None and start.channels != 3:
        raise ValueError(f"training needs a network of 3 channels, not {start.channels}")
    flat_paths = [] if flat_photos is None else list_photos(flat_photos)
    paths, held_out = split_photos(list_photos(photos), preset.held_out)
    scenes = [read_panorama(path, 4 * preset.nside) for path in held_out]
    layout = PatchLayout(preset.nside, preset.patch, preset.mixed, device)
    model = _new_model(preset) if start is None else copy.deepcopy(start).float().requires_grad_()

    def loss(model: SphereDRUNet, batch: Tensor) -> Tensor:
        noisy, clean, noise_map = (batch[..., part].mT for part in (NOISY, CLEAN, NOISE_MAP))
        error = model(noisy, noise_map, layout.grid) - clean
        if not preset.mixed:
            return error.abs().mean()
        return (layout.patch_means(error.square().mean(1)) + _ERROR_FLOOR**2).sqrt().mean()

    def validate(model: SphereDRUNet) -> dict[str, float]:
        sigma = _VALIDATION_SIGMA
        denoise = partial(denoise_panorama, sigma=sigma / 255, model=model, device=device)
        scores = [panorama_score(clean, sigma, seed, denoise) for seed, clean in enumerate(scenes)]
        return {"ws_psnr": fmean(scores)}

    settings = {**asdict(preset), "photos": [path.name for path in paths]}
    del settings["recipe"]
    settings["flat photos"] = [path.name for path in flat_paths] or None
    settings["start"] = None if start is None else start.config
    train(
        model,
        patch_pool(paths, preset, layout, device, flat_paths),
        loss,
        preset.recipe,
        folder,
        device,
        validate=validate if scenes else None,
        settings=settings,
        defaults=defaults_of(preset),
        progress=progress,
    )
    if is_leader():
        model.save(Path(folder, WEIGHTS_NAME), torch.float16)
    return model
