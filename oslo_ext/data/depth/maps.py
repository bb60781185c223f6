"""Folders of clean depth maps."""

import os
from pathlib import Path

import numpy as np

from ...files.depth import SUFFIXES, read_depth
from ...jobs.depth.holes import default_valid, nearest_valid


def read_clean_maps(folder: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The depth maps in a folder by name, as float32, with holes filled from the nearest pixel.
    Those that are not 8-bit are scaled to a largest value of 255."""
    maps = {}
    for path in sorted(Path(folder).iterdir()):
        if path.suffix.lower() in SUFFIXES and not path.name.startswith("."):
            stored = read_depth(path).values
            depth = np.asarray(stored, np.float32)
            if not (valid := default_valid(stored) & np.isfinite(depth)).any():
                raise ValueError(f"{path} has no finite, positive depth")
            scale = 1 if stored.dtype == np.uint8 else 255 / depth[valid].max()
            maps[path.name] = nearest_valid(depth, valid)[0] * scale
    if not maps:
        raise ValueError(f"{folder} holds no depth maps ({', '.join(SUFFIXES)})")
    return maps
