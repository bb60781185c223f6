"""The SphereDRUNet paper's comparison of the sphere with planar projections, in two protocols.

paper    noise is added at high resolution; each method is scored on its own resampled grid
matched  all methods get one noisy equirectangular image, and are scored on its grid
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from ...data.draws import Draws
from ...data.photos import read_panorama
from ...jobs.devices import pick_device
from ...metrics import icosahedron_points, s_psnr, ws_psnr
from .crops import crop_sheet, crop_sigma
from .methods import MID_GREY, Attempt, Networks, attempts
from .projections import resized
from .sizes import DEFAULT_WIDTH, Sizes

SIGMAS = (10, 20, 30, 40, 50)
PROTOCOLS = ("paper", "matched")
METRICS = ("WS-PSNR", "S-PSNR")


@dataclass(frozen=True)
class Comparison:
    """`scores[protocol, metric, row, sigma]` has a figure in dB for each photo, as `sizes` has."""

    rows: list[str]
    sigmas: list[float]
    sizes: list[Sizes]
    scores: dict[tuple[str, str, str, float], list[float]]


@torch.no_grad()
def compare(
    photos: Sequence[Path],
    networks: Networks,
    sigmas: Sequence[float] = SIGMAS,
    *,
    width: int = DEFAULT_WIDTH,
    device: str | torch.device | None = None,
    on_crops: Callable[[Path, np.ndarray], None] | None = None,
    progress: bool = False,
) -> Comparison:
    """Adds unclipped Gaussian noise to clean panoramas, and scores each method's clipped result.

    Args:
        sigmas: on the 0 to 255 scale.
        width: wider photos are first reduced to this. Narrower ones get smaller grids.
        on_crops: gets each photo's path and its sheet of crops from the matched protocol: clean,
            noisy, then each row's result.
    """
    sigmas, device = list(dict.fromkeys(sigmas)), pick_device(device)
    if not (photos and sigmas and all(0 <= sigma <= 255 for sigma in sigmas)):
        raise ValueError(f"the tables need a photo, and sigmas from 0 to 255, not {sigmas}")
    networks, all_sizes = networks.on(device), photo_sizes(photos, width, networks.step)
    scores = defaultdict(list)
    icosahedron_points()  # once, before the threads want them
    trials = list(product(PROTOCOLS, sigmas))
    bar = tqdm(total=len(photos) * len(trials), leave=False, disable=None if progress else True)
    with bar, ThreadPoolExecutor() as threads:
        for seed, (path, sizes) in enumerate(zip(photos, all_sizes, strict=True)):
            photo = torch.from_numpy(read_panorama(path, width)).to(device).permute(2, 0, 1)
            photo = photo - MID_GREY
            for protocol, sigma in trials:
                clean = photo if protocol == "paper" else resized(photo, sizes.width)
                noise = Draws((seed, int(sigma)), device).noise(*clean.shape)
                made = list(attempts(networks, clean, noise, sigma / 255, sizes))
                for attempt, figures in zip(made, threads.map(_figures, made), strict=True):
                    for metric, figure in zip(METRICS, figures, strict=True):
                        scores[protocol, metric, attempt.row, sigma].append(figure)
                if on_crops and (protocol, sigma) == ("matched", crop_sigma(sigmas)):
                    inputs = [clean, clean + sigma / 255 * noise]
                    on_crops(path, crop_sheet(inputs + [attempt.result for attempt in made]))
                bar.update()
    return Comparison(networks.rows, sigmas, all_sizes, dict(scores))


def photo_sizes(photos: Sequence[Path], width: int, step: int = 8) -> list[Sizes]:
    """Decodes every photo, so that an unusable one is refused before the long work."""
    Sizes.of(width, step)
    sizes = []
    for path in photos:
        high = read_panorama(path, width).shape[1]
        try:
            sizes.append(Sizes.of(high, step))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return sizes


def _figures(attempt: Attempt) -> tuple[float, float]:
    order = "xy" if attempt.truth.dim() == 2 else None
    result, truth = (
        (x + MID_GREY).clamp(0, 1).movedim(0, 0 if order else 2).cpu().numpy()
        for x in (attempt.result, attempt.truth)
    )
    return ws_psnr(result, truth, order=order), s_psnr(result, truth, order=order)
