"""Measures the panorama denoiser's quality on a folder of clean photos, reduced to 2048x1024.

white    the panorama score, with sigma given and estimated, and with no noise at all
cbm3d    ours less CBM3D's, on three crops of each photo, or with --whole on all of it
camera   camera noise at 28 dB, saved as JPEG, no options, beside tuned non-local means
seams    the error near polar seams, corners and block borders, against the same content elsewhere
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import fmean
from unittest import mock

import cv2
import numpy as np
import torch
from photos.camera_noise import CAMERAS, at_psnr

from oslo_ext import Grid, denoise_panorama
from oslo_ext.data.photos import list_photos, read_panorama
from oslo_ext.evaluation.panorama_scores import SCORE_WIDTH, panorama_score, with_white_noise
from oslo_ext.functional import healpix_to_equirectangular
from oslo_ext.jobs import sphere
from oslo_ext.jobs.blocks import MARGIN, Block
from oslo_ext.jobs.panorama import fitted_nside
from oslo_ext.metrics import ws_psnr
from oslo_ext.models.planar import load_denoiser

Denoise = Callable[..., np.ndarray]
HEIGHT = SCORE_WIDTH // 2
AREAS = np.sin((np.arange(HEIGHT) + 0.5) * np.pi / HEIGHT)[:, None]


def decibels(ratio: float) -> float:
    return 10 * np.log10(ratio)


def errors(result: np.ndarray, clean: np.ndarray) -> np.ndarray:
    return np.square(result.clip(0, 1) - clean).mean(2)


def to_bytes(image: np.ndarray) -> np.ndarray:
    return np.rint(image * 255).astype(np.uint8)


def white(photos: list[np.ndarray], denoise: Denoise, args: argparse.Namespace) -> None:
    for sigma in args.sigma:
        given, estimated = (
            fmean(
                panorama_score(clean, sigma, seed, partial(denoise, sigma=told))
                for seed, clean in enumerate(photos)
            )
            for told in (sigma / 255, None)
        )
        print(f"sigma {sigma:g}: {given:.2f} dB, estimated {estimated:.2f} dB", flush=True)
    harm = [ws_psnr(denoise(photo), photo) for photo in map(to_bytes, photos)]
    print("clean photos against themselves:", *(f"{score:.1f}" for score in harm), "dB")


def cbm3d(photos: list[np.ndarray], denoise: Denoise, args: argparse.Namespace) -> None:
    import bm3d

    # Each crop stands for a third of the sphere's area. Its rim is CBM3D's to read, and not scored.
    rows = [round(np.arccos(z) / np.pi * HEIGHT) for z in (2 / 3, 0, -2 / 3)]
    places = zip(rows, (300, 1000, 1700), strict=True)
    crops = [np.s_[y - 112 : y + 112, x - 160 : x + 160] for y, x in places]
    crops, inner = ([np.s_[:, :]], np.s_[:, :]) if args.whole else (crops, np.s_[20:-20, 20:-20])
    for sigma in args.sigma:
        scores = []
        for seed, clean in enumerate(photos):
            noisy = with_white_noise(clean, sigma, seed)
            ours = denoise(noisy, sigma / 255)
            both = [[ours[c] for c in crops], [bm3d.bm3d_rgb(noisy[c], sigma / 255) for c in crops]]
            weights = AREAS / AREAS.mean() if args.whole else 1
            squares = [
                fmean(
                    (errors(x, clean[c])[inner] * weights).mean()
                    for x, c in zip(xs, crops, strict=True)
                )
                for xs in both
            ]
            scores.append(-decibels(np.array(squares)))
        ours, theirs = np.mean(scores, 0)
        leads = " ".join(f"{a - b:+.2f}" for a, b in scores)
        print(
            f"sigma {sigma:g}: ours {ours:.2f}, CBM3D {theirs:.2f} dB; by photo {leads}", flush=True
        )


def tuned_nlm(noisy: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """Tuned for this very photo, with the clean one at hand, on strips from pole to pole."""
    strips = [np.hstack([x[:, at : at + 48] for at in (300, 1000, 1700)]) for x in (noisy, clean)]

    def nlm(image: np.ndarray, strengths: tuple[int, int]) -> np.ndarray:
        return cv2.fastNlMeansDenoisingColored(image[..., ::-1], None, *strengths)[..., ::-1]

    def score(strengths: tuple[int, int]) -> float:
        return ws_psnr(nlm(strips[0], strengths), strips[1])

    luma = max(product((2, 3, 4, 5, 7, 10), [8]), key=score)[0]
    return nlm(noisy, max(product([luma], (3, 5, 8, 12, 18)), key=score))


def camera(photos: list[np.ndarray], denoise: Denoise, args: argparse.Namespace) -> None:
    for name, model in CAMERAS.items():
        scores = []
        for seed, clean in enumerate(map(to_bytes, photos)):
            noisy = at_psnr(model, clean, 28, seed)
            scores.append(
                [ws_psnr(x, clean) for x in (noisy, denoise(noisy), tuned_nlm(noisy, clean))]
            )
        before, ours, theirs = np.mean(scores, 0)
        print(f"{name}: input {before:.2f}, ours {ours:.2f}, NLM {theirs:.2f} dB", flush=True)


def near_features(nside: int) -> dict[str, np.ndarray]:
    """The photo's pixels within 4 pixels, on the sphere, of each kind of place."""
    face, x, y = Grid(nside, "xy").places()
    x, y = (torch.where(face < 8, nside - 1 - along, along) for along in (x, y))  # from the pole
    ends = [torch.minimum(along, nside - 1 - along) for along in (x, y)]
    masks = {
        "polar seams": (face // 4 != 1) & (torch.minimum(x, y) < 4),
        "face corners": (torch.maximum(*ends) < 4) & ((face // 4 == 1) | (x + y > 8)),
        "block borders": torch.minimum(*((a + 4) % (nside // 2) for a in (x, y))) < 8,
    }
    signal = torch.stack(list(masks.values())).float()
    images = healpix_to_equirectangular(signal, HEIGHT, SCORE_WIDTH, "xy") > 0.5
    return dict(zip(masks, images.numpy(), strict=True))


def seams(photos: list[np.ndarray], denoise: Denoise, args: argparse.Namespace) -> None:
    """Content gets inside a face in two ways. Its pixels are laid on one plane, which tests the
    network alone. Or the photo makes an eighth of a turn, which also changes their shape."""
    nside, turn = fitted_nside(SCORE_WIDTH * args.oversampling), SCORE_WIDTH // 8
    masks, losses = near_features(nside), defaultdict(list)
    job, layout = partial(denoise, sigma=30 / 255), Block.layout

    def in_blocks(noisy: np.ndarray, side: int) -> np.ndarray:
        with mock.patch.object(sphere, "pixels_at_once", return_value=(side + 2 * MARGIN) ** 2):
            return job(noisy)

    def on_planes(noisy: np.ndarray) -> np.ndarray:
        # A block is taken as a plane when the step does not divide nside.
        with mock.patch.object(Block, "layout", lambda block, _, on: layout(block, nside + 1, on)):
            return in_blocks(noisy, nside)

    for seed, clean in enumerate(photos):
        noisy = with_white_noise(clean, 30, seed)
        plain = job(noisy)
        others = {
            "on a plane": on_planes(noisy),
            "turned": np.roll(job(np.roll(noisy, turn, 1)), -turn, 1),
        }
        pairs = {
            (place, way): (plain, other)
            for place, (way, other) in product(("polar seams", "face corners"), others.items())
        }
        pairs["block borders", "in one piece"] = in_blocks(noisy, nside // 2), plain
        for (place, way), pair in pairs.items():
            there, elsewhere = ((errors(x, clean) * AREAS)[masks[place]].sum() for x in pair)
            losses[f"{place}, against the same {way}"].append(decibels(there / elsewhere))
    for name, values in losses.items():
        print(f"{name}: {fmean(values):+.2f} dB more error; by photo", *np.round(values, 2))


def main() -> None:
    parts = {part.__name__: part for part in (white, cbm3d, camera, seams)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--sigma", type=float, nargs="+", default=[10, 30, 50])
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--oversampling", type=float, default=1)
    parser.add_argument("--device")
    parser.add_argument("--weights")
    args = parser.parse_args()
    model = load_denoiser(args.weights) if args.weights else None
    photos = [read_panorama(path, SCORE_WIDTH) for path in list_photos(args.photos)]
    if any(photo.shape[:2] != (HEIGHT, SCORE_WIDTH) for photo in photos):
        raise SystemExit(f"the photos must be at least {SCORE_WIDTH} pixels wide")
    options = {"model": model, "device": args.device, "oversampling": args.oversampling}
    for name in args.parts:
        parts[name](photos, partial(denoise_panorama, **options), args)


if __name__ == "__main__":
    main()
