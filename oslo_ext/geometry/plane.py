"""Planar images as grids."""

from .grid import Grid


def plane(height: int, width: int) -> Grid:
    """Part of one face is a planar image, row by row, and what lies outside it counts as zero."""
    return Grid.block(2 * max(height, width), 0, range(width), range(height))
