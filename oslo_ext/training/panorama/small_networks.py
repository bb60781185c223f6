"""Trains the two small networks that serve the denoiser: the refiner and the noise meter."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm import trange

from ...data.draws import Draws
from ...data.photos import list_photos
from ...data.views import random_crop, random_view
from ...jobs.devices import shipped_on
from ...models.drunet import SphereDRUNet
from ...models.meter import NoiseMeter
from ...models.refiner import Refiner
from ...models.stored import StoredModel
from ..loop import is_leader, train
from ..recipe import Recipe
from .meter import meter_batches, meter_example, meter_loss
from .pairs import Scene
from .photos import TrainingPhotos
from .refiner import refiner_batches, refiner_example, refiner_loss

_PANORAMA_WIDTH = 3072
_LARGE_EVERY = 11  # the refiner serves both denoisers, but the large one makes examples slowly
_VIEW_ZOOM = 3  # a scene is narrow, and would otherwise reduce a whole panorama sixfold


@dataclass(frozen=True)
class SmallPreset:
    """Attributes:
    network: "refiner" or "meter".
    pool: examples, which are all made before the first update, and held in memory.
    batch: samples to an update.
    """

    network: str
    recipe: Recipe
    pool: int
    batch: int
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.batch, self.pool) < 1 or self.seed < 0:
            raise ValueError("batch and pool must be positive, and the seed not negative")


_recipe = partial(
    Recipe,
    warmup_steps=50,
    clip_norm=1.0,
    muon_momentum=0.95,
    mixed_precision=False,
    cuda_graph=False,
)
SMALL_PRESETS = {
    "refiner": SmallPreset("refiner", _recipe(36_000, 2e-3, weight_decay=0.03), 1100, 16),
    "meter": SmallPreset("meter", _recipe(16_000, 3e-3, weight_decay=0.05), 33_000, 48),
}


def _sphere_scene(photos: TrainingPhotos, number: int, draws: Draws) -> Scene:
    if number % 2:
        return photos.mosaic(number, draws)
    photo = photos.panorama(number // 2)
    return lambda width, zoom, draws: random_view(photo, width, _VIEW_ZOOM * zoom, draws)


def _crop_scene(photos: TrainingPhotos, number: int, draws: Draws) -> Scene:
    source = draws.host.integers(3)  # not by `number`, which chooses the kind of noise
    if source == 2:
        return photos.mosaic(number, draws)
    return partial(random_crop, (photos.flat if source else photos.panorama)(number // 3))


def train_small_network(
    photos: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    preset: SmallPreset,
    device: torch.device,
    *,
    flat_photos: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Path:
    """Trains, or resumes, in `folder`, and returns the weight file that it writes there. Without
    `flat_photos`, the panoramas stand in for them."""
    paths, flat_paths = list_photos(photos), list_photos(flat_photos or photos)
    held = TrainingPhotos(paths, flat_paths, _PANORAMA_WIDTH, device, preset.seed)
    compact, large = (SphereDRUNet.pretrained(name).to(device) for name in ("compact", "large"))
    denoisers = [compact] * (_LARGE_EVERY - 1) + [large]

    def examples(make: Callable[[int, Draws], Sequence[Tensor]]) -> list[Tensor]:
        numbers = trange(
            preset.pool, desc="examples", leave=False, disable=None if progress else True
        )
        made = [make(number, Draws((preset.seed, 1, number), device)) for number in numbers]
        return [torch.stack(parts) for parts in zip(*made, strict=True)]

    with torch.random.fork_rng([]):
        torch.manual_seed(preset.seed)
        model: StoredModel = Refiner() if preset.network == "refiner" else NoiseMeter()
    batches: Callable[[int], Sequence[Tensor]]
    loss: Callable[..., Tensor]
    if preset.network == "refiner":
        (pool,) = examples(
            lambda n, draws: [
                refiner_example(_sphere_scene(held, n, draws), denoisers[n % _LARGE_EVERY], draws)
            ]
        )
        batches, loss = refiner_batches(pool, preset.batch, preset.seed), refiner_loss
    else:
        refiner = shipped_on(device, Refiner)
        made = examples(
            lambda n, draws: meter_example(n, _crop_scene(held, n, draws), compact, refiner, draws)
        )
        batches, loss = meter_batches(made, preset.batch, preset.seed), meter_loss
    settings = {**asdict(preset), "photos": [path.name for path in (*paths, *flat_paths)]}
    del settings["recipe"]
    train(model, batches, loss, preset.recipe, folder, device, settings=settings, progress=progress)
    path = Path(folder, f"{model.stored_as}.safetensors")
    if is_leader():
        model.save(path, torch.float16)
    return path
