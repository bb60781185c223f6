"""Plug-and-play: restores a panorama that lacks half its pixels, with the denoiser as the prior.

python examples/inpaint_panorama.py [photo]
"""

import sys

import numpy as np
import torch
from PIL import Image

from oslo_ext import SphereDRUNet
from oslo_ext.data.town_square import panorama_scene
from oslo_ext.functional import equirectangular_to_healpix, sphere_conv2d
from oslo_ext.metrics import ws_psnr

NSIDE = 128
torch.manual_seed(0)
torch.set_grad_enabled(False)

if len(sys.argv) > 1:
    photo = np.asarray(Image.open(sys.argv[1]).convert("RGB"), np.float32) / 255
else:
    photo = panorama_scene(4 * NSIDE)
clean = equirectangular_to_healpix(torch.from_numpy(photo).permute(2, 0, 1), NSIDE)
known = torch.rand(clean.shape[1]) < 0.5

# Plain interpolation: each missing pixel becomes the mean of those that share a side with it.
sides = torch.tensor([[[[0, 1, 0], [1, 0, 1], [0, 1, 0]]]]) / 4
interpolated = clean.where(known, 0.5)
for _ in range(50):
    interpolated = clean.where(known, sphere_conv2d(interpolated[:, None], sides)[:, 0])

# Half-quadratic splitting. The known pixels are exact, so the data step just puts them back.
denoiser, restored = SphereDRUNet.pretrained(), interpolated
for sigma in np.geomspace(40, 4, 24) / 255:
    restored = clean.where(known, denoiser(restored, float(sigma)))

for name, result in ("interpolation", interpolated), ("plug-and-play", restored):
    print(f"{name}: WS-PSNR {ws_psnr(result.numpy(), clean.numpy(), order='nested'):.2f} dB")
