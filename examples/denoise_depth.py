"""Denoises a depth camera's frame: python examples/denoise_depth.py [FRAME.png OUT.png]

With no arguments it makes a frame up: a floor and a box, with noise that grows with distance.
"""

import sys

import cv2
import numpy as np

from oslo_ext import denoise_depth

if len(sys.argv) == 3:
    frame = cv2.imread(sys.argv[1], cv2.IMREAD_UNCHANGED)
    cv2.imwrite(sys.argv[2], denoise_depth(frame, fill_holes=True))
else:
    y, x = np.indices((240, 320))
    truth = np.where((abs(x - 160) < 50) & (abs(y - 130) < 60), 1100, 1.2e6 / (y + 300))
    random = np.random.default_rng(0)
    frame = random.normal(truth, 3e-6 * truth**2).round().astype(np.uint16)  # millimetres
    frame[random.random(frame.shape) < 0.05] = 0  # holes

    smooth = denoise_depth(frame)  # measures the noise, and leaves the holes alone
    for name, depth in (("before", frame), ("after", smooth)):
        print(f"RMS error {name}: {np.sqrt(np.mean((depth - truth)[frame > 0] ** 2)):.1f} mm")
