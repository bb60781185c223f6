"""Trains a PCNN on a folder of clean depth or disparity maps, and on generated scenes.

The first network trains alone, and then the second behind it. The output folder gets a log and a
checkpoint for each, and at the end the weights, pcnn.safetensors. The same command resumes a run
that was stopped.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from .console import say
from .options import add_run_arguments

EXAMPLES = """\
oslo-ext train depth maps/ -o run/ --seconds 180
oslo-ext train depth maps/ -o run/ --layers 3 5 --steps 50000
oslo-ext depth frame.png -o smooth.png --weights run/pcnn.safetensors
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("maps", type=Path, help="a folder of clean depth maps; the largest is kept for validation")
    add("-o", "--output", type=Path, required=True, help="the run's folder")
    add(
        "--layers",
        type=int,
        nargs=2,
        default=(5, 5),
        metavar=("FIRST", "SECOND"),
        help="of the two networks, 3 or more (default: 5 5)",
    )
    add("--no-bilateral", action="store_true", help="leave out the filter between the networks")
    add(
        "--start-from",
        type=Path,
        metavar="FILE",
        help="weights to train further; they settle the layers and the filter",
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, help="updates in both stages (default: 50000)")
    length.add_argument("--seconds", type=float, help="time to train for; it drives the schedule")
    add("--learning-rate", type=float, help="the highest (default: 0.0015)")
    add("--batch", type=int, default=24, help="patches to an update (default: 24)")
    add("--patch", type=int, default=96, help="the side of a patch (default: 96)")
    add("--seed", type=int, default=0)
    add_run_arguments(parser)


def run(args: argparse.Namespace) -> int:
    import torch

    from ..data.depth.maps import read_clean_maps
    from ..jobs.devices import pick_device
    from ..models.pcnn import PCNN
    from ..training import depth
    from ..training.loop import is_leader

    given = {name: getattr(args, name) for name in ("steps", "seconds", "learning_rate")}
    recipe = replace(depth.RECIPE, **{name: x for name, x in given.items() if x is not None})
    torch.manual_seed(args.seed)
    torch.backends.cudnn.benchmark = True
    first, second = args.layers
    model = (
        PCNN.load(args.start_from)
        if args.start_from
        else PCNN(first, second, not args.no_bilateral)
    )
    trainer = depth.DepthTrainer(
        read_clean_maps(args.maps),
        pick_device(args.device),
        batch_size=args.batch,
        patch_size=args.patch,
        seed=args.seed,
        start=Path(args.start_from).name if args.start_from else None,
        progress=not args.quiet,
    )
    model = depth.train_pcnn(trainer, model, recipe, args.output)
    if is_leader():
        model.save(weights := args.output / "pcnn.safetensors")
        if not args.quiet:
            say(f"wrote {weights}")
    return 0
