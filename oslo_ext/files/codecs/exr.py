"""OpenEXR, an optional extra. Its attributes and other channels are kept."""

import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..raster import Format, Raster, UnusableFile, check_size

_LOSSLESS = ("NO", "RLE", "ZIPS", "ZIP", "PIZ")
_STORAGE = {"channels", "compression", "tiles", "type", "lineOrder", "chunkCount"}
_USUAL = {"dataWindow", "displayWindow", "pixelAspectRatio"}


class _Rest(NamedTuple):
    header: dict[str, Any]
    names: list[str]  # of the channels that make the picture
    alpha_name: str
    others: dict[str, np.ndarray]


def library() -> ModuleType:
    try:
        import OpenEXR
    except ImportError as error:
        raise ImportError("OpenEXR files need the exr extra: run `pip install OpenEXR`") from error
    # pip checks the version only if OpenEXR was installed through the extra.
    if [*map(int, re.findall(r"\d+", getattr(OpenEXR, "__version__", "")))] < [3, 5]:
        raise ImportError("OpenEXR files need OpenEXR 3.5 or later: run `pip install -U OpenEXR`")
    return OpenEXR


def _picture_channels(names: list[str]) -> list[str]:
    layers = {name.removesuffix("R") for name in names if name == "R" or name.endswith(".R")}
    if "" in layers or len(layers) == 1:
        colours = [min(layers) + colour for colour in "RGB"]
        if set(colours) <= set(names):
            return colours
    if len(grey := [name for name in names if name != "A"]) == 1:
        return grey
    raise UnusableFile(f"its channels are {', '.join(names)}: it needs R, G and B, or a single one")


def _depth_channels(names: list[str]) -> list[str]:
    """As renderers name them. The Z of a layer that also has an X is a normal's or a position's."""
    layered = [name for name in names if name.endswith(".Z") and f"{name[:-1]}X" not in names]
    named = [name for name in names if re.search(r"(?i)(^|\.)depth(\.[^.]+)?$", name)]
    return ["Z"] if "Z" in names else _picture_channels(named or layered or names)


def _read(path: Path, choose: Callable[[list[str]], list[str]] = _picture_channels) -> Raster:
    exr = library()
    data = path.read_bytes()  # the library opens only names that are UTF-8
    parts = exr.File(io.BytesIO(data), header_only=True).parts
    if len(parts) > 1:
        raise UnusableFile(f"it holds {len(parts)} images: save them as separate files")
    low, high = (corner.astype(int) for corner in parts[0].header["dataWindow"])
    check_size(*(high - low + 1))
    file = exr.File(io.BytesIO(data), separate_channels=True)
    if not file.parts:
        raise OSError("its pixels cannot be decoded")
    channels = {name: channel.pixels for name, channel in file.channels().items()}
    names = choose(list(channels))
    planes = [channels.pop(name) for name in names]
    alpha_name = names[0].removesuffix("R") + "A" if len(names) == 3 else "A"
    # Beside a depth channel, A is the picture's.
    alpha = channels.pop(alpha_name, None) if len(names) == 3 or len(channels) == 1 else None

    header = {key: value for key, value in file.header().items() if key not in _STORAGE}
    described = [key for key in header if key not in _USUAL and not key.startswith("screenWindow")]
    compression = file.header()["compression"]
    if compression.name.removesuffix("_COMPRESSION") in _LOSSLESS:
        header["compression"] = compression
    lost = []
    if tiles := file.header().get("tiles"):
        lost = ["the reduced levels (mipmaps): make them again"] * (tiles.mode != exr.ONE_LEVEL)
        tiles.mode = exr.ONE_LEVEL  # the library writes no others
        header |= {"tiles": tiles, "type": exr.tiledimage}
    first, last = (corner.astype(int) for corner in header["displayWindow"])
    full_width, full_height = (last - first + 1).tolist()
    cropped = (first != low).any() or (last != high).any()
    return Raster(
        np.dstack(planes) if len(planes) == 3 else planes[0],
        alpha,
        native=_Rest(header, names, alpha_name, channels),
        native_names=[f"the channel {name}" for name in channels]
        + ["the OpenEXR attributes"] * bool(described or cropped),
        lost=lost,
        crop=(full_width, full_height, int(low[1] - first[1])) if cropped else None,
    )


def _write(raster: Raster, file: BinaryIO) -> None:
    exr = library()
    planes = np.moveaxis(np.atleast_3d(raster.pixels), 2, 0)
    rest = raster.native or _Rest({}, list("RGB" if len(planes) == 3 else "Y"), "A", {})
    channels = rest.others | dict(zip(rest.names, planes, strict=True))
    if raster.alpha is not None:
        channels[rest.alpha_name] = raster.alpha
    header = {"compression": exr.ZIP_COMPRESSION, "type": exr.scanlineimage} | rest.header
    packed = {name: np.ascontiguousarray(plane) for name, plane in channels.items()}
    exr.File(header, packed).write(file)


EXR = Format(
    "OpenEXR",
    (".exr",),
    rb"v/1\x01",
    _read,
    _write,
    ("float16", "float32"),
    alpha=True,
    read_depth=partial(_read, choose=_depth_channels),
)
