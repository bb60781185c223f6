"""Denoise depth maps, and write them back in the same type and units.

Reads 8- and 16-bit PNG, TIFF, PGM, PFM, .npy and OpenEXR. Zero, negative, NaN and infinite values
are holes, and so is 65535 in 16 bits: they stay as they are, and never pull on their neighbours.
"""

import argparse
from pathlib import Path
from typing import Any

from ..jobs.outcome import Outcome
from .batch import add_file_arguments, run_batch
from .options import non_negative
from .tasks import Task

EXAMPLES = """\
oslo-ext depth frame.png -o smooth.png --preview compare.png
oslo-ext depth disparity.pfm -o clean.pfm --sigma 0.5
oslo-ext depth frames/ -o clean/ --remove-outliers --fill-holes
oslo-ext depth frame.png -o smooth.tif --float --strength 1.5
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    add = parser.add_argument
    add("--sigma", type=non_negative, help="the noise in the file's own units (default: measured)")
    add("--strength", type=non_negative, default=1, help="multiplies the noise (default: 1)")
    add("--remove-outliers", action="store_true", help="turn flying pixels and speckles into holes")
    add("--float", action="store_true", help="write float32, which rounding does not terrace")
    add("--fill-holes", action="store_true", help="fill small holes, from one side of an edge")
    add("--weights", metavar="FILE", help="from `oslo-ext train depth` (default: the shipped ones)")


class _DepthMap:
    def __init__(self, task: Task, args: argparse.Namespace) -> None:
        from ..files.depth import check_depth_output, read_depth
        from ..jobs.depth.holes import default_valid

        self.args, self.file = args, read_depth(task.source)
        if args.float:
            self.file = self.file.as_float(holes=~default_valid(self.file.values))
        check_depth_output(self.file, task.target)

    def denoise(self, model: Any, device: Any) -> dict[str, Outcome]:
        from ..jobs.depth import denoise_depth

        outcomes: list[Outcome] = []
        self.result = denoise_depth(
            self.file.values,
            self.args.sigma,
            strength=self.args.strength,
            remove_outliers=self.args.remove_outliers,
            fill_holes=self.args.fill_holes,
            model=model,
            device=device,
            report=outcomes.append,
        )
        return {"": outcomes[0]}

    def picture(self) -> Any:
        import numpy as np

        from ..jobs.depth.holes import default_valid
        from .preview import compare_depths

        maps = self.file.values, self.result
        return compare_depths(*(np.where(default_valid(one), one, 0) for one in maps))

    def write(self, path: Path) -> list[str]:
        from ..files.depth import write_depth

        return write_depth(path, self.result, self.file)


def run(args: argparse.Namespace) -> int:
    from ..files.depth import SUFFIXES

    def load_model(device: Any) -> Any:
        from ..models.pcnn import PCNN

        return PCNN.load(args.weights) if args.weights else None

    return run_batch(args, SUFFIXES, _DepthMap, load_model)
