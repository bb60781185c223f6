"""Trains the progressive CNN: the first network alone, then the second behind it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ...atomic import remove_partial_files
from ...evaluation.depth_scores import Validation
from ...models.pcnn import PCNN
from ...models.srcnn import SRCNN, DepthDenoiser
from ..loop import train
from ..recipe import Recipe
from .batches import SENSOR_SHARE, DepthBatches

RECIPE = Recipe(
    steps=50_000, learning_rate=1.5e-3, warmup_steps=200, betas=(0.9, 0.99), clip_norm=2
)
BATCH_SIZE, PATCH_SIZE = 24, 96
_LARGE_ERROR = 0.03  # times the noise's variance; the shipped weights were trained with this


def euclidean_loss(estimate: Tensor, noisy: Tensor, clean: Tensor) -> Tensor:
    """Each patch's mean squared error outside its holes. A large one counts by its logarithm, so
    that the few patches with high steps and steep slopes do not drown all others."""
    valid = noisy.isfinite()
    squares = torch.where(valid, estimate - clean, 0.0).square().sum((1, 2, 3))
    return torch.log1p(squares / valid.sum((1, 2, 3)).clamp(min=1) / _LARGE_ERROR).mean()


class DepthTrainer:
    """Trains several networks at once on the same batches, so that they can be compared.

    Of two maps or more the largest is held out: the log gives each network's PSNR on its middle.
    `start` names the weights that the networks began with, which a checkpoint must share.
    """

    def __init__(
        self,
        maps: dict[str, np.ndarray],
        device: torch.device,
        *,
        batch_size: int = BATCH_SIZE,
        patch_size: int = PATCH_SIZE,
        sensor_share: float = SENSOR_SHARE,
        seed: int = 0,
        start: str | None = None,
        progress: bool = True,
    ) -> None:
        if batch_size < 1 or patch_size < 16:
            raise ValueError("a batch needs at least one patch, of 16 pixels or more")
        held_out = max(maps, key=lambda name: maps[name].size)
        kept = [maps[name] for name in maps if name != held_out or len(maps) == 1]
        self._batches = DepthBatches(kept, batch_size, patch_size, device, seed, sensor_share)
        self._device, self._progress = device, progress
        self._settings = {
            "maps": list(maps),
            "batch": batch_size,
            "patch": patch_size,
            "seed": seed,
            "start": start,
        }
        self._validation = Validation(maps[held_out], device)

    def train_first(self, networks: Sequence[SRCNN], recipe: Recipe, folder: Path) -> None:
        def loss(models: nn.ModuleList, noisy: Tensor, clean: Tensor) -> Tensor:
            losses = [euclidean_loss(model.denoise(noisy), noisy, clean) for model in networks]
            return torch.stack(losses).mean()

        self._train(networks, loss, recipe, folder)

    def train_second(self, networks: Sequence[PCNN], recipe: Recipe, folder: Path) -> None:
        """First networks that are one object are run once."""

        def loss(models: nn.ModuleList, noisy: Tensor, clean: Tensor) -> Tensor:
            with torch.no_grad():
                firsts = dict.fromkeys(model.first for model in networks)
                estimates = {first: first.denoise(noisy) for first in firsts}
            refined = [model.refine(estimates[model.first], noisy) for model in networks]
            return torch.stack([euclidean_loss(one, noisy, clean) for one in refined]).mean()

        self._train(networks, loss, recipe, folder)

    def _train(
        self,
        networks: Sequence[DepthDenoiser],
        loss: Callable[..., Tensor],
        recipe: Recipe,
        folder: Path,
    ) -> None:
        def validate(_: nn.Module) -> dict[str, float]:
            return {f"psnr {name_of(model)}": self._validation.psnr(model) for model in networks}

        self._batches.seed += 1  # each stage gets patches of its own
        settings = {**self._settings, "networks": [name_of(model) for model in networks]}
        train(
            nn.ModuleList(networks),
            self._batches,
            loss,
            recipe,
            folder,
            self._device,
            validate=validate,
            settings=settings,
            progress=self._progress,
        )


def name_of(model: DepthDenoiser) -> str:
    """Such as "5", "3+5", or with the bilateral filter "3+b+5"."""
    if not isinstance(model, PCNN):
        return str(model.config["layers"])
    return f"{model.config['first']}{'+b' * model.bilateral}+{model.config['second']}"


def pcnn_behind(first: SRCNN, layers: int, bilateral: bool) -> PCNN:
    """Freezes `first`. As in the paper, the second network starts from its hidden layers."""
    model = PCNN(first.config["layers"], layers, bilateral)
    model.first = first.requires_grad_(False)
    model.second.head.load_state_dict(first.head.state_dict())
    for ours, trained in zip(model.second.body, first.body, strict=False):
        ours.load_state_dict(trained.state_dict())
    return model


def share_of(recipe: Recipe, share: float) -> Recipe:
    """The recipe of a stage that takes this share of the steps, or of the time."""
    seconds = None if recipe.seconds is None else recipe.seconds * share
    return replace(recipe, steps=max(round(recipe.steps * share), 1), seconds=seconds)


def train_pcnn(trainer: DepthTrainer, model: PCNN, recipe: Recipe, folder: Path) -> PCNN:
    """Trains a new or a trained model. Each of the two stages has checkpoints in a folder of its
    own, from which a run resumes."""
    remove_partial_files(folder)  # of the final weights
    trainer.train_first([model.first.requires_grad_()], share_of(recipe, 0.35), folder / "first")
    model.first.requires_grad_(False)
    if not model.second.tail.weight.any():  # it is new
        model = pcnn_behind(model.first, model.config["second"], model.bilateral)
    trainer.train_second([model], share_of(recipe, 0.65), folder / "second")
    return model
