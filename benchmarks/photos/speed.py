"""Times denoise_panorama on 8-bit photos, host to host, and reports the process's peak memory.

Each width runs in a process of its own. --cbm3d also times bm3d_rgb, once, at 2048x1024.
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


def noisy_photo(width: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    scene = cv2.resize(rng.uniform(40, 215, (64, 128, 3)), (512, 256))
    tile = (scene + rng.normal(0, SIGMA, scene.shape)).clip(0, 255).astype(np.uint8)
    return np.tile(tile, (-(-width // 512),) * 2 + (1,))[: width // 2, :width]


def measure(width: int, args: argparse.Namespace) -> tuple[list[float], float]:
    """Each call's seconds, and the peak resident memory in GB."""
    from oslo_ext import SphereDRUNet, denoise_panorama
    from oslo_ext.jobs.devices import pick_device

    photo, device = noisy_photo(width), pick_device(args.device)
    model = SphereDRUNet.load(args.weights).to(device) if args.weights else None
    times = []
    for _ in range(1 + args.repeats):
        start = time.perf_counter()
        denoise_panorama(photo, SIGMA, model=model, device=device, oversampling=args.oversampling)
        times.append(time.perf_counter() - start)
    return times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[2048, 4096, 8192, 16384])
    parser.add_argument("--repeats", type=int, default=1, help="calls after the first")
    parser.add_argument("--oversampling", type=float, default=1)
    parser.add_argument("--device")
    parser.add_argument("--weights")
    parser.add_argument("--cbm3d", action="store_true")
    args = parser.parse_args()
    print(f"{'photo':>11} {'first s':>8} {'later s':>8} {'ns/pixel':>9} {'peak GB':>8}")
    seconds = {}
    for width in args.widths:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            (first, *later), memory = process.submit(measure, width, args).result()
        seconds[width] = statistics.median(later or [first])
        size, warm = f"{width}x{width // 2}", f"{seconds[width]:.3f}" if later else "-"
        each = seconds[width] * 2e9 / width**2
        print(f"{size:>11} {first:8.3f} {warm:>8} {each:9.1f} {memory:8.2f}", flush=True)
    if args.cbm3d:
        import bm3d

        photo, start = noisy_photo(2048) / 255, time.perf_counter()
        bm3d.bm3d_rgb(photo, SIGMA / 255)
        theirs = time.perf_counter() - start
        ratio = f", {theirs / seconds[2048]:.0f} times ours" if 2048 in seconds else ""
        print(f"CBM3D at 2048x1024: {theirs:.1f} s{ratio}")


if __name__ == "__main__":
    main()
