"""Prints the depth paper's table for a folder of clean depth maps.

Each map gets unclipped Gaussian noise, and every pixel counts. The score is PSNR in dB, with a peak
of 255. Maps that are not 8-bit are first scaled to that peak, and holes are first filled.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from .console import say
from .options import add_run_arguments, non_negative

EXAMPLES = """\
oslo-ext evaluate depth test_maps/ --tune-on training_maps/
oslo-ext evaluate depth test_maps/ --sigma 20 --estimate --weights run/pcnn.safetensors
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("maps", type=Path, help="a folder of clean depth maps")
    add("--sigma", type=non_negative, default=15, help="on the 0 to 255 scale (default: 15)")
    add("--estimate", action="store_true", help="do not tell the networks sigma")
    add(
        "--tune-on",
        type=Path,
        metavar="FOLDER",
        help="other clean maps, to tune the classical filters on (default: generated scenes)",
    )
    add("--weights", type=Path, nargs="+", metavar="FILE", help="default: the shipped networks")
    add_run_arguments(parser)


def _networks(files: list[Path] | None) -> dict[str, Any]:
    from ..models.pcnn import PCNN

    if files is None:
        shipped, twin = PCNN.pretrained(), PCNN.pretrained(bilateral=False)
        papers = {"SRCNN": shipped.first, "PCNN": twin, "PCNN with bilateral": shipped}
        return {**papers, "PCNN for sensors": PCNN.for_sensors(), "the default": None}
    models = {str(path): PCNN.load(path) for path in files}
    return {f"SRCNN of {files[0]}": models[str(files[0])].first, **models}


def run(args: argparse.Namespace) -> int:
    if args.sigma == 0:
        raise ValueError("--sigma must be more than 0")

    import numpy as np

    from ..evaluation import depth_scores as scores
    from ..jobs.depth import denoise_depth
    from ..jobs.devices import pick_device
    from ..training.depth import read_clean_maps

    device, networks = pick_device(args.device), _networks(args.weights)
    maps = read_clean_maps(args.maps)
    if args.tune_on:
        width = round(fmean(clean.shape[1] for clean in maps.values()))
        tuning = scores.tuning_crops(read_clean_maps(args.tune_on).values(), width)
    else:
        tuning = scores.generated_crops()
    filters = scores.tuned_filters(tuning, args.sigma)

    def denoise(model: Any, noisy: np.ndarray) -> np.ndarray:
        sigma, valid = None if args.estimate else args.sigma, np.ones(noisy.shape, bool)
        return denoise_depth(noisy, sigma, valid, model=model, device=device)

    methods = {**filters, **{name: partial(denoise, model) for name, model in networks.items()}}
    title, columns = f"PSNR at sigma {args.sigma:g}", [*(Path(name).stem for name in maps), "mean"]
    width = max(map(len, [title, *methods]))
    say(title.ljust(width) + "".join(f" {name:>8}" for name in columns))
    for name, method in methods.items():
        row = [
            scores.psnr(method(scores.with_noise(clean, args.sigma, seed)), clean)
            for seed, clean in enumerate(maps.values())
        ]
        cells = zip([*row, fmean(row)], columns, strict=True)
        say(name.ljust(width) + "".join(f" {x:{max(len(head), 8)}.2f}" for x, head in cells))
    if not args.quiet:
        say(f"\nTuned on {args.tune_on or 'generated scenes'}:")
        for name, tuned in filters.items():
            say(f"  {name}: " + ", ".join(f"{key} {x:g}" for key, x in tuned.keywords.items()))
    return 0
