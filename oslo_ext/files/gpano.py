"""Where on the sphere a photo lies, from its GPano tags or its shape."""

import math

from ..geometry.view import View
from . import xmp
from .image import ImageFile

_REMEDY = "state its field of view in degrees, such as --fov 360x120"
_SIZE_TAGS = ("CroppedAreaImageWidthPixels", "CroppedAreaImageHeightPixels", "FullPanoWidthPixels")


def _has_shape(width: int, height: int, aspect: float) -> bool:
    """Within what rounding each side to whole pixels can explain."""
    return abs(width - aspect * height) <= 1 + aspect


def _numbers(tags: dict[str, str]) -> dict[str, float]:
    numbers = {}
    for name in (*_SIZE_TAGS, "FullPanoHeightPixels", "CroppedAreaTopPixels"):
        if name in tags:
            try:
                numbers[name] = float(tags[name])
            except ValueError:
                numbers[name] = math.nan
            if not (-math.inf if "Top" in name else 0) < numbers[name] < math.inf:
                raise ValueError(f"its GPano tag {name} is {tags[name]!r}")
    return numbers


def _tagged_view(tags: dict[str, float], width: int, height: int) -> View:
    # Only ratios of the tags count, so a resize that left them stale does no harm.
    crop_width, crop_height, full_width = (tags[name] for name in _SIZE_TAGS)
    full_height = tags.get("FullPanoHeightPixels", full_width / 2)
    top = tags.get("CroppedAreaTopPixels", (full_height - crop_height) / 2)
    aspect = crop_width / crop_height
    if not (
        _has_shape(width, height, aspect) or math.isclose(width / height, aspect, rel_tol=0.01)
    ):
        raise ValueError(
            f"it is {width}x{height}, but its GPano tags describe {crop_width:g}x{crop_height:g}, "
            "so it was cropped or stretched since"
        )
    slack = max(1, full_height / 100)  # stitchers round each tag on its own
    if top < -slack or top + crop_height > full_height + slack or crop_width > full_width + slack:
        raise ValueError("its GPano crop does not fit inside the full panorama")
    # The crop's left edge only turns the photo about the poles, which is nothing to a denoiser.
    across = 360 if crop_width >= full_width - 1 else 360 * crop_width / full_width
    north, south = (90 - 180 * row / full_height for row in (top, top + crop_height))
    return View(-across / 2, across / 2, max(south, -90), min(north, 90))


def view_of(photo: ImageFile) -> View:
    """The part of the sphere that a photo shows. Raises if the file does not tell."""
    tags = xmp.values(photo.stored.xmp, xmp.GPANO)
    height, width = photo.pixels.shape[:2]
    try:
        if (projection := tags.get("ProjectionType", "")).lower() not in ("", "equirectangular"):
            raise ValueError(f"its GPano projection is {projection}, not equirectangular")
        if all(name in tags for name in _SIZE_TAGS):
            return _tagged_view(_numbers(tags), width, height)
        if not _has_shape(width, height, 2):
            raise ValueError(f"it is {width}x{height}, not 2:1, and no GPano tags give its place")
    except ValueError as error:
        raise ValueError(f"{photo.path}: {error}: {_REMEDY}") from error
    return View()
