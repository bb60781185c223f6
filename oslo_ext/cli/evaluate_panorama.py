"""Scores the panorama denoiser on a folder of clean 360° photos, or of noisy and clean pairs.

A clean photo is reduced to 2048x1024 by area averaging, gets unclipped Gaussian noise, and is
denoised and clipped. The score is the mean WS-PSNR, in dB.

Pairs are named NAME_noisy and NAME_clean, or NAME_real and NAME_mean. The noisy one is denoised as
it is, at any size or shape, and its noise is measured unless --sigma is given.

--tables compares denoising on the sphere, on the equirectangular (ERP) image and on a cubemap, as
the SphereDRUNet paper's Tables 1 and 2 do, in WS-PSNR and S-PSNR and in two protocols:

  paper    noise is added at high resolution; each method is scored on its own resampled grid
  matched  all methods get one noisy ERP image, and are scored on its grid
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean

from .console import say
from .options import add_run_arguments, non_negative

EXAMPLES = """\
oslo-ext evaluate panorama photos/
oslo-ext evaluate panorama pairs/
oslo-ext evaluate panorama photos/ --sigma 30 --estimate --weights run/sphere_drunet.safetensors
oslo-ext evaluate panorama photos/ --tables --planar-weights erp.safetensors --crops crops/
"""

_SIGMAS = (10, 30, 50)
_TABLE_OPTIONS = ("planar_weights", "width", "crops", "overwrite")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", type=Path, help="a folder of clean panoramas, or of pairs")
    parser.add_argument(
        "--sigma",
        type=non_negative,
        nargs="+",
        help="noise levels, on the 0 to 255 scale (default: 10 30 50; --tables adds 20 and 40)",
    )
    parser.add_argument("--estimate", action="store_true", help="do not tell the denoiser sigma")
    parser.add_argument("--weights", type=Path, help="a weight file (default: the shipped one)")
    add_run_arguments(parser)
    add = parser.add_argument_group("the paper's tables").add_argument
    add("--tables", action="store_true", help="compare the sphere, ERP and a cubemap")
    add(
        "--planar-weights",
        type=Path,
        metavar="FILE",
        help="the network for ERP and the cubemap (default: the sphere's)",
    )
    add("--width", type=int, help="wider photos are first reduced to this (default: 3072)")
    add("--crops", type=Path, metavar="DIR", help="write each photo's zoomed Mollweide crops here")
    add("--overwrite", action="store_true", default=None, help="replace crops that exist")


def run(args: argparse.Namespace) -> int:
    if args.tables:
        if args.estimate:
            raise ValueError("--tables tells every network sigma: leave out --estimate")
        _print_tables(args)
    elif given := [name for name in _TABLE_OPTIONS if getattr(args, name) is not None]:
        raise ValueError(f"--{given[0].replace('_', '-')} needs --tables")
    else:
        _print_scores(args)
    return 0


def _print_tables(args: argparse.Namespace) -> None:
    from ..data.photos import list_photos
    from ..evaluation.protocols import SIGMAS, compare
    from ..evaluation.protocols.crops import CropFiles
    from ..evaluation.protocols.methods import Networks
    from ..evaluation.protocols.sizes import DEFAULT_WIDTH
    from ..evaluation.protocols.tables import format_tables
    from ..models.planar import load_denoiser

    photos = list_photos(args.photos)
    crops = CropFiles(args.crops, photos, bool(args.overwrite)) if args.crops else None
    sphere = load_denoiser(args.weights or "compact")
    planar = load_denoiser(args.planar_weights) if args.planar_weights else sphere
    comparison = compare(
        photos,
        Networks({"sphere": sphere}, {"ERP": planar}),
        args.sigma or SIGMAS,
        width=DEFAULT_WIDTH if args.width is None else args.width,
        device=args.device,
        on_crops=crops,
        progress=not args.quiet,
    )
    own = "the sphere's own weights, run on a plane (--planar-weights gives them others)"
    say(f"sphere: {args.weights or 'the shipped weights'}")
    say(f"ERP and cubemap: {args.planar_weights or own}")
    say(format_tables(comparison))
    if crops:
        say(f"\n{crops.legend(comparison.rows, comparison.sigmas)}")


def _print_scores(args: argparse.Namespace) -> None:
    from ..data.photos import list_photos
    from ..evaluation.panorama_scores import score_photos
    from ..evaluation.photo_pairs import find_pairs, score_pairs
    from ..jobs.panorama import denoise_panorama
    from ..models.planar import load_denoiser

    paths = list_photos(args.photos)
    model = load_denoiser(args.weights) if args.weights else None
    denoise = partial(denoise_panorama, model=model, device=args.device)
    if pairs := find_pairs(paths):
        told = [None] if args.estimate or not args.sigma else args.sigma
        rows = score_pairs(pairs, told, partial(denoise, report=lambda _: None), not args.quiet)
        title, heads = "WS-PSNR", ["input", *("result" if s is None else f"{s:g}" for s in told)]
    else:
        sigmas = args.sigma or _SIGMAS
        rows = score_photos(paths, sigmas, denoise, estimate=args.estimate, progress=not args.quiet)
        title, heads = "WS-PSNR at sigma", [f"{sigma:g}" for sigma in sigmas]
    rows["mean"] = [fmean(column) for column in zip(*rows.values(), strict=True)]
    width = max(map(len, [title, *rows]))
    say(title.ljust(width) + "".join(f" {head:>6}" for head in heads))
    for name, scores in rows.items():
        say(name.ljust(width) + "".join(f" {score:6.2f}" for score in scores))
