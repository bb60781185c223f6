import resource
import struct
import sys

import numpy as np
import OpenEXR
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from samples import ICC, exif, gpano, load, packet, random_pixels, save, save_tagged

from oslo_ext.files import xmp
from oslo_ext.files.depth import read_depth, write_depth
from oslo_ext.files.gpano import view_of
from oslo_ext.files.photo import read_photo, write_photo


def copy(source, name):
    photo, target = read_photo(source), source.with_name(name)
    return target, write_photo(target, photo.pixels, photo)


@pytest.mark.parametrize(
    "suffix, dtype, channels",
    [
        *[(s, d, c) for s in (".png", ".tif") for d in ("uint8", "uint16") for c in (1, 3)],
        *[(".png", "uint8", 4), (".png", "uint16", 4), (".tif", "uint16", 4)],
        *[(".tif", "float32", 3), (".webp", "uint8", 3), (".webp", "uint8", 4)],
        *[(".pgm", "uint16", 1), (".ppm", "uint8", 3), (".pfm", "float32", 3)],
    ],
)
def test_lossless_formats_keep_values_and_channel_order(tmp_path, suffix, dtype, channels):
    pixels = random_pixels((5, 9, channels), dtype).squeeze()
    source = save(tmp_path / f"in{suffix}", pixels)
    np.testing.assert_array_equal(
        read_photo(source).pixels, pixels[..., :3] if channels > 1 else pixels, strict=True
    )
    target, lost = copy(source, f"out{suffix}")
    np.testing.assert_array_equal(load(target), pixels, strict=True)
    assert not lost


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("mode", ["LA", "RGBA", "P"])
def test_alpha_and_palettes(tmp_path, suffix, mode):
    pixels = random_pixels((6, 12, 4))
    pixels[0, :, 3] = 0
    image = Image.fromarray(pixels[..., :3] if mode == "P" else pixels).convert(mode)
    image.save(source := tmp_path / f"in{suffix}")
    with Image.open(copy(source, f"out{suffix}")[0]) as written:
        assert written.mode == mode.replace("P", "RGB")
        np.testing.assert_array_equal(written, image.convert(written.mode))


@pytest.mark.parametrize(
    "options",
    [{"byteorder": ">"}, {"bigtiff": True}, {"tile": (16, 16)}, {"planarconfig": "separate"}],
)
def test_tiff_layouts(tmp_path, options):
    pixels = random_pixels((300, 600, 3), "uint16")  # large enough for several strips
    stored = pixels.transpose(2, 0, 1) if "planarconfig" in options else pixels
    tags = [(33723, "I", 3, (7, 8, 9)), (33550, "d", 3, (0.5, 0.25, 0)), (315, "s", 0, "Someone")]
    tifffile.imwrite(tmp_path / "in.tif", stored, photometric="rgb", extratags=tags, **options)
    target, _ = copy(tmp_path / "in.tif", "out.tif")
    np.testing.assert_array_equal(load(target), pixels)
    with tifffile.TiffFile(tmp_path / "in.tif") as source, tifffile.TiffFile(target) as written:
        for code, *_ in tags:
            before, after = source.pages[0].tags[code], written.pages[0].tags[code]
            assert (after.dtype, after.value) == (before.dtype, before.value)


@pytest.mark.parametrize("first", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("second", [".jpg", ".png", ".tif", ".webp"])
def test_metadata_survives_between_formats(tmp_path, first, second):
    tags = gpano(32, 16, 32, 0)
    pixels = random_pixels((16, 32, 3))
    source = save_tagged(tmp_path / "in.jpg", pixels, exif=exif(), xmp=tags, icc_profile=ICC)
    target, lost = copy(copy(source, f"a{first}")[0], f"b{second}")
    with Image.open(target) as image:
        assert (image.info["xmp"], image.info["icc_profile"], lost) == (tags, ICC, [])
        written = image.getexif()
        assert written[ExifTags.Base.Make] == "Maker"
        assert written.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.ISOSpeedRatings] == 800
        assert written.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] == "N"


def with_makers_notes(notes, padding=0):
    tags = Image.Exif()
    tags[ExifTags.Base.Software] = "x" * padding
    tags[ExifTags.IFD.Exif] = {ExifTags.Base.MakerNote: notes}
    return tags.tobytes().removeprefix(b"Exif\0\0")


def test_makers_notes_stay_where_their_offsets_point(tmp_path):
    notes, pixels = b"offsets from the file's start", random_pixels((300, 600, 3))
    tags = with_makers_notes(notes, 101)
    path = save_tagged(tmp_path / "in.webp", pixels, exif=tags, lossless=True)
    for name in ("a.tif", "b.tif", "c.png"):
        path, lost = copy(path, name)
        block = path.read_bytes() if path.suffix == ".tif" else Image.open(path).info["exif"][6:]
        assert (block.index(notes), block.count(notes), lost) == (tags.index(notes), 1, [])
        np.testing.assert_array_equal(load(path), pixels)


@pytest.mark.parametrize("notes, lost", [(b"Nikon\0\2..", []), (b"unknown", ["the maker's notes"])])
def test_far_makers_notes_are_moved_only_if_they_can_be(tmp_path, notes, lost):
    def far(tags):  # behind the pixels, as editors put them
        return tags.replace(notes, b"?" * len(notes)) + bytes(70_000) + notes

    tags = with_makers_notes(notes)
    source = save_tagged(tmp_path / "in.png", random_pixels((8, 16)), exif=tags)
    data = copy(source, "a.tif")[0].read_bytes()
    near, moved = (struct.pack(">II", len(notes), one.index(notes)) for one in (data, far(data)))
    (tmp_path / "a.tif").write_bytes(far(data).replace(near, moved))
    target, said = copy(tmp_path / "a.tif", "b.tif")
    assert (said, notes in target.read_bytes()) == (lost, not lost)


def test_large_jpeg_metadata_and_makers_segments_survive(tmp_path):
    own = b"\xff\xe5\x00\x06gyro"
    metadata = {"icc_profile": ICC + bytes(150_000), "xmp": packet() + b" " * 60_000}
    source = save_tagged(
        tmp_path / "in.jpg", random_pixels((8, 16)), extra=own, comment=b"hello", **metadata
    )
    with Image.open(source) as before, Image.open(copy(source, "out.jpg")[0]) as after:
        assert sorted(after.applist) == sorted(before.applist)
    assert copy(source, "out.png")[1] == ["the JPEG's APP5 data", "the JPEG's COM data"]


def test_a_cameras_jpeg_still_opens_with_its_exif(tmp_path):
    source = save_tagged(tmp_path / "in.jpg", random_pixels((8, 16, 3)), exif=exif())
    source.write_bytes(data := b"\xff\xd8" + source.read_bytes()[20:])
    assert copy(source, "out.jpg")[0].read_bytes().startswith(data[: 6 + len(exif())])


def test_a_second_xmp_packet_is_read_and_kept(tmp_path):
    body = b"http://ns.adobe.com/xap/1.0/\0" + gpano(3600, 1200, 3600, 200)
    first = b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body
    source = save_tagged(tmp_path / "in.jpg", random_pixels((12, 36)), extra=first, xmp=b"<other/>")
    target, _ = copy(source, "out.jpg")
    assert view_of(read_photo(target)).north == 70
    assert b"<other/>" in target.read_bytes()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".hdr", ".exr", ".npy"])
def test_a_write_that_runs_out_of_room_leaves_nothing(tmp_path, suffix):
    dtype = "float32" if suffix in (".hdr", ".exr") else "uint8"
    source = save(tmp_path / "in.tif", random_pixels((32, 64, 3), dtype))
    whole, _ = copy(source, f"whole{suffix}")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (1000, whole.stat().st_size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError):
                copy(source, f"out{suffix}")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(tmp_path.iterdir()) == {source, whole}


def test_finite_values_are_never_written_as_others(tmp_path):
    np.save(tmp_path / "in.npy", [[np.nan, 1e300, 1.0]])
    photo = read_photo(tmp_path / "in.npy")
    for name, pixels in (("a.npy", photo.pixels * [1, 1, np.nan]), ("b.pfm", photo.pixels)):
        with pytest.raises(ValueError, match="became NaN or infinite"):
            write_photo(tmp_path / name, pixels, photo)
    assert {copy(photo.path, "c.npy")[0], photo.path} == {*tmp_path.iterdir()}


def test_png_text_and_resolution_survive(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_text("Author", "Someone")
    info.add_itxt("XML:com.adobe.xmp", packet().decode(), zip=True)
    source = save_tagged(tmp_path / "in.png", random_pixels((8, 16)), pnginfo=info, dpi=(300, 300))
    with Image.open(source) as before, Image.open(copy(source, "out.png")[0]) as after:
        assert after.info == before.info


@pytest.mark.parametrize("kind", ["tEXt", "zTXt", "iTXt"])
def test_a_pngs_raw_profiles_are_its_xmp_and_exif(tmp_path, kind):
    info = PngImagePlugin.PngInfo()
    add = info.add_itxt if kind == "iTXt" else info.add_text
    for name, data in (("xmp", gpano(1800, 900, 3600, 450)), ("exif", exif(6)), ("APP1", b"")):
        digits = data.hex("\n", -36)
        add(f"Raw profile type {name}", f"\n{name}\n{len(data):8}\n{digits}\n", zip=kind == "zTXt")
    source = save_tagged(tmp_path / "in.png", random_pixels((32, 16)), pnginfo=info)
    for path in (source, copy(source, "out.png")[0], copy(source, "out.jpg")[0]):
        assert view_of(read_photo(path)).edges == pytest.approx((-90, 90, -45, 45))


@pytest.mark.parametrize("orientation", range(9))
def test_orientation_is_honoured_and_kept(tmp_path, orientation):
    pixels = random_pixels((6, 12, 4))
    source = save_tagged(tmp_path / "in.png", pixels, exif=exif(orientation))
    with Image.open(source) as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(read_photo(source).pixels, upright[..., :3])
    np.testing.assert_array_equal(load(copy(source, "out.png")[0]), pixels)
    np.testing.assert_array_equal(read_photo(copy(source, "out.tif")[0]).pixels, upright[..., :3])
    untagged, lost = copy(source, "out.npy")
    np.testing.assert_array_equal(np.load(untagged), upright)
    assert lost == ["the EXIF tags"]


@pytest.mark.parametrize("tags", [b"II*\0", b"MM\0*\0\0", b"II+\0\x08\0\0\0", b"no EXIF at all"])
def test_broken_exif_is_no_orientation(tmp_path, tags):
    source = save_tagged(tmp_path / "in.jpg", random_pixels((8, 16, 3)), exif=b"Exif\0\0" + tags)
    assert read_photo(copy(source, "out.jpg")[0]).pixels.shape == (8, 16, 3)


def test_a_gain_map_is_reported_and_nothing_points_at_it(tmp_path):
    tags = packet(
        'GPano:PoseHeadingDegrees="9" xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" '
        'hdrgm:Version="1.0" xmlns:Container="http://ns.google.com/photos/1.0/container/"',
        '<Container:Directory><rdf:Seq><rdf:li><Container:Item Container:Semantic="GainMap"/>'
        "</rdf:li></rdf:Seq></Container:Directory>",
    )
    source = save_tagged(
        tmp_path / "in.jpg", random_pixels((8, 16, 3)), xmp=tags, extra=b"\xff\xe2\x00\x06MPF\0"
    )
    source.write_bytes(source.read_bytes() * 2)
    target, lost = copy(source, "out.jpg")
    assert lost == ["the HDR gain map"]
    assert not any(mark in target.read_bytes() for mark in (b"MPF", b"hdrgm", b"Container"))
    assert xmp.values(read_photo(target).stored.xmp, xmp.GPANO) == {"PoseHeadingDegrees": "9"}


def test_a_narrower_format_says_what_it_loses(tmp_path):
    pixels = np.full((8, 16, 4), 257 * 100, np.uint16)
    target, lost = copy(save(tmp_path / "in.png", pixels), "out.jpg")
    assert lost == ["the alpha channel", "all but 8 bits of each value"]
    assert (load(target) == 100).all()
    with pytest.raises(ValueError, match="cannot hold the floating-point values"):
        copy(save(tmp_path / "in.hdr", random_pixels((8, 16, 3), "float32")), "clipped.png")
    with pytest.raises(ValueError, match="at most 16383 pixels a side"):
        copy(save(tmp_path / "wide.png", random_pixels((1, 16384))), "wide.webp")


def test_radiance_and_premultiplied_alpha_say_what_they_lose(tmp_path):
    light = random_pixels((8, 16, 3), "float32")
    assert copy(save(tmp_path / "a.pfm", light), "a.hdr")[1] == ["all but 8 bits of each value"]
    assert "negative" in copy(save(tmp_path / "b.pfm", light - 0.5), "b.hdr")[1][1]
    assert copy(tmp_path / "a.hdr", "c.hdr")[1] == []
    tifffile.imwrite(tmp_path / "d.tif", random_pixels((8, 16, 4)), extrasamples=["assocalpha"])
    assert "premultiplied" in copy(tmp_path / "d.tif", "d.png")[1][0]
    assert copy(tmp_path / "d.tif", "e.tif")[1] == []


def test_writers_take_a_string_and_refuse_values_of_another_type(tmp_path):
    grey = random_pixels((4, 8), "uint16")
    source, target = str(save(tmp_path / "in.pgm", grey)), tmp_path / "out.pgm"
    for write, like in ((write_photo, read_photo(source)), (write_depth, read_depth(source))):
        write(str(target), grey, like)
        for dtype in ("float64", "uint8"):
            with pytest.raises(TypeError, match=f"holds uint16 values, not {dtype}"):
                write(target, grey.astype(dtype), like)
        np.testing.assert_array_equal(load(target), grey, strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
@pytest.mark.parametrize("suffix", [".tif", ".exr", ".pfm", ".npy"])
def test_a_name_that_is_not_utf8(tmp_path, suffix):
    pixels = random_pixels((4, 8, 3), "float32")
    target, _ = copy(save(tmp_path / "in.pfm", pixels), f"caf\udce9{suffix}")
    np.testing.assert_array_equal(read_photo(target).pixels, pixels)


def test_a_misnamed_file_is_read_by_its_content(tmp_path):
    pixels = random_pixels((8, 16, 3), "uint16")
    source = save(tmp_path / "in.png", pixels).rename(tmp_path / "in.jpg")
    np.testing.assert_array_equal(load(copy(source, "out.jpg")[0]), pixels)


def test_radiance_keeps_its_header_and_rounds_to_nearest(tmp_path):
    pixels = random_pixels((16, 32, 3), "float32")
    pixels[3, 3] = 60_000
    source = save(tmp_path / "in.hdr", pixels)
    source.write_bytes(source.read_bytes().replace(b"FORMAT", b"EXPOSURE=2.5\nFORMAT"))
    target, _ = copy(source, "out.hdr")
    assert b"EXPOSURE=2.5\n" in target.read_bytes()
    np.testing.assert_array_equal(load(target), load(source))
    write_photo(target, pixels, read_photo(source))
    assert abs(np.median(load(target) - pixels)) < 3e-4


def test_openexr_keeps_halves_attributes_and_other_channels(tmp_path):
    planes = dict(zip("RGBAZ", random_pixels((5, 8, 16), "float16") * 60_000, strict=True))
    header = {"compression": OpenEXR.DWAA_COMPRESSION, "owner": "Someone"}
    OpenEXR.File(header, dict(planes)).write(str(tmp_path / "in.exr"))
    target, lost = copy(tmp_path / "in.exr", "out.exr")
    before, after = (
        OpenEXR.File(str(path), separate_channels=True) for path in (tmp_path / "in.exr", target)
    )
    assert (after.header()["owner"], lost) == ("Someone", [])
    for name in planes:
        expected = before.channels()[name].pixels
        np.testing.assert_array_equal(after.channels()[name].pixels, expected, strict=True)
    np.testing.assert_array_equal(read_photo(target).pixels[..., 2], after.channels()["B"].pixels)


def test_openexr_keeps_its_tiles_and_says_that_it_loses_its_levels(tmp_path):
    tiles, plane = OpenEXR.TileDescription(), random_pixels((1, 1), "float32")
    tiles.xSize, tiles.ySize, tiles.mode = 16, 8, OpenEXR.MIPMAP_LEVELS
    header = {"type": OpenEXR.tiledimage, "tiles": tiles}
    OpenEXR.File(header, {"Y": plane}).write(str(tmp_path / "in.exr"))  # one pixel has one level
    target, lost = copy(tmp_path / "in.exr", "out.exr")
    written = OpenEXR.File(str(target)).header()["tiles"]
    assert (written.xSize, written.ySize, written.mode) == (16, 8, OpenEXR.ONE_LEVEL)
    assert "mipmaps" in lost[0] and copy(target, "again.exr")[1] == []


def test_openexr_without_the_extra_says_how_to_get_it(tmp_path, monkeypatch):
    source = save(tmp_path / "in.pfm", random_pixels((8, 16, 3), "float32"))
    monkeypatch.setattr(OpenEXR, "__version__", "3.4.17")
    with pytest.raises(ImportError, match="pip install -U OpenEXR"):
        copy(source, "out.exr")
    monkeypatch.setitem(sys.modules, "OpenEXR", None)
    with pytest.raises(ImportError, match="pip install OpenEXR"):
        copy(source, "out.exr")


@pytest.mark.parametrize(
    "suffix", [".jpg", ".png", ".tif", ".webp", ".ppm", ".hdr", ".pfm", ".exr", ".npy"]
)
def test_a_truncated_file_is_an_error(tmp_path, suffix):
    dtype = "float32" if suffix in (".hdr", ".pfm", ".exr") else "uint8"
    path, _ = copy(save(tmp_path / "in.tif", random_pixels((32, 64, 3), dtype)), f"cut{suffix}")
    data = path.read_bytes()
    for size in (5, 20, 100, len(data) // 2, len(data) - 20):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"cut\..*(truncated or damaged|known format)"):
            read_photo(path)


def test_a_jpeg_padded_by_an_unfinished_download_is_an_error(tmp_path):
    path = save(tmp_path / "in.jpg", random_pixels((32, 64, 3)))
    path.write_bytes(path.read_bytes()[:-800] + bytes(800))
    with pytest.raises(ValueError, match="truncated"):
        read_photo(path)


@pytest.mark.parametrize(
    "suffix, small, huge",
    [
        (".png", struct.pack(">II", 34, 17), struct.pack(">II", 40000, 20000)),
        (".jpg", struct.pack(">HH", 17, 34), struct.pack(">HH", 20000, 40000)),
        (".tif", struct.pack("<HHII", 256, 3, 1, 34), struct.pack("<HHII", 256, 4, 1, 10**8)),
        (".ppm", b"34 17", b"40000 20000"),
        (".hdr", b"-Y 17 +X 34", b"-Y 20000 +X 40000"),
    ],
)
def test_a_header_past_the_limit_is_refused(tmp_path, suffix, small, huge):
    path = save(tmp_path / f"in{suffix}", random_pixels((17, 34, 3)))
    path.write_bytes(path.read_bytes().replace(small, huge, 1))
    with pytest.raises(ValueError, match="past the limit"):
        read_photo(path)


def test_unusable_images_are_refused_by_name(tmp_path):
    image = Image.fromarray(random_pixels((8, 16, 3)))
    for name in ("a.jpg", "a.tif"):
        image.convert("CMYK").save(tmp_path / name)
    for name in ("b.tif", "b.png", "b.webp"):
        image.save(tmp_path / name, save_all=True, append_images=[image.rotate(180)])
    np.save(tmp_path / "c.npy", np.array([{}], object))
    (tmp_path / "d.jpg").write_text("<html>Not found</html>")
    image.convert("P").convert("PA").save(tmp_path / "e.tif")
    with tifffile.TiffWriter(tmp_path / "f.dng") as raw:
        raw.write(np.asarray(image), subfiletype=1, subifds=1, metadata=None)
        raw.write(random_pixels((80, 160), "uint16"), photometric="cfa", metadata=None)
    causes = {"a": "convert it to RGB|save it as RGB", "b": "separate files", "c": "objects"}
    causes |= {"e": "a palette and alpha", "f": "raw file"}
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=causes.get(path.stem, "known format")):
            read_photo(path)


@pytest.mark.parametrize(
    "shape, tags, expected",
    [
        ((16, 32), b"", (-180, 180, -90, 90)),
        ((17, 33), b"", (-180, 180, -90, 90)),
        ((16, 32), b"<broken", (-180, 180, -90, 90)),
        ((16, 32), gpano(5376, 2688, 5376, 0), (-180, 180, -90, 90)),
        ((12, 36), gpano(3600, 1200, 3600, 200), (-180, 180, -50, 70)),
        ((12, 36), gpano(3600, 1200, 3600, 200, as_elements=True) + b"\0", (-180, 180, -50, 70)),
        ((16, 32), gpano(1800, 900, 3600, 450), (-90, 90, -45, 45)),
        ((30, 40), b"", "not 2:1.*--fov"),
        ((30, 40), gpano(5376, 2688, 5376, 0), "cropped or stretched.*--fov"),
        ((12, 36), gpano(3600, 1200, 3600, 900), "does not fit"),
        ((12, 36), gpano(3600, 0, 3600, 0), "CroppedAreaImageHeightPixels is '0'"),
        ((16, 32), packet('GPano:ProjectionType="cylindrical"'), "cylindrical"),
    ],
)
def test_place_on_the_sphere(tmp_path, shape, tags, expected):
    photo = read_photo(save_tagged(tmp_path / "in.jpg", random_pixels(shape), xmp=tags))
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            view_of(photo)
    else:
        assert view_of(photo).edges == pytest.approx(expected)


@pytest.mark.parametrize(
    "frame, corner, expected",
    [
        ((64, 32), (10, 4), (-90, 90, -22.5, 67.5)),
        ((32, 16), (0, 0), (-180, 180, -90, 90)),
        ((64, 48), (0, 0), "frame of 64x48.*--fov"),
        ((24, 12), (-4, -2), "does not fit.*--fov"),
    ],
)
def test_openexrs_display_window_is_the_sphere(tmp_path, frame, corner, expected):
    def window(low, size):
        return np.int32(low) + 5, np.int32(low) + np.int32(size) + 4

    header = {"displayWindow": window((0, 0), frame), "dataWindow": window(corner, (32, 16))}
    OpenEXR.File(header, {"Y": random_pixels((16, 32), "float32")}).write(str(tmp_path / "in.exr"))
    photo = read_photo(copy(tmp_path / "in.exr", "out.exr")[0])
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            view_of(photo)
    else:
        assert view_of(photo).edges == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_a_jpeg_at_the_limit_is_read_without_a_warning(tmp_path):
    Image.new("L", (16384, 8192)).save(tmp_path / "in.jpg")
    assert read_photo(tmp_path / "in.jpg").pixels.shape == (8192, 16384)
