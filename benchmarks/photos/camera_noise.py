"""Cameras to test with. They share no code with the one in training: OpenCV demosaics, and a real
codec compresses. Each takes a uint8 photo and a gain, and returns the decoded JPEG."""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np

from oslo_ext.metrics import ws_psnr

Camera = Callable[[np.ndarray, float, int], np.ndarray]

_CODES = np.arange(256) / 255
_TO_LINEAR = np.where(_CODES > 0.04045, ((_CODES + 0.055) / 1.055) ** 2.4, _CODES / 12.92)
_WHITE_BALANCE = np.float32([2.0, 1.0, 1.6])


def photograph(
    clean: np.ndarray,
    gain: float,
    seed: int,
    *,
    demosaic: int | None,
    read: float,
    blur: float,
    quality: int | None,
) -> np.ndarray:
    """Shot and read noise. Only the noise is blurred, so that `clean` stays the truth."""
    linear = _TO_LINEAR.astype(np.float32)[clean]
    noise = np.random.default_rng(seed).standard_normal(clean.shape, np.float32)
    if demosaic is not None:
        mosaic = (noise[..., 0] * 4096 + 32768).astype(np.uint16)
        noise = (cv2.cvtColor(mosaic, demosaic).astype(np.float32) - 32768) / 4096
    if blur:
        noise = cv2.GaussianBlur(noise, None, blur)
    noise *= gain * np.sqrt(_WHITE_BALANCE * (linear + read * _WHITE_BALANCE))
    noisy = (linear + noise).clip(0, 1)
    coded = np.where(noisy > 0.0031308, 1.055 * noisy ** (1 / 2.4) - 0.055, 12.92 * noisy)
    pixels = np.rint(coded * 255).astype(np.uint8)
    if quality is None:
        return pixels
    _, data = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.imdecode(data, cv2.IMREAD_COLOR_RGB)


CAMERAS: dict[str, Camera] = {
    "bilinear demosaic, quality 92": partial(
        photograph, demosaic=cv2.COLOR_BayerBG2RGB, read=0.005, blur=0, quality=92
    ),
    # The rest are outside what training draws.
    "edge-aware demosaic, no read noise, quality 85": partial(
        photograph, demosaic=cv2.COLOR_BayerBG2RGB_EA, read=0, blur=0, quality=85
    ),
    "strong read noise, blur 1.3, quality 95": partial(
        photograph, demosaic=None, read=0.3, blur=1.3, quality=95
    ),
    "no demosaic, quality 45": partial(photograph, demosaic=None, read=0.005, blur=0, quality=45),
}


def at_psnr(camera: Camera, clean: np.ndarray, target: float, seed: int) -> np.ndarray:
    """The camera's photo, with its gain set for about `target` dB of WS-PSNR."""
    gain, strips = 0.05, np.hstack(np.hsplit(clean, 32)[::4])
    for photo in [strips] * 5 + [clean]:
        gain *= 10 ** ((ws_psnr(camera(photo, gain, seed), photo) - target) / 20)
    return camera(clean, gain, seed)
