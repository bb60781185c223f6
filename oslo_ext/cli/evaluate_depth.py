"""Prints the depth paper's table for a folder of clean depth maps.

Each map gets unclipped Gaussian noise, and every pixel counts. The score is PSNR in dB, with a peak
of 255. Maps that are not 8-bit are first scaled to that peak, and holes are first filled.
"""

import argparse
from collections.abc import Mapping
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


def run(args: argparse.Namespace) -> int:
    if args.sigma == 0:
        raise ValueError("--sigma must be more than 0")

    from ..data.depth.maps import read_clean_maps
    from ..evaluation import depth_scores
    from ..jobs.devices import pick_device
    from ..models.pcnn import PCNN

    device, maps = pick_device(args.device), read_clean_maps(args.maps)
    networks: Mapping[str, Any]
    if args.weights:
        models = {str(path): PCNN.load(path) for path in args.weights}
        networks = {f"SRCNN of {args.weights[0]}": models[str(args.weights[0])].first, **models}
    else:
        networks = depth_scores.shipped_networks()
    if args.tune_on:
        tuning = depth_scores.tuning_crops(read_clean_maps(args.tune_on).values(), maps.values())
    else:
        tuning = depth_scores.generated_crops()
    filters = depth_scores.tuned_filters(tuning, args.sigma)
    told = None if args.estimate else args.sigma
    denoisers = {name: depth_scores.as_filter(one, told, device) for name, one in networks.items()}

    methods: dict[str, depth_scores.Filter] = {**filters, **denoisers}
    title, columns = f"PSNR at sigma {args.sigma:g}", [*(Path(name).stem for name in maps), "mean"]
    width = max(map(len, [title, *methods]))
    say(title.ljust(width) + "".join(f" {name:>8}" for name in columns))
    for name, method in methods.items():
        row = depth_scores.scores(method, maps.values(), args.sigma)
        cells = zip([*row, fmean(row)], columns, strict=True)
        say(name.ljust(width) + "".join(f" {x:{max(len(head), 8)}.2f}" for x, head in cells))
    if not args.quiet:
        say(f"\nTuned on {args.tune_on or 'generated scenes'}:")
        for name, tuned in filters.items():
            say(f"  {name}: " + ", ".join(f"{key} {x:g}" for key, x in tuned.keywords.items()))
    return 0
