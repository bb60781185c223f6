"""NumPy's .npy, never unpickled."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..raster import Format, Raster, UnusableFile, check_size, split_alpha
from .tiff import TIFF


def _read(path: Path) -> Raster:
    stored = np.load(path, mmap_mode="r", allow_pickle=False)
    # A batch or channel axis of length one, as networks leave around a depth map.
    image = stored.squeeze() if stored.ndim > 2 and stored.squeeze().ndim == 2 else stored
    if image.ndim != 2 and (image.ndim != 3 or image.shape[2] not in (1, 3, 4)):
        raise UnusableFile(f"its shape is {stored.shape}: an image is (H, W) or (H, W, 3)")
    check_size(image.shape[1], image.shape[0])
    channels = np.array(image, image.dtype.newbyteorder("="), order="C")
    return Raster(*split_alpha(channels), native=stored.shape)


def _write(raster: Raster, file: BinaryIO) -> None:
    channels = raster.interleaved()
    np.save(file, channels.reshape(raster.native or channels.shape))


NPY = Format(
    "NumPy", (".npy",), rb"\x93NUMPY", _read, _write, ("int64", "uint64", *TIFF.dtypes), alpha=True
)
