"""Simulated skies in RING order, for noise of sigma 1. benchmarks/sky/quality.py uses them too."""

import healpy
import numpy as np


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def gaussian_sky(nside, slope, signal, beam=0, seed=0):
    """A map of RMS `signal` under a beam so many pixels wide, and its spectrum, l^-slope."""
    lmax = 3 * nside - 1
    degree = np.arange(lmax + 1.0)
    spectrum = (degree >= 2) / degree.clip(1) ** slope
    spectrum *= healpy.gauss_beam(beam * healpy.nside2resol(nside), lmax) ** 2
    spectrum *= signal**2 * 4 * np.pi / ((2 * degree + 1) @ spectrum)
    np.random.seed(seed)  # healpy draws from NumPy's global state
    return healpy.synfast(spectrum, nside), spectrum


def bright(feature, nside, seed=0):
    """A tilted ridge 5000 sigma high, or sources of 3 to 3000 sigma in one pixel of 300."""
    npix, rng = 12 * nside**2, np.random.default_rng([1, seed])
    if feature == "ridge":
        height = np.dot([0.36, 0.48, 0.8], healpy.pix2vec(nside, np.arange(npix)))
        return 5000 * np.exp(-0.5 * (height / healpy.nside2resol(nside)) ** 2)
    return (feature == "sources") * (rng.random(npix) < 1 / 300) * 3 * 1000 ** rng.random(npix)


def wiener(noisy, spectrum):
    """By conjugate gradients on (1 + S) x = noisy, since HEALPix's harmonics are not orthogonal."""
    nside, area = healpy.get_nside(noisy), 4 * np.pi / len(noisy)

    def covariance(x):
        return healpy.alm2map(healpy.almxfl(healpy.map2alm(x, iter=0), spectrum / area), nside)

    x, residual, direction = np.zeros_like(noisy), noisy, noisy
    while rms(residual) > 1e-3:
        product = direction + covariance(direction)
        step = (residual @ residual) / (direction @ product)
        x, last, residual = x + step * direction, residual, residual - step * product
        direction = residual + (residual @ residual) / (last @ last) * direction
    return noisy - x


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def e_mode(nside):
    """Q and U of a pure l = m = 2 E-mode. It peaks at 1 on the poles, where their frame spins."""
    modes = np.zeros((3, healpy.Alm.getsize(2)), complex)
    modes[1, healpy.Alm.getidx(2, 2, 2)] = 1
    sky = healpy.alm2map(modes, nside)[1:]
    return sky / np.hypot(*sky).max()


def lost_at_poles(result, sky):
    """The share of the polarisation that is gone within 2 degrees of the poles."""
    heights = healpy.pix2vec(healpy.get_nside(sky), np.arange(sky.shape[1]))[2]
    polar = abs(heights) > np.cos(np.radians(2))
    return 1 - (result * sky)[:, polar].sum() / np.square(sky[:, polar]).sum()
