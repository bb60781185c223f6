"""How much of an HDR photo's light is left after noise without bias is added and removed.

python benchmarks photos/hdr_light photo.hdr photo.exr
"""

import sys

import cv2
import numpy as np

from oslo_ext import denoise_panorama
from oslo_ext.files.photo import read_photo


def regions(light: np.ndarray) -> np.ndarray:
    return cv2.resize(light.sum(2, dtype=float), (8, 4), interpolation=cv2.INTER_AREA)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        clean = read_photo(path).pixels.astype(np.float32).clip(0)
        for samples in (1, 4, 16):
            noise = np.random.default_rng(samples).gamma(samples, 1 / samples, clean.shape)
            denoised = denoise_panorama(clean * noise.astype(np.float32), linear=True)
            before, after = regions(clean), regions(denoised)
            print(
                f"{path}, {samples} samples: {after.sum() / before.sum():.1%} of the light, "
                f"{(after / before).min():.1%} to {(after / before).max():.1%} in 8x4 regions"
            )
