"""Holes in depth maps."""

import cv2
import numpy as np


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
