"""A function for each layer."""

from .bilateral import bilateral_filter, sphere_bilateral_filter
from .conv import face_conv2d, sphere_conv2d, sphere_conv_transpose2d, sphere_subpixel_conv2d
from .hierarchy import reorder, sphere_pixel_shuffle, sphere_pixel_unshuffle, sphere_upsample
from .pad import sphere_pad
from .pooling import sphere_avg_pool2d, sphere_max_pool2d, sphere_max_unpool2d
from .regrid import sphere_rotate, sphere_sample
from .resample import equirectangular_to_healpix, healpix_to_equirectangular

__all__ = [
    "bilateral_filter",
    "equirectangular_to_healpix",
    "face_conv2d",
    "healpix_to_equirectangular",
    "reorder",
    "sphere_avg_pool2d",
    "sphere_bilateral_filter",
    "sphere_conv2d",
    "sphere_conv_transpose2d",
    "sphere_max_pool2d",
    "sphere_max_unpool2d",
    "sphere_pad",
    "sphere_pixel_shuffle",
    "sphere_pixel_unshuffle",
    "sphere_rotate",
    "sphere_sample",
    "sphere_subpixel_conv2d",
    "sphere_upsample",
]
