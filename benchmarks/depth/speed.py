"""Times denoise_depth, its two networks alone, and a plain convolution for the machine's rate.

GFLOP/s counts the multiplications and additions of the networks' layers, without any padding.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np
import torch
from timing import race

from oslo_ext import PCNN, denoise_depth, estimate_depth_noise
from oslo_ext.data.town_square import depth_scene


def noisy_depth(height: int, width: int) -> np.ndarray:
    """With noise as wide as a stereo camera's, so that the job works at all three scales."""
    clean = depth_scene(height, width).clip(0, 60_000)
    white = np.random.default_rng(0).normal(0, 1, clean.shape)
    noise = cv2.GaussianBlur(white, (0, 0), 3)
    return (clean + noise * (20 / noise.std()) * (clean > 0)).astype(np.uint16)


def gpu_rows(device: torch.device | str, shrink: int = 1) -> Iterator[dict[str, object]]:
    """From a host array to a host array, with no options, beside OpenCV's filter on the CPU."""
    for width, height in (640, 480), (1280, 720):
        frame = noisy_depth(height // shrink, width // shrink)
        rivals = {
            "ours": partial(denoise_depth, frame, device=device),
            "ours, one estimate": partial(
                denoise_depth, frame, estimate_depth_noise(frame, device=device), device=device
            ),
            "opencv": partial(cv2.bilateralFilter, frame.astype(np.float32), 17, 60, 4),
        }
        for work in list(rivals.values())[:2] * 3:  # past the capture of its graphs
            work()
        yield {"case": f"denoise_depth, {width}x{height}", "ms": race(rivals, device, burst_ms=50)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", default="640x480", metavar="WIDTHxHEIGHT")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    width, height = map(int, args.size.split("x"))
    frame = noisy_depth(height, width)
    model = PCNN.for_sensors().to(args.device)
    noisy = torch.randn(1, 1, height, width, device=args.device)
    estimate = noisy / 4

    def networks() -> None:
        model.first.correct(estimate, noisy)
        model.second.correct(estimate, noisy)

    plain = torch.nn.Conv2d(128, 128, 3, padding=1, device=args.device)
    plain = plain.to(memory_format=torch.channels_last)
    image = torch.randn(1, 128, 128, 128, device=args.device).permute(0, 3, 1, 2)
    rivals = {
        "job": partial(denoise_depth, frame, device=args.device),
        "networks": networks,
        "plain": partial(plain, image),
    }
    times = race(rivals, args.device, args.rounds, burst_ms=200)

    weights = sum(one.numel() for one in model.parameters() if one.dim() == 4)
    ours = 2e-6 * weights * width * height / times["networks"]
    best = 2e-6 * plain.weight.numel() * 128 * 128 / times["plain"]
    print(f"{args.size} on {args.device}, {torch.get_num_threads()} threads")
    print(f"denoise_depth, noise estimated  {times['job']:8.1f} ms")
    share = times["networks"] / times["job"]
    print(f"the two networks, at one scale  {times['networks']:8.1f} ms, {share:.0%} of that")
    print(f"their rate                      {ours:8.1f} GFLOP/s, {ours / best:.0%} of")
    print(f"a 3x3, 128-channel convolution  {best:8.1f} GFLOP/s")


if __name__ == "__main__":
    main()
