"""Measures what the panorama denoiser does to fine texture, on 2:1 mosaics of flat photos' middles.

clean   each mosaic against itself, with no options
camera  the gain on camera noise at 28, 34 and 40 dB with no options, beside the best of any sigma
white   the least gain on white noise at 8 and 16 bits, with sigma given or not
"""

import argparse
import warnings
from functools import partial
from itertools import product

import numpy as np
from photos.camera_noise import CAMERAS, at_psnr

from oslo_ext import denoise_panorama
from oslo_ext.data.draws import with_noise
from oslo_ext.data.photos import list_photos
from oslo_ext.files.photo import read_photo
from oslo_ext.jobs.panorama import estimate_sigma
from oslo_ext.metrics import ws_psnr


def mosaics(folder: str, side: int) -> list[np.ndarray]:
    squares = []
    for pixels in (read_photo(path).pixels for path in list_photos(folder)):
        top, left = ((size - side) // 2 for size in pixels.shape[:2])
        squares.append(pixels[top : top + side, left : left + side])
    eights = np.resize(squares, (max(len(squares) // 8, 1), 2, 4, side, side, 3))
    return list(eights.swapaxes(2, 3).reshape(-1, 2 * side, 4 * side, 3))


def gain(noisy: np.ndarray, truth: np.ndarray, sigma: float | None) -> float:
    before, after = ws_psnr(noisy, truth), ws_psnr(denoise_panorama(noisy, sigma), truth)
    return 0 if after == before else after - before


def clean(photos: list[np.ndarray], args: argparse.Namespace) -> None:
    print("against themselves:", *(f"{ws_psnr(denoise_panorama(x), x):.1f}" for x in photos), "dB")


def camera(photos: list[np.ndarray], args: argparse.Namespace) -> None:
    """Saved without loss, since on such textures JPEG alone scores under 34 dB."""
    for name, target, photo in product(list(CAMERAS)[: args.cameras], (28, 34, 40), photos):
        noisy = at_psnr(partial(CAMERAS[name], quality=None), photo, target, 0)
        sigma, gains = estimate_sigma(noisy), {0: gain(noisy, photo, None)}
        while wanted := {max(gains, key=gains.__getitem__) + step for step in (-1, 1)} - {*gains}:
            gains |= {step: gain(noisy, photo, max(sigma, 1) * 1.5**step) for step in wanted}
        print(
            f"{name.rpartition(',')[0]}, {ws_psnr(noisy, photo):.1f} dB: sigma {sigma:.1f} "
            f"gains {gains[0]:.2f} dB, the best {max(0, *gains.values()):.2f}",
            flush=True,
        )


def white(photos: list[np.ndarray], args: argparse.Namespace) -> None:
    for sigma in args.sigma:
        gains = []
        for photo, (dtype, unit) in product(photos, [(np.uint8, 1), (np.uint16, 257)]):
            truth = photo.astype(dtype) * dtype(unit)
            noisy = with_noise(truth, sigma * unit, 0).round().clip(0, 255 * unit).astype(dtype)
            gains.append([gain(noisy, truth, told) for told in (sigma * unit, None)])
        given, measured = np.min(gains, 0)
        print(f"sigma {sigma:g}: given {given:+.3f} dB, measured {measured:+.3f} dB", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (clean, camera, white)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", help="a folder of 8-bit colour photos")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--side", type=int, default=256, help="of each photo's square")
    parser.add_argument("--cameras", type=int, default=1, help="how many of camera_noise.py's")
    parser.add_argument("--sigma", type=float, nargs="+", default=[0.1, 0.3, 1, 3, 50])
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "the data is unchanged")
    for name in args.parts:
        parts[name](mosaics(args.photos, args.side), args)
