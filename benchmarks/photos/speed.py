"""Times denoise_panorama on 8-bit photos, host to host, and reports the process's peak memory.

Each size runs in a process of its own. --views adds partial panoramas, and --cbm3d times bm3d_rgb,
once, at 2048x1024.
"""

import argparse
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import cv2
import numpy as np

SIGMA = 30


def noisy_photo(width: int, height: int | None = None) -> np.ndarray:
    rng = np.random.default_rng(0)
    scene = cv2.resize(rng.uniform(40, 215, (64, 128, 3)), (512, 256))
    tile = (scene + rng.normal(0, SIGMA, scene.shape)).clip(0, 255).astype(np.uint8)
    height = height or width // 2
    return np.tile(tile, (-(-height // 256), -(-width // 512), 1))[:height, :width]


def measure(width: int, height: int | None, args: argparse.Namespace) -> tuple[list[float], float]:
    """Each call's seconds, and the peak resident memory in GB. A height makes it a view."""
    from oslo_ext import SphereDRUNet, View, denoise_panorama
    from oslo_ext.jobs.devices import pick_device

    photo, device = noisy_photo(width, height), pick_device(args.device)
    options = {
        "view": View(-20, 20, -20, 20) if height else None,
        "oversampling": args.oversampling,
    }
    model = SphereDRUNet.load(args.weights).to(device) if args.weights else None
    times = []
    for _ in range(1 + args.repeats):
        start = time.perf_counter()
        denoise_panorama(photo, SIGMA, model=model, device=device, **options)
        times.append(time.perf_counter() - start)
    return times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[2048, 4096, 8192, 16384])
    parser.add_argument("--views", nargs="+", default=[], metavar="WxH")
    parser.add_argument("--repeats", type=int, default=1, help="calls after the first")
    parser.add_argument("--oversampling", type=float, default=1)
    parser.add_argument("--device")
    parser.add_argument("--weights")
    parser.add_argument("--cbm3d", action="store_true")
    args = parser.parse_args()
    print(f"{'photo':>11} {'first s':>8} {'later s':>8} {'ns/pixel':>9} {'peak GB':>8}")
    seconds = {}
    views = [tuple(map(int, size.split("x"))) for size in args.views]
    for width, height in [(width, None) for width in args.widths] + views:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            (first, *later), memory = process.submit(measure, width, height, args).result()
        size = f"{width}x{height or width // 2}"
        seconds[size] = statistics.median(later or [first])
        warm = f"{seconds[size]:.3f}" if later else "-"
        each = seconds[size] * 1e9 / width / (height or width // 2)
        print(f"{size:>11} {first:8.3f} {warm:>8} {each:9.1f} {memory:8.2f}", flush=True)
    if args.cbm3d:
        import bm3d

        photo, start = noisy_photo(2048) / 255, time.perf_counter()
        bm3d.bm3d_rgb(photo, SIGMA / 255)
        theirs = time.perf_counter() - start
        ours = seconds.get("2048x1024")
        ratio = f", {theirs / ours:.0f} times ours" if ours else ""
        print(f"CBM3D at 2048x1024: {theirs:.1f} s{ratio}")


if __name__ == "__main__":
    main()
