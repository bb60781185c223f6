"""Where on the sphere a photo lies, from its GPano tags, its display window or its shape."""

import math

from ..geometry.view import View
from . import xmp
from .image import ImageFile

_REMEDY = "state its field of view in degrees, such as --fov 360x120"
_SIZE_TAGS = ("CroppedAreaImageWidthPixels", "CroppedAreaImageHeightPixels", "FullPanoWidthPixels")
_TAGS = (*_SIZE_TAGS, "FullPanoHeightPixels", "CroppedAreaTopPixels")


def _has_shape(width: int, height: float, aspect: float) -> bool:
    """Within what rounding each side to whole pixels can explain."""
    return abs(width - aspect * height) <= 1 + aspect


def _numbers(tags: dict[str, str]) -> dict[str, float]:
    numbers = {}
    for name in _TAGS:
        if name in tags:
            try:
                numbers[name] = float(tags[name])
            except ValueError:
                numbers[name] = math.nan
            if not (-math.inf if "Top" in name else 0) < numbers[name] < math.inf:
                raise ValueError(f"its GPano tag {name} is {tags[name]!r}")
    return numbers


def _tagged_view(tags: dict[str, float], width: int, height: float) -> View:
    # Only ratios of the tags count, so a resize that left them stale does no harm.
    crop_width, crop_height, full_width = (tags[name] for name in _SIZE_TAGS)
    full_height = tags.get("FullPanoHeightPixels", full_width / 2)
    top = tags.get("CroppedAreaTopPixels", (full_height - crop_height) / 2)
    aspect = crop_width / crop_height
    if not (
        _has_shape(width, height, aspect) or math.isclose(width / height, aspect, rel_tol=0.01)
    ):
        raise ValueError(
            f"it is {width}x{height:g}, but its GPano tags describe "
            f"{crop_width:g}x{crop_height:g}, so it was cropped or stretched since"
        )
    slack = max(1, full_height / 100)  # stitchers round each tag on its own
    if top < -slack or top + crop_height > full_height + slack or crop_width > full_width + slack:
        raise ValueError("its crop does not fit inside the full panorama")
    # The crop's left edge only turns the photo about the poles, which does not affect denoising.
    across = 360 if crop_width >= full_width - 1 else 360 * crop_width / full_width
    north, south = (90 - 180 * row / full_height for row in (top, top + crop_height))
    return View(-across / 2, across / 2, max(south, -90), min(north, 90))


def _windowed_view(crop: tuple[int, int, int], width: int, height: float) -> View:
    full_width, full_height, top = crop
    if not _has_shape(full_width, full_height, 2):
        raise ValueError(f"it is a part of a frame of {full_width}x{full_height}, which is not 2:1")
    tags = zip(_TAGS, (width, height, full_width, full_height, top), strict=True)
    return _tagged_view(dict(tags), width, height)


def view_of(photo: ImageFile, *, stereo: bool = False) -> View:
    """The part of the sphere that a photo shows, or with `stereo` its upper half and its lower half
    each. Raises if the file does not tell."""
    tags = xmp.values(photo.stored.xmp, xmp.GPANO)
    height, width = photo.pixels.shape[:2]
    eye_height = height / 2 if stereo else height
    try:
        if (projection := tags.get("ProjectionType", "")).lower() not in ("", "equirectangular"):
            raise ValueError(f"its GPano projection is {projection}, not equirectangular")
        if photo.stored.crop:
            return _windowed_view(photo.stored.crop, width, eye_height)
        if all(name in tags for name in _SIZE_TAGS):
            numbers = _numbers(tags)
            if stereo and _has_shape(width, height, numbers[_TAGS[0]] / numbers[_TAGS[1]]):
                # The tags describe both eyes together.
                numbers |= {name: numbers[name] / 2 for name in numbers if "Width" not in name}
            return _tagged_view(numbers, width, eye_height)
        if not _has_shape(width, eye_height, 2):
            size = f"{'each eye' if stereo else 'it'} is {width}x{eye_height:g}"
            raise ValueError(f"{size}, not 2:1, and no GPano tags say what it shows")
    except ValueError as error:
        square = not stereo and _has_shape(width, height / 2, 2)
        hint = "if it is over-under stereo add --stereo, or else " * square
        raise ValueError(f"{photo.path}: {error}: {hint}{_REMEDY}") from error
    return View()
