"""Adds noise to a generated 360° photo, denoises it, and scores both."""

import numpy as np

from oslo_ext import denoise_panorama
from oslo_ext.data.town_square import panorama_scene
from oslo_ext.metrics import ws_psnr

clean = panorama_scene(256)  # (256, 512, 3) RGB in [0, 1]; uint8 and uint16 work too
noisy = clean + np.random.default_rng(0).normal(0, 0.1, clean.shape).astype(np.float32)

denoised = denoise_panorama(noisy)  # measures the noise; pass sigma=0.1 if you know it

print(f"WS-PSNR: {ws_psnr(noisy, clean):.1f} dB before, {ws_psnr(denoised, clean):.1f} dB after")
