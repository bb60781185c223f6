"""Holes in depth maps."""

import cv2
import numpy as np

SMALL_HOLE_RADIUS = 8  # a hole is small if none of it lies further than this from a valid pixel
NO_RETURN = 65535  # in 16 bits, some sensors and data sets mark a hole with this, not with zero


def default_valid(depth: np.ndarray) -> np.ndarray:
    plain = np.asarray(depth)
    below = plain < NO_RETURN if plain.dtype.name == "uint16" else np.isfinite(plain)
    return below & (plain > 0) & ~np.ma.getmaskarray(depth)


def nearest_valid(depth: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value of the valid pixel nearest to each pixel, and its distance."""
    distance, labels = cv2.distanceTransformWithLabels(
        (~valid).astype(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    labels = np.asarray(labels, np.int32)
    by_label = np.zeros(labels.max() + 1, depth.dtype)
    by_label[labels[valid]] = depth[valid]
    return by_label[labels], distance


def small_hole_sources(valid: np.ndarray) -> np.ndarray:
    """The flat index of the pixel that each one copies: in a small hole the nearest valid one, so
    that it never lies between two surfaces, and elsewhere its own."""
    own = np.arange(valid.size).reshape(valid.shape)
    if not valid.any():
        return own
    nearest, distance = nearest_valid(own, valid)
    count, holes = cv2.connectedComponents((~valid).astype(np.uint8), connectivity=4)
    holes = np.asarray(holes, np.int32)
    small = np.ones(count, bool)
    small[holes[distance > SMALL_HOLE_RADIUS]] = False
    return np.where(small[holes] & ~valid, nearest, own)
