"""Generate a panorama and a depth map, add noise, denoise them, and picture the results."""

import argparse
import time
from pathlib import Path
from typing import Any

from ..atomic import check_folder, check_free
from .console import say
from .options import add_run_arguments, non_negative

EXAMPLES = """\
oslo-ext demo
oslo-ext demo --sigma 50 -o strong/
"""
_DEPTH_SIGMA_MM = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="FOLDER", help="default: a new oslo-ext-demo folder")
    add(
        "--sigma",
        type=non_negative,
        default=30,
        help="the panorama's noise, 0 to 255 (default: 30)",
    )
    add("--width", type=int, default=1024, help="of the panorama, in pixels (default: 1024)")
    add("--overwrite", action="store_true", help="replace pictures that exist")
    add_run_arguments(parser)


def _panorama(args: argparse.Namespace, device: Any) -> tuple[str, Any]:
    import numpy as np

    from ..data.town_square import panorama_scene
    from ..jobs.panorama import denoise_panorama
    from ..metrics import ws_psnr
    from .preview import compare_photos

    clean, sigma = panorama_scene(args.width // 2), args.sigma / 255
    noisy = clean + sigma * np.random.default_rng(0).standard_normal(clean.shape, np.float32)
    start = time.perf_counter()
    denoised = denoise_panorama(noisy, sigma, device=device).clip(0, 1)
    seconds = time.perf_counter() - start
    before, after = (ws_psnr(image, clean, peak=1.0) for image in (noisy, denoised))
    return (
        f"panorama, {clean.shape[1]}x{clean.shape[0]}, sigma {args.sigma:g}: "
        f"WS-PSNR {before:.2f} dB before, {after:.2f} dB after ({seconds:.1f} s on {device})"
    ), compare_photos(noisy, denoised, white=1)


def _depth(args: argparse.Namespace, device: Any) -> tuple[str, Any]:
    import numpy as np

    from ..data.town_square import depth_scene
    from ..jobs.depth import denoise_depth
    from .preview import compare_depths

    clean = depth_scene(args.width * 15 // 32, args.width * 5 // 8)
    valid = clean > 0
    noise = _DEPTH_SIGMA_MM * np.random.default_rng(0).standard_normal(clean.shape, np.float32)
    noisy = clean + noise * valid
    start = time.perf_counter()
    denoised = denoise_depth(noisy, _DEPTH_SIGMA_MM, device=device)
    seconds = time.perf_counter() - start
    before, after = (np.sqrt(np.mean((depth - clean)[valid] ** 2)) for depth in (noisy, denoised))
    return (
        f"depth map, {clean.shape[1]}x{clean.shape[0]}, sigma {_DEPTH_SIGMA_MM} mm: "
        f"RMS error {before:.1f} mm before, {after:.1f} mm after ({seconds:.1f} s on {device})"
    ), compare_depths(noisy, denoised)


def _new_folder() -> Path:
    folder, number = Path("oslo-ext-demo"), 1
    while folder.exists():
        number += 1
        folder = Path(f"oslo-ext-demo-{number}")
    return folder


def run(args: argparse.Namespace) -> int:
    if not 64 <= args.width <= 4096:
        raise ValueError(f"--width must be 64 to 4096, not {args.width}")
    folder = args.output or _new_folder()
    scenes = {folder / "panorama.png": _panorama, folder / "depth.png": _depth}
    check_folder(folder, create=True)
    for path in scenes:
        check_free(path, args.overwrite)

    from ..jobs.devices import pick_device
    from .preview import write_preview

    device = pick_device(args.device)
    for path, scene in scenes.items():
        result, picture = scene(args, device)
        folder.mkdir(parents=True, exist_ok=True)
        write_preview(path, picture)
        if not args.quiet:
            say(f"{result}\n  before and after: {path}")
    return 0
