"""Measures the shipped depth denoiser on what sensors bring: millimetres, holes, steps and slopes.

python benchmarks depth/quality TEST_MAPS
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from oslo_ext import denoise_depth
from oslo_ext.data.depth.maps import read_clean_maps
from oslo_ext.data.draws import with_noise
from oslo_ext.evaluation.depth_scores import psnr

SIGMA, MM_PER_LEVEL, OFFSET_MM = 20, 10, 1500


def rms(error: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(error))))


def print_holes(maps: dict[str, np.ndarray]) -> None:
    print(f"PSNR of the valid pixels at sigma {SIGMA}, as 16-bit millimetres with 20% holes")
    print(f"{'':14}{'no holes':>10}{'scattered':>10}{'no holes':>10}{'in blobs':>10}")
    for seed, (name, clean) in enumerate(maps.items()):
        noisy = with_noise(clean, SIGMA, seed)
        whole = denoise_depth(noisy, SIGMA, np.ones(clean.shape, bool))
        millimetres = (noisy * MM_PER_LEVEL + OFFSET_MM).round().astype(np.uint16)
        field, cells = np.random.default_rng(100 + seed).random(clean.shape), []
        for pattern in (field, cv2.GaussianBlur(field, (0, 0), 3)):
            valid = pattern > np.quantile(pattern, 0.2)
            out = denoise_depth(millimetres * valid, SIGMA * MM_PER_LEVEL).astype(np.float32)
            levels = (out - OFFSET_MM) / MM_PER_LEVEL
            cells += [psnr(result[valid], clean[valid]) for result in (whole, levels)]
        print(f"{name:14}" + "".join(f"{cell:10.2f}" for cell in cells), flush=True)


def print_steps_and_slopes(size: int) -> None:
    y, x = np.indices((size, size)) - size / 2
    side = (x - 0.2) * 0.96 + y * 0.28
    clean, near = np.where(side > 0, 3000.0, 1000.0), abs(side) <= 5
    print("\nA step from 1 m to 3 m, noise estimated: RMS error in mm")
    for sigma in (2, 15, 50):
        out = denoise_depth(with_noise(clean, sigma, 0))
        print(
            f"noise {sigma:2}: {rms((out - clean)[near]):5.2f} within 5 pixels of it, "
            f"{rms((out - clean)[~near]):5.2f} elsewhere; "
            f"{((out > 1150) & (out < 2850)).sum()} pixels between 1.15 and 2.85 m"
        )
    print("\nA plane with noise 1: RMS error")
    for slope in (0, 0.1, 0.3, 1, 3, 10, 30):
        clean = 10_000 + slope * side
        print(f"{slope:4} a pixel: {rms(denoise_depth(with_noise(clean, 1, 0), 1) - clean):.2f}")


def print_hard_cases() -> None:
    (y, x), random = np.indices((240, 320)), np.random.default_rng(0)
    waves = cv2.GaussianBlur(random.normal(size=x.shape), (0, 0), 3)
    patch = (abs(x - 160.5) < 24) & (abs(y - 120.5) < 24)
    relief = np.where(patch, 1000 + 10 * np.sin(0.8 * x) * np.sin(0.8 * y), 2500)
    disparity = 20 + x / 16
    cases = {
        "noise 3 pixels wide": (1500 + 5 * waves / waves.std(), 1500, ...),
        "relief alone at its distance": (with_noise(relief, 1, 0), relief, patch),
        "terraces 16 pixels wide": (np.rint(33000 / np.rint(disparity)), 33000 / disparity, ...),
    }
    print("\nRMS error, before and after")
    for name, (noisy, clean, part) in cases.items():
        before, after = (rms((one - clean)[part]) for one in (noisy, denoise_depth(noisy)))
        print(f"{name:30}{before:7.2f}{after:7.2f}")

    pole, wrong = (abs(x - 250) <= 1) & (abs(y - 120) < 80), x == 160
    depth = with_noise(np.where(pole, 1200, np.where(x < 160, 1000.0, 2000.0)), 3, 0)
    depth[wrong] = random.uniform(1100, 1900, len(x))
    speckles = (x % 40 < 3) & (y % 40 < 3) & (abs(x - 160) > 5)
    depth[speckles] += 300
    wrong = wrong | speckles
    gone = np.isnan(denoise_depth(depth, remove_outliers=True))
    print(
        f"\nOutliers removed: {gone[wrong].mean():.1%} of a flying column and speckles, "
        f"{gone[~wrong].mean():.2%} of good pixels, {gone[pole].mean():.1%} of a pole"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", type=Path, nargs="?", help="clean maps, for the test of holes")
    parser.add_argument("--shrink", type=int, default=1, help="divides the steps' and slopes' size")
    args = parser.parse_args()
    if args.maps:
        print_holes(read_clean_maps(args.maps))
    print_steps_and_slopes(256 // args.shrink)
    print_hard_cases()


if __name__ == "__main__":
    main()
