import numpy as np
import OpenEXR
import pytest
import tifffile
from PIL import Image
from samples import random_pixels, save

from oslo_ext.files.depth import read_depth, write_depth

DEPTHS = np.array([[1, 2, 3], [10, 0, 1000]])


@pytest.mark.parametrize(
    "data",
    [
        b"Pf\n3 2\n-0.003922\n" + DEPTHS[::-1].astype("<f4").tobytes(),
        b"Pf\n3 2\n2.5\n" + DEPTHS[::-1].astype(">f4").tobytes(),
        b"P5\n# millimetres\n3 2\n4095\n" + DEPTHS.astype(">u2").tobytes(),
    ],
)
def test_depth_headers_are_kept_and_not_applied(tmp_path, data):
    (tmp_path / "in.pfm").write_bytes(data)
    depth = read_depth(tmp_path / "in.pfm")
    np.testing.assert_array_equal(depth.values, DEPTHS)
    write_depth(tmp_path / "out.pfm", depth.values, depth)
    assert (tmp_path / "out.pfm").read_bytes() == data


@pytest.mark.parametrize(
    "data",
    [
        b"P2\r\n3 2 # size\r\n1000\r\n1 2 3\r\n10 0 1000\r\n",
        b"P5 3 2 65535 " + DEPTHS.astype(">u2").tobytes() + b"\n",
        b"Pf\r\n3 2\r\n-1\r\n" + DEPTHS[::-1].astype("<f4").tobytes(),
    ],
)
def test_depth_headers_as_other_tools_write_them(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    np.testing.assert_array_equal(read_depth(tmp_path / "in").values, DEPTHS)


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 1), (1, 1, 2, 3)])
@pytest.mark.parametrize("dtype", ["int64", "float16", "float64"])
def test_npy_depth_keeps_its_shape_and_type(tmp_path, shape, dtype):
    np.save(tmp_path / "in.npy", stored := np.asfortranarray(DEPTHS.reshape(shape), dtype))
    depth = read_depth(tmp_path / "in.npy")
    np.testing.assert_array_equal(depth.values, DEPTHS)
    write_depth(tmp_path / "out.NPY", depth.values, depth)
    np.testing.assert_array_equal(np.load(tmp_path / "out.NPY"), stored, strict=True)


def test_depth_is_grey_and_is_never_converted(tmp_path):
    grey = random_pixels((4, 6), "uint16")
    depth = read_depth(save(tmp_path / "in.png", np.dstack([grey] * 3)))
    np.testing.assert_array_equal(depth.values, grey)
    for name in ("out.jpg", "out.webp", "out.pfm"):
        with pytest.raises(ValueError, match="cannot hold uint16 depths exactly"):
            write_depth(tmp_path / name, grey, depth)
    with pytest.raises(ValueError, match="colour picture"):
        read_depth(save(tmp_path / "colour.png", random_pixels((4, 6, 3))))


@pytest.mark.parametrize(
    "names, chosen",
    [
        ("R G B Z", "Z"),
        ("R G B A Z", "Z"),
        ("Y Z", "Z"),
        ("V.Combined.R V.Combined.G V.Combined.B V.Depth.Z V.Normal.X V.Normal.Z", "V.Depth.Z"),
        ("R G B N.X N.Y N.Z left.Z", "left.Z"),
        ("R G B depth", "depth"),
    ],
)
@pytest.mark.parametrize("grey", [False, True])
def test_openexrs_depth_channel_is_the_only_one_that_changes(tmp_path, names, chosen, grey):
    planes = dict(zip(names.split(), random_pixels((7, 4, 8), "float32"), strict=False))
    if grey:
        planes |= {name: np.ones((4, 8), "float16") for name in planes if name[-1] in "RGB"}
    OpenEXR.File({}, dict(planes)).write(str(tmp_path / "in.exr"))
    depth = read_depth(tmp_path / "in.exr")
    assert write_depth(tmp_path / "out.exr", depth.values + 1, depth) == []
    written = OpenEXR.File(str(tmp_path / "out.exr"), separate_channels=True).channels()
    for name, plane in planes.items():
        np.testing.assert_array_equal(written[name].pixels, plane + (name == chosen), strict=True)
    write_depth(tmp_path / "out.npy", depth.values, depth)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), planes[chosen])


def test_two_depth_channels_are_refused(tmp_path):
    planes = dict(zip(["R", "G", "B", "a.Z", "b.Z"], np.ones((5, 4, 8), "float32"), strict=True))
    OpenEXR.File({}, planes).write(str(tmp_path / "in.exr"))
    with pytest.raises(ValueError, match=r"a\.Z, b\.Z"):
        read_depth(tmp_path / "in.exr")


def save_marked(path, values, mark):
    if path.suffix == ".png":
        Image.fromarray(values).save(path, transparency=mark)
    else:
        tifffile.imwrite(path, values, extratags=[(42113, "s", 0, str(mark))])
    return path


def load_marked(path):
    if path.suffix == ".png":
        with Image.open(path) as image:
            return np.asarray(image), image.info["transparency"]
    with tifffile.TiffFile(path) as tiff:
        return tiff.asarray(), float(tiff.pages.first.tags[42113].value)


@pytest.mark.parametrize("first", [".png", ".tif"])
@pytest.mark.parametrize("second", [".png", ".tif"])
def test_a_files_own_mark_is_a_hole_and_no_depth_becomes_one(tmp_path, first, second):
    depth = read_depth(save_marked(tmp_path / f"in{first}", DEPTHS.astype("uint16"), 3))
    np.testing.assert_array_equal(depth.values.mask, DEPTHS == 3)
    assert write_depth(tmp_path / f"out{second}", depth.values + np.uint16(1), depth) == []
    values, mark = load_marked(tmp_path / f"out{second}")
    assert (values.tolist(), values.dtype, mark) == ([[2, 2, 3], [11, 1, 1001]], "uint16", 3)
    assert "3 marks a hole" in write_depth(tmp_path / "out.npy", depth.values, depth)[-1]


@pytest.mark.parametrize("dtype, mark", [("float32", "3.40282e+38"), ("uint16", "9999")])
def test_the_command_keeps_fills_and_converts_marked_holes(run, tmp_path, dtype, mark):
    noisy = np.random.default_rng(0).normal(2000, 30, (48, 64)).astype(dtype)
    noisy[:20, :30] = noisy[40, 50] = float(mark)
    holes = noisy > 9000
    save_marked(tmp_path / "in.tif", noisy, mark)
    for options in ("--preview", "--fill-holes", "--float"):
        run(f"depth in.tif -o out.tif --sigma 30 --overwrite {options}")
        values, written_mark = load_marked(tmp_path / "out.tif")
        holes[40, 50] = options != "--fill-holes"
        np.testing.assert_array_equal(values == written_mark, holes)
        assert values[~holes].std() < 15
