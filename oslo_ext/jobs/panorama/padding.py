"""Finds the picture inside a photo that was padded to its shape."""

import numpy as np

from ...geometry.view import View

_SHORTEST_BAR = 16  # pixels of one colour in a line, which noise does not make


def inside_padding(image: np.ndarray, view: View) -> tuple[tuple[slice, slice], View]:
    """The rows and columns within any border of plain lines, and what they show."""
    rows = _inside(image)
    columns = _inside(image[rows].swapaxes(0, 1))
    west, east = np.interp([columns.start, columns.stop], [0, image.shape[1]], view.edges[:2])
    north, south = np.interp([rows.start, rows.stop], [0, len(image)], [view.north, view.south])
    return (rows, columns), View(*map(float, (west, east, south, north)))


def _inside(lines: np.ndarray) -> slice:
    """All of them, if all are plain."""

    def count_plain(lines: np.ndarray) -> int:
        return next((n for n, line in enumerate(lines) if (line != line[0]).any()), 0)

    if lines.shape[1] < _SHORTEST_BAR:
        return slice(0, len(lines))
    return slice(count_plain(lines), len(lines) - count_plain(lines[::-1]))
