"""Each op in plain torch, straight from healpy's neighbours. Slow, and shares no table with the
kernels, so that in float64 it can judge them."""

from .bilateral import bilateral_filter, sphere_bilateral_filter
from .conv import sphere_conv2d, sphere_pad
from .hierarchy import (
    sphere_avg_pool2d,
    sphere_max_pool2d,
    sphere_pixel_shuffle,
    sphere_pixel_unshuffle,
    sphere_upsample,
)
from .resample import equirectangular_to_healpix, healpix_to_equirectangular

__all__ = [
    "bilateral_filter",
    "equirectangular_to_healpix",
    "healpix_to_equirectangular",
    "sphere_avg_pool2d",
    "sphere_bilateral_filter",
    "sphere_conv2d",
    "sphere_max_pool2d",
    "sphere_pad",
    "sphere_pixel_shuffle",
    "sphere_pixel_unshuffle",
    "sphere_upsample",
]
