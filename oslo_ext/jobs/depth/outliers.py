"""Pixels of a depth map that belong to no surface."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_LARGEST_SPECKLE = 20  # pixels
_NOISE_STEP = 7  # five times the noise of a difference of two pixels


def find_outliers(depth: np.ndarray) -> np.ndarray:
    """Flying pixels and speckles of (height, width), which has noise of 1 and NaN for holes.

    A flying pixel hangs between two surfaces: the depth jumps to it, and on in the same direction.
    A speckle is a tiny surface that jumps cut off from all else. A thin, upright post is neither.
    """
    across, down = _jumps(depth), _jumps(depth.T).T
    flying = (across[:, :-1] * across[:, 1:] > 0) | (down[:-1] * down[1:] > 0)

    # Pixels and the links between them, as the cells of one picture.
    valid = ~np.isnan(depth)
    links = np.zeros([2 * length - 1 for length in depth.shape], np.uint8)
    links[::2, ::2] = valid
    links[::2, 1::2] = valid[:, :-1] & valid[:, 1:] & (across[:, 1:-1] == 0)
    links[1::2, ::2] = valid[:-1] & valid[1:] & (down[1:-1] == 0)
    count, labels = cv2.connectedComponents(links, connectivity=4)
    surfaces = np.asarray(labels, np.int32)[::2, ::2]
    speckles = np.zeros(count, bool)  # a surface with only holes around it is no speckle
    speckles[surfaces[(across[:, :-1] | across[:, 1:] | down[:-1] | down[1:]) != 0]] = True
    speckles &= np.bincount(surfaces.ravel(), minlength=count) <= _LARGEST_SPECKLE
    return flying | speckles[surfaces]


def _jumps(depth: np.ndarray) -> np.ndarray:
    """Before each pixel of a row, and after the last: 1 or -1 where the depth changes by more than
    noise and the surface's own slope explain, and 0 elsewhere."""
    steps = np.nan_to_num(np.diff(depth))
    jumps = np.zeros((len(depth), depth.shape[1] + 1), np.int8)
    rows, columns = np.nonzero(abs(steps) > _NOISE_STEP)
    if len(rows):
        around = sliding_window_view(np.pad(abs(steps), ((0, 0), (3, 3)), "reflect"), 7, 1)
        step, slope = steps[rows, columns], np.median(around[rows, columns], 1)
        jumps[rows, columns + 1] = np.sign(step) * (abs(step) > _NOISE_STEP + 3 * slope)
    return jumps
