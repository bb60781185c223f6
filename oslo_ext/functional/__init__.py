"""A function for each layer."""

from .conv import sphere_conv2d, sphere_conv_transpose2d, sphere_subpixel_conv2d
from .hierarchy import (
    reorder,
    sphere_avg_pool2d,
    sphere_max_pool2d,
    sphere_pixel_shuffle,
    sphere_pixel_unshuffle,
    sphere_upsample,
)

__all__ = [
    "reorder",
    "sphere_avg_pool2d",
    "sphere_conv2d",
    "sphere_conv_transpose2d",
    "sphere_max_pool2d",
    "sphere_pixel_shuffle",
    "sphere_pixel_unshuffle",
    "sphere_subpixel_conv2d",
    "sphere_upsample",
]
