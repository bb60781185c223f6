"""Draws before_and_after.jpg, beside this file: a generated scene through a simulated camera."""

from pathlib import Path

import cv2
import numpy as np
import torch

from oslo_ext import denoise_panorama
from oslo_ext.data.camera import photograph
from oslo_ext.data.draws import Draws
from oslo_ext.data.town_square import panorama_scene
from oslo_ext.metrics import ws_psnr

scene = torch.from_numpy(panorama_scene(512)).permute(2, 0, 1)
shot = photograph(scene, 16 / 255, Draws([0], scene.device))
clean, noisy = ((255 * image).round().byte().permute(1, 2, 0).numpy() for image in (scene, shot))

panels = []
for name, image in ("before", noisy), ("after", denoise_panorama(noisy)):
    panel = image[190:340, 400:620].repeat(2, 0).repeat(2, 1)
    caption = np.full((26, panel.shape[1], 3), 255, np.uint8)
    text = f"{name}: {ws_psnr(image, clean):.1f} dB"
    cv2.putText(caption, text, (4, 19), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (0, 0, 0), 1, cv2.LINE_AA)
    panels.append(
        np.pad(np.vstack([panel, caption]), [(0, 0), (3, 3), (0, 0)], constant_values=255)
    )
options = [cv2.IMWRITE_JPEG_QUALITY, 92]
cv2.imwrite(
    str(Path(__file__).with_name("before_and_after.jpg")), np.hstack(panels)[..., ::-1], options
)
