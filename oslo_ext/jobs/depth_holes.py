"""Holes in depth maps."""

import cv2
import numpy as np

SMALL_HOLE_RADIUS = 8  # a hole is small if none of it lies further than this from a valid pixel


def default_valid(depth: np.ndarray) -> np.ndarray:
    return np.isfinite(depth) & (depth > 0)


def nearest_valid(depth: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value of the valid pixel nearest to each pixel, and its distance."""
    distance, labels = cv2.distanceTransformWithLabels(
        (~valid).astype(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    labels = np.asarray(labels, np.int32)
    by_label = np.zeros(labels.max() + 1, depth.dtype)
    by_label[labels[valid]] = depth[valid]
    return by_label[labels], distance


def fill_small_holes(depth: np.ndarray, valid: np.ndarray) -> None:
    """In place. Each pixel copies the nearest valid one, so it never lies between two surfaces."""
    nearest, distance = nearest_valid(depth, valid)
    count, holes = cv2.connectedComponents((~valid).astype(np.uint8), connectivity=4)
    holes = np.asarray(holes, np.int32)
    small = np.ones(count, bool)
    small[holes[distance > SMALL_HOLE_RADIUS]] = False
    np.copyto(depth, nearest, where=small[holes] & ~valid)
