"""Planar images as grids."""

from functools import lru_cache

from .grid import Grid


@lru_cache(maxsize=32)  # a plan lives as long as its grid
def plane(height: int, width: int) -> Grid:
    """Part of one face is a planar image, row by row, and what lies outside it counts as zero."""
    return Grid.block(2 * max(height, width), 0, range(width), range(height))
