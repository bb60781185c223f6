"""Trains a SphereDRUNet on a folder of clean 360° photos.

The output folder gets log.csv, a checkpoint every minute, and at the end the weights,
sphere_drunet.safetensors. The same command resumes a run that was stopped.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from .console import say
from .options import add_run_arguments

EXAMPLES = """\
oslo-ext train panorama photos/ -o run/ --seconds 420
oslo-ext train panorama photos/ -o run/ --preset large --flat more-photos/ --start large
torchrun --nproc-per-node 4 -m oslo_ext train panorama photos/ -o run/ --batch 4
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", type=Path, help="a folder of clean equirectangular photos")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the run's folder")
    parser.add_argument(
        "--preset",
        choices=["shipped", "large", "paper", "refiner", "meter"],
        default="shipped",
        help="the recipe of the compact network (default), the large one's or the paper's; "
        "or that of the refiner or the noise meter, which serve them",
    )
    parser.add_argument("--flat", type=Path, help="a folder of ordinary photos to train on too")
    parser.add_argument("--start", help="weights to go on training: a file, compact or large")
    changes = parser.add_argument_group("changes to the preset")
    length = changes.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, help="updates to make")
    length.add_argument("--seconds", type=float, help="time to train for; it drives the schedule")
    changes.add_argument("--learning-rate", type=float)
    changes.add_argument("--batch", type=int, help="samples to an update, over all processes")
    changes.add_argument("--nside", type=int, help="of the spheres that patches are cut from")
    changes.add_argument("--patch", type=int, help="the side of a patch, a multiple of 16")
    changes.add_argument("--pool", type=int, help="spheres kept in memory")
    changes.add_argument("--seed", type=int)
    changes.add_argument("--report-seconds", type=float, help="time between checkpoints")
    changes.add_argument("--cuda-graph", action=argparse.BooleanOptionalAction)
    changes.add_argument("--mixed-precision", action=argparse.BooleanOptionalAction)
    add_run_arguments(parser)


def _changed(settings: Any, args: argparse.Namespace) -> Any:
    given = {name: getattr(args, name, None) for name in vars(settings)}
    return replace(settings, **{name: value for name, value in given.items() if value is not None})


def run(args: argparse.Namespace) -> int:
    from ..jobs.devices import pick_device
    from ..models.planar import load_denoiser
    from ..training.loop import is_leader
    from ..training.panorama import PRESETS, WEIGHTS_NAME, train_panorama
    from ..training.panorama.small_networks import SMALL_PRESETS, train_small_network

    chosen: Any = {**PRESETS, **SMALL_PRESETS}[args.preset]
    preset = replace(_changed(chosen, args), recipe=_changed(chosen.recipe, args))
    arguments = args.photos, args.output, preset, pick_device(args.device)
    if args.preset in SMALL_PRESETS:
        if any(option is not None for option in (args.start, args.nside, args.patch)):
            raise ValueError(f"--preset {args.preset} takes no --start, --nside or --patch")
        path = train_small_network(*arguments, flat_photos=args.flat, progress=not args.quiet)
    else:
        start, path = load_denoiser(args.start) if args.start else None, args.output / WEIGHTS_NAME
        train_panorama(*arguments, flat_photos=args.flat, start=start, progress=not args.quiet)
    if is_leader() and not args.quiet:
        say(f"wrote {path}")
    return 0
