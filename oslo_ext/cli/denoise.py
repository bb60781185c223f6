"""Denoise 360° photos and HEALPix sky maps, and keep everything else that their files hold.

Reads JPEG, PNG, TIFF, WebP, Radiance, OpenEXR, PPM, PFM and .npy photos, equirectangular and of up
to 16384x8192 pixels, and FITS sky maps. The output's extension chooses its format.
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..geometry.view import View
from ..jobs.outcome import Outcome
from .batch import Item, add_file_arguments, run_batch
from .options import job_options, non_negative
from .sky_map import SkyMap
from .tasks import Task

EXAMPLES = """\
oslo-ext denoise photo.jpg -o clean.jpg --preview
oslo-ext denoise night.tif -o clean.tif --sigma 15
oslo-ext denoise strip.png -o clean.png --fov 360x90
oslo-ext denoise holiday/ -o clean/ --skip-existing
oslo-ext denoise sky.fits.gz -o clean.fits.gz --columns I_STOKES
torchrun --nproc-per-node 4 -m oslo_ext denoise holiday/ -o clean/
"""


def _field_of_view(text: str) -> View:
    if parts := re.fullmatch(r"(\d+\.?\d*)[xX](\d+\.?\d*)([-+]\d+\.?\d*)?", text):
        across, tall, middle = map(float, parts.groups("0"))
        if 0 < across <= 360 and tall > 0 and abs(middle) + tall / 2 <= 90:
            return View(-across / 2, across / 2, middle - tall / 2, middle + tall / 2)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a part of the sphere: give degrees, as in 360x180, 200x60 or 360x120+30"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    add = parser.add_argument
    add(
        "--sigma",
        type=non_negative,
        help="the noise's standard deviation: on a scale of 0 to 255 for a photo of any bit depth, "
        "in its own units for a sky map (default: measured)",
    )
    add("--strength", type=non_negative, default=1.0, help="scales the effect (default: 1)")
    add(
        "--fov",
        type=_field_of_view,
        metavar="WxH[+UP]",
        help="the degrees that a photo covers, and how far its middle is above the horizon "
        "(default: from its GPano tags, or the whole sphere if it is 2:1)",
    )
    add("--stereo", action="store_true", help="a photo holds two eyes' views, one over the other")
    add(
        "--columns",
        type=lambda text: [name.strip() for name in text.split(",")],
        default=[],
        metavar="A,B",
        help="a sky map's columns to denoise (default: those named as signal, or the only one)",
    )
    add(
        "--weights",
        metavar="SOURCE",
        help="`compact`, `large`, a weight file, or `drunet` for the published DRUNet "
        "(default: large on a GPU, else compact)",
    )


class _Photo:
    def __init__(self, task: Task, args: argparse.Namespace) -> None:
        from ..files.gpano import view_of
        from ..files.photo import is_linear, output_dtype, read_photo

        if args.sigma is not None and args.sigma > 255:
            raise ValueError(
                f"--sigma {args.sigma:g} is off the scale: 255 is white at any bit depth"
            )
        self.args, self.file = args, read_photo(task.source)
        if args.stereo and len(self.file.pixels) % 2:
            raise ValueError("its height is odd, so it cannot be two eyes, one over the other")
        self.view = args.fov or view_of(self.file, stereo=args.stereo)
        self.linear = is_linear(self.file)
        output_dtype(self.file, task.target)

    def denoise(self, model: Any, device: Any) -> dict[str, Outcome]:
        import numpy as np

        from ..jobs.panorama import denoise_panorama

        unit = self.file.white / 255
        sigma = None if self.args.sigma is None else self.args.sigma * unit
        options = job_options(self.args, model, device)
        options |= {"view": self.view, "linear": self.linear}
        names = ["upper eye", "lower eye"] if self.args.stereo else [""]
        told: list[Outcome] = []
        eyes = [
            denoise_panorama(eye, sigma, report=told.append, **options)
            for eye in np.split(self.file.pixels, len(names))
        ]
        self.result = np.concatenate(eyes) if self.args.stereo else eyes[0]
        return {
            name: replace(outcome, sigma=outcome.sigma / unit)
            for name, outcome in zip(names, told, strict=True)
        }

    def picture(self) -> Any:
        from ..jobs.panorama.linear_light import compressed, typical_light
        from .preview import compare_photos

        before, after = self.file.pixels, self.result
        if self.linear:
            typical = typical_light(before)
            before, after = compressed(before, typical), compressed(after, typical)
        return compare_photos(before, after, self.file.white)

    def write(self, path: Path) -> list[str]:
        from ..files.photo import write_photo

        return write_photo(path, self.result, self.file)


def run(args: argparse.Namespace) -> int:
    from ..files.formats import SKY_MAP_SUFFIXES, SUFFIXES, is_sky_map

    def open_item(task: Task, args: argparse.Namespace) -> Item:
        return SkyMap(task, args) if is_sky_map(task.source) else _Photo(task, args)

    def load_model(device: Any) -> Any:
        if args.weights:
            from ..models.planar import load_denoiser

            return load_denoiser(args.weights)
        from ..models.drunet import SphereDRUNet

        return SphereDRUNet.default_for(device)

    return run_batch(args, SUFFIXES + SKY_MAP_SUFFIXES, open_item, load_model)
