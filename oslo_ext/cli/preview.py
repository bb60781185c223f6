"""Before-and-after pictures: the whole above, and an enlarged detail below."""

from pathlib import Path

import cv2
import numpy as np

from ..files.formats import format_named_by, read_raster
from ..files.raster import Raster

_PANEL_WIDTH = 800
_COLUMN_WIDTH = _PANEL_WIDTH + 4
_DETAIL_SHAPE = (200, 400)


def check_preview_output(path: Path) -> None:
    if format_named_by(path).name not in ("PNG", "JPEG", "WebP", "TIFF"):
        raise ValueError(f"{path}: a preview is written as .png, .jpg, .webp or .tif")


def is_other_picture(path: Path) -> bool:
    """Whether `path` holds something, and that is not an earlier preview."""
    if not (path.is_file() and path.stat().st_size):
        return False
    return read_raster(path)[0].pixels.shape[1] != 2 * _COLUMN_WIDTH


def write_preview(path: Path, picture: np.ndarray, source: Path | None = None) -> None:
    format_named_by(path).write(Raster(picture), path, source)


def _fitted(image: np.ndarray) -> np.ndarray:
    scale = _PANEL_WIDTH / max(image.shape[:2])
    size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_NEAREST
    return cv2.resize(np.ascontiguousarray(image), size, interpolation=method)


def _sheet(*rows: list[np.ndarray]) -> np.ndarray:
    """Rows of (before, after) panels as one labelled picture."""
    columns = []
    for label, panels in zip(("before", "after"), zip(*rows, strict=True), strict=True):
        title = np.full((28, _COLUMN_WIDTH, 3), 255, np.uint8)
        cv2.putText(title, label, (6, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (0, 0, 0), 1, cv2.LINE_AA)
        framed = [
            np.pad(
                panel, [(0, 4), (2, _PANEL_WIDTH + 2 - panel.shape[1]), (0, 0)], constant_values=255
            )
            for panel in map(_fitted, panels)
        ]
        columns.append(np.vstack([title, *framed]))
    return np.hstack(columns)


def _detail(image: np.ndarray) -> np.ndarray:
    """The middle of an image, since a reduced view hides its noise."""
    (height, width), (rows, columns) = image.shape[:2], _DETAIL_SHAPE
    top, left = max(0, (height - rows) // 2), max(0, (width - columns) // 2)
    return image[top : top + rows, left : left + columns]


def _bytes(unit: np.ndarray) -> np.ndarray:
    return np.rint(255 * np.nan_to_num(unit).clip(0, 1)).astype(np.uint8)


def compare_photos(before: np.ndarray, after: np.ndarray, white: float) -> np.ndarray:
    def shown(image: np.ndarray) -> np.ndarray:
        small = _fitted(image.astype(np.float32, copy=False) if image.dtype.kind == "f" else image)
        return _bytes(np.broadcast_to(np.atleast_3d(small / white), (*small.shape[:2], 3)))

    return _sheet([shown(before), shown(after)], [shown(_detail(before)), shown(_detail(after))])


def _coloured(values: np.ndarray, scale: np.ndarray, colours: int) -> np.ndarray:
    """`values` on a colour scale that spans those of `scale`. NaN is black."""
    known = scale[~np.isnan(scale)]
    low, high = np.percentile(known, [0.5, 99.5]) if known.size else (0, 1)
    if low == high:
        low, high = known.min(), known.max()
    picture = cv2.applyColorMap(_bytes((values - low) / (high - low or 1)), colours)[..., ::-1]
    return np.where(np.isnan(values)[..., None], np.uint8(0), picture)


def _slope(depth: np.ndarray) -> np.ndarray:
    padded = np.pad(depth, [(1, 0), (1, 0)], mode="edge")
    return 2 * depth - padded[1:, :-1] - padded[:-1, 1:]


def compare_depths(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Depth in colour, and below it lit from one side, which shows the noise. Holes are black."""
    maps = [np.where(np.isfinite(d) & (d > 0), d.astype(float), np.nan) for d in (before, after)]
    slopes = [_slope(depth) for depth in maps]
    steps = np.abs(slopes[0][np.isfinite(slopes[0]) & (slopes[0] != 0)])
    unit = 2 * np.median(steps) if steps.size else 1
    lit = [_bytes(0.55 + 0.4 * np.tanh(slope / unit)) for slope in slopes]
    return _sheet(
        [_coloured(depth, maps[0], cv2.COLORMAP_TURBO) for depth in maps],
        [np.dstack([grey] * 3) for grey in lit],
    )


def compare_sky_maps(before: np.ndarray, after: np.ndarray, order: str) -> np.ndarray:
    """Longitude against latitude, with longitude 0 in the middle and east to the left."""
    import healpy  # slow to import, and photos do without it

    nside = healpy.npix2nside(before.size)
    rows = int(np.clip(3 * nside, _PANEL_WIDTH // 2, 2048))
    colatitude = (np.arange(rows)[:, None] + 0.5) * np.pi / rows
    longitude = np.pi - (np.arange(2 * rows) + 0.5) * np.pi / rows
    pixels = healpy.ang2pix(nside, colatitude, longitude, nest=order == "nested")
    flat = [values[pixels].astype(float) for values in (before, after)]
    pictures = [_coloured(values, flat[0], cv2.COLORMAP_VIRIDIS) for values in flat]
    return _sheet(pictures, [_detail(picture) for picture in pictures])
