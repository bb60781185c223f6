"""Small image and sky-map files, written by other libraries than the ones under test."""

import os
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageCms

import oslo_ext

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(oslo_ext.__file__).parents[1])}
ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def files(folder="."):
    return sorted(p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file())


def random_pixels(shape, dtype="uint8"):
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return random.uniform(0.1, 1, shape).astype(dtype)
    return random.integers(1, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def save(path, pixels):
    """Grey, RGB or RGBA, through OpenCV."""
    stored = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.ndim == 3 else pixels
    path.parent.mkdir(parents=True, exist_ok=True)
    # OpenCV 4 would write floats as LogLuv.
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 5] if path.suffix == ".tif" else []
    path.write_bytes(cv2.imencode(path.suffix, stored, options)[1].tobytes())
    return path


def load(path):
    stored = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    return stored[..., [2, 1, 0, 3][: stored.shape[2]]] if stored.ndim == 3 else stored


def exif(orientation=1):
    tags = Image.Exif()
    tags[ExifTags.Base.Make], tags[ExifTags.Base.Orientation] = "Maker", orientation
    tags[ExifTags.IFD.Exif] = {ExifTags.Base.ISOSpeedRatings: 800}
    tags[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    return tags.tobytes()


def packet(attributes="", elements=""):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        '<rdf:Description xmlns:GPano="http://ns.google.com/photos/1.0/panorama/" '
        f"{attributes}>{elements}</rdf:Description></rdf:RDF></x:xmpmeta>"
    ).encode()


def gpano(width, height, full_width, top, *, as_elements=False):
    tags = {
        "ProjectionType": "equirectangular",
        "CroppedAreaImageWidthPixels": width,
        "CroppedAreaImageHeightPixels": height,
        "FullPanoWidthPixels": full_width,
        "FullPanoHeightPixels": full_width // 2,
        "CroppedAreaLeftPixels": 0,
        "CroppedAreaTopPixels": top,
    }
    if as_elements:
        return packet("", "".join(f"<GPano:{k}>{v}</GPano:{k}>" for k, v in tags.items()))
    return packet(" ".join(f'GPano:{name}="{value}"' for name, value in tags.items()))


def save_tagged(path, pixels, **metadata):
    """Through Pillow, with its keywords exif, xmp and icc_profile."""
    Image.fromarray(pixels).save(path, **metadata)
    return path
