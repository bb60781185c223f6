"""Scores the panorama denoiser on a folder of clean 360° photos.

Each photo is reduced to 2048x1024 by area averaging, gets unclipped Gaussian noise, and is denoised
and clipped. The score is the mean WS-PSNR, in dB.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean

from .options import add_run_arguments, non_negative

EXAMPLES = """\
oslo-ext evaluate panorama photos/
oslo-ext evaluate panorama photos/ --sigma 30 --estimate --weights run/sphere_drunet.safetensors
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", type=Path, help="a folder of clean equirectangular photos")
    parser.add_argument(
        "--sigma",
        type=non_negative,
        nargs="+",
        default=[10, 30, 50],
        help="noise levels, on the 0 to 255 scale (default: 10 30 50)",
    )
    parser.add_argument("--estimate", action="store_true", help="do not tell the denoiser sigma")
    parser.add_argument("--weights", type=Path, help="a weight file (default: the shipped one)")
    add_run_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from ..jobs.panorama import denoise_panorama
    from ..models.drunet import SphereDRUNet
    from ..training.panorama_photos import list_photos, read_panorama
    from ..training.panorama_scores import SCORE_WIDTH, panorama_score

    paths = list_photos(args.photos)
    model = SphereDRUNet.load(args.weights) if args.weights else None
    denoise = partial(denoise_panorama, model=model, device=args.device)
    rows = {}
    for seed, path in enumerate(tqdm(paths, leave=False, disable=args.quiet or None)):
        clean = read_panorama(path, SCORE_WIDTH)
        rows[path.name] = [
            panorama_score(
                clean, sigma, seed, partial(denoise, sigma=None if args.estimate else sigma / 255)
            )
            for sigma in args.sigma
        ]
    rows["mean"] = [fmean(column) for column in zip(*rows.values(), strict=True)]
    width = max(map(len, ["WS-PSNR at sigma", *rows]))
    print("WS-PSNR at sigma".ljust(width), *(f"{sigma:6g}" for sigma in args.sigma))
    for name, scores in rows.items():
        print(name.ljust(width), *(f"{score:6.2f}" for score in scores))
    return 0
