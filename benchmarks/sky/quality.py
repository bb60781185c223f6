"""Scores `denoise_map` on simulated skies, against the input and against a Wiener filter.

    python benchmarks sky/quality [--nside 32] [--real W.fits V.fits]

Errors are RMS, as multiples of the input's. The Wiener filter knows the sky's spectrum.
"""

import argparse
import itertools
import sys
from functools import partial
from pathlib import Path

import healpy
import numpy as np

from oslo_ext import denoise_map
from oslo_ext.jobs.sky.survey import UnknownNoise
from oslo_ext.models.planar import load_denoiser

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from skies import bright, e_mode, gaussian_sky, lost_at_poles, noise, rms, wiener

SLOPES = (1, 2, 3)
BEAMS = (0, 2.5)  # full width at half maximum, in pixels
SIGNALS = (0.3, 1, 3, 30, 1000)  # RMS, times the noise's
FEATURES = ("", "ridge", "sources")


def simulated(denoise, nside, first_seed, every):
    print("slope beam signal feature | Wiener | sigma given | no sigma")
    given, measured, behind, refused = [], [], [], []
    cases = itertools.product(SLOPES, BEAMS, SIGNALS, FEATURES)
    for seed, (slope, beam, signal, feature) in list(enumerate(cases, first_seed))[::every]:
        sky, spectrum = gaussian_sky(nside, slope, signal, beam, seed)
        sky += bright(feature, nside, seed)
        noisy = sky + noise(len(sky), seed=seed)

        def error(result, sky=sky, noisy=noisy):
            return rms(result - sky) / rms(noisy - sky)

        given.append(error(denoise(noisy, 1.0)))
        try:
            measured.append(error(denoise(noisy)))
            blind = f"{measured[-1]:.3f}"
        except UnknownNoise:
            refused.append(signal)
            blind = "asks for sigma"
        best = np.nan
        if signal <= 1 and not feature:
            best = error(wiener(noisy, spectrum))
            behind.append(given[-1] / best)
        case = f"{-slope:5} {beam:4} {signal:6} {feature:7}"
        print(f"{case} | {best:6.3f} | {given[-1]:11.3f} | {blind}".replace("nan", "   "))
    print(f"sigma given: at most {max(given):.3f} times the input's error, in {len(given)} skies")
    print(f"  where the signal is at most the noise: at most {max(behind):.3f} times Wiener's")
    worst, least = max(measured, default=np.nan), min(refused, default=np.nan)
    print(f"no sigma: at most {worst:.3f} times the input's, in {len(measured)} skies")
    print(f"  {len(refused)} ask for sigma, from a signal of {least} times the noise")


def polarisation(denoise, nside):
    sky = e_mode(nside)
    for sigma in 0.02, 0.1, 0.5:
        result = denoise(sky + sigma * noise(*sky.shape), sigma, polarised=True)
        print(
            f"E-mode, noise {sigma} of its peak: {lost_at_poles(result, sky):+.2%} lost within 2 "
            f"degrees of the poles; error {rms(result - sky) / sigma:.3f}"
        )


def real(denoise, paths):
    """Two I, Q, U files of one sky with independent noise: each is the other's reference."""
    maps = [healpy.read_map(path, (0, 1, 2), dtype=float) for path in paths]
    nside = healpy.get_nside(maps[0])
    high = abs(healpy.pix2vec(nside, np.arange(12 * nside**2))[2]) > 0.5
    for path, noisy, other in zip(paths, maps, maps[::-1], strict=True):
        for name, rows in ("I", slice(0, 1)), ("Q, U", slice(1, 3)):
            before = rms((noisy - other)[rows, high])
            try:
                after = rms((denoise(noisy[rows], polarised=name != "I") - other[rows])[:, high])
                print(f"{path} {name}: {before:.3g} -> {after:.3g} from the other, at |b| > 30")
            except UnknownNoise as error:
                print(f"{path} {name}: {error}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nside", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, help="take only each n-th of the 90 skies")
    parser.add_argument("--real", nargs=2, metavar="FITS")
    parser.add_argument("--weights")
    parser.add_argument("--device")
    args = parser.parse_args()
    model = load_denoiser(args.weights) if args.weights else None
    denoise = partial(denoise_map, order="ring", model=model, device=args.device)
    simulated(denoise, args.nside, args.seed, args.every)
    polarisation(denoise, max(args.nside, 64))
    if args.real:
        real(denoise, args.real)


if __name__ == "__main__":
    main()
