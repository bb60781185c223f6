"""The commands, end to end. Tests of file handling use --sigma 0, and so need no network."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import ENVIRONMENT, exif, files, gpano, load, random_pixels, save, save_tagged

import oslo_ext
from oslo_ext.data.town_square import depth_scene, panorama_scene
from oslo_ext.jobs.panorama import estimate_sigma

PHOTO = random_pixels((8, 16, 3))


def noisy_scene(height=64, sigma=20):
    clean = 255 * panorama_scene(height)
    noise = np.random.default_rng(0).normal(0, sigma, clean.shape)
    return clean, np.rint(clean + noise).clip(0, 255).astype(np.uint8)


def rms(first, second):
    return np.sqrt(np.mean(np.subtract(first, second, dtype=float) ** 2))


def test_help_needs_no_torch():
    script = """if True:
        import contextlib, sys
        sys.orig_argv[-1] = "bin/oslo-ext"
        from oslo_ext.cli import main
        commands = ["", "denoise", "depth", "demo", "info"]
        commands += [f"{a} {b}" for a in ("train", "evaluate") for b in ("panorama", "depth")]
        for command in commands:
            with contextlib.suppress(SystemExit):
                sys.exit(main([*command.split(), "--help"]))
        assert "torch" not in sys.modules
    """
    done = subprocess.run(
        [sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True, encoding="utf-8"
    )
    assert (done.returncode, done.stderr, done.stdout.count("usage: oslo-ext")) == (0, "", 9)


def test_version_and_info(run):
    assert run("--version").out == f"oslo-ext {oslo_ext.__version__}\n"
    assert re.search(r"CPU kernels +(avx512|avx2|neon|portable)", run("info").out)


@pytest.mark.parametrize(
    "arguments, error",
    [
        ("in.png", "required: -o"),
        ("in.png -o out.png --sigma -1", "0 or more"),
        ("in.png -o out.png --sigma nan", "0 or more"),
        ("in.png -o out.png --sigma 2570", "255 is white"),
        ("in.png -o out.png --fov 360x120+60", "not a part of the sphere"),
        ("in.png -o out.png --device abacus", "not a device"),
        ("in.png -o out.png --weights none.safetensors", "none.safetensors"),
        ("none.png -o out.png", "none.png: No such file"),
        ("in.png -o out.gif", "one of the extensions"),
        ("in.png -o none/out.png", "does not exist"),
        ("in.png -o square.png/out.png", "is a file"),
        ("in.png -o in.png", "--overwrite"),
        ("in.png -o out.png --preview out.png", "both the result and its preview"),
        ("in.png -o out.png --preview in.png --overwrite", "one of the inputs"),
        ("in.png -o out.png --preview look.exr", "a preview is written as"),
        ("--preview square.png in.png -o out/", "--preview after the inputs"),
        ("--preview square.png in.png -o out/ --overwrite", "--preview after the inputs"),
        ("in.png square.png -o out.png", "need a folder"),
        ("square.png -o out.png", "not 2:1.*--stereo.*--fov"),
        ("in.png -o out.png --stereo", "each eye is 16x4, not 2:1"),
        (". -o out --include *.tif", "no files that match"),
    ],
)
def test_refusals_are_one_line_and_write_nothing(run, arguments, error):
    save(Path("in.png"), PHOTO)
    save(Path("square.png"), PHOTO[:, :8])
    assert run(f"denoise {arguments}", error=error).err.count("\n") == 1
    assert files() == ["in.png", "square.png"]


@pytest.mark.parametrize(
    "name, dtype",
    [("a.png", "uint16"), ("a.webp", "uint8"), ("a.tif", "float32"), ("a.hdr", "float32")],
)
def test_sigma_zero_changes_nothing(run, name, dtype):
    pixels = random_pixels((8, 16, 3), dtype)
    source = save(Path(name), pixels**9 * 5000 if dtype == "float32" else pixels)
    assert run(f"denoise {name} -o out/ --sigma 0 --quiet") == ("", "")
    np.testing.assert_array_equal(load(Path("out", name)), load(source), strict=True)


def test_sigma_means_the_same_at_any_bit_depth_and_alpha_is_untouched(run):
    clean, noisy = noisy_scene()
    alpha = random_pixels(noisy.shape[:2], "uint16")
    save(Path("in/8.png"), noisy)
    save(Path("in/16.png"), np.dstack([noisy * np.uint16(257), alpha]))
    run("denoise in -o out --sigma 20 --preview")
    shallow, deep = load(Path("out/8.png")), load(Path("out/16.png"))
    assert rms(shallow, clean) < 0.8 * rms(noisy, clean)
    assert np.abs(deep[..., :3] / 257 - shallow).max() < 1
    np.testing.assert_array_equal(deep[..., 3], alpha)
    assert load(Path("out/8.png.preview.png")).shape[1] > 1600


def test_each_line_gives_the_sigma_or_why_nothing_changed(run):
    save(Path("in/noisy.png"), noisy_scene()[1] * np.uint16(257))
    save(Path("in/flat.png"), np.full((8, 16), 90, np.uint8))
    flat, noisy, _ = run("denoise in -o out").out.splitlines()
    assert "(unchanged: no noise" in flat
    printed = float(re.search(r"\(sigma ([\d.]+), measured", noisy)[1])
    assert printed == pytest.approx(estimate_sigma(noisy_scene()[1]), rel=0.01)
    assert "(sigma 12, given" in run("denoise in/noisy.png -o a.png --sigma 12").out
    assert "(unchanged: sigma is 0" in run("denoise in/noisy.png -o b.png --sigma 0").out
    assert "warning: in/flat.png: unchanged: no noise" in run("denoise in/flat.png -o c.png -q").err


@pytest.mark.parametrize(
    "tags", [b"", gpano(64, 32, 64, 0), gpano(64, 64, 64, 0).replace(b'"32"', b'"64"')]
)
def test_each_eye_of_a_stereo_photo_is_a_sphere_of_its_own(run, tags):
    eyes = [noisy_scene(32, sigma)[1] for sigma in (10, 20)]
    save_tagged(Path("in.webp"), np.vstack(eyes), lossless=True, xmp=tags)
    assert "lower eye sigma 15" in run("denoise in.webp -o out.png --stereo --sigma 15").out
    expected = [oslo_ext.denoise_panorama(eye, 15) for eye in eyes]
    np.testing.assert_array_equal(load(Path("out.png")), np.vstack(expected))


def test_orientation_and_gpano_place_the_photo(run):
    strip = noisy_scene()[1][16:40, :96]
    save(Path("plain.png"), strip)
    tags = {"exif": exif(6), "xmp": gpano(960, 240, 1280, 160)}
    save_tagged(Path("tagged.webp"), np.rot90(strip), lossless=True, **tags)
    run("denoise plain.png -o a.png --sigma 20 --fov 270x67.5+11.25")
    run("denoise tagged.webp -o b.webp --sigma 20")
    assert rms(load(Path("a.png")), strip) > 5
    np.testing.assert_array_equal(Image.open("b.webp"), np.rot90(load(Path("a.png"))))


@pytest.mark.parametrize("shape", [(1, 2), (3, 5, 3), (17, 35)])
def test_odd_and_tiny_photos(run, shape):
    save(Path("in.png"), np.full(shape, 90, np.uint8))
    run("denoise in.png -o out.png --preview")
    np.testing.assert_allclose(load(Path("out.png")), np.full(shape, 90), atol=1)


def test_hdr_is_denoised_at_any_exposure_and_keeps_its_sun(run):
    clean, noisy = ((image / 255).astype(np.float32) ** 2.2 for image in noisy_scene(128))
    noisy[10:12, 30:32] = 50_000
    for name, exposure in (("a", 1), ("b", 1024)):
        save(Path(f"in/{name}.pfm"), noisy * exposure)
    run("denoise in -o out --sigma 16 --preview")
    denoised = load(Path("out/a.pfm"))
    np.testing.assert_allclose(denoised[10:12, 30:32], 50_000, rtol=0.01)
    np.testing.assert_allclose(load(Path("out/b.pfm")), 1024 * denoised, rtol=1e-4)
    assert rms(denoised[14:], clean[14:]) < 0.9 * rms(noisy[14:], clean[14:])
    np.testing.assert_allclose(denoised, oslo_ext.denoise_panorama(noisy, 16 / 255, linear=True))


def test_depth_keeps_type_units_and_holes(run):
    clean = depth_scene(96, 128)
    noise = np.random.default_rng(0).normal(0, 30, clean.shape)
    noisy = np.where(clean > 0, clean + noise, 0).round().astype(np.uint16)
    noisy[50, 60] = 0
    save(Path("in.png"), noisy)
    run("depth in.png -o out.png --sigma 30 --preview look.jpg")
    denoised, known = load(Path("out.png")), noisy > 0
    assert denoised.dtype == np.uint16
    np.testing.assert_array_equal(denoised > 0, known)
    assert rms(denoised[known], clean[known]) < 20
    assert load(Path("look.jpg")).ndim == 3

    run("depth in.png -o filled.tif --fill-holes")
    assert abs(load(Path("filled.tif"))[50, 60] - clean[50, 60]) < 100
    run("depth look.jpg -o wrong.png", error="colour picture")


def test_depth_as_float_and_without_outliers(run):
    noisy = np.random.default_rng(0).normal(2000, 3, (40, 48)).round().astype(np.uint16)
    noisy[5, 5], noisy[20:23, 20:23] = 65535, 900
    save(Path("in.png"), noisy)
    run("depth in.png -o out.png --float", error="use .tif")
    run("depth in.png -o out.tif --float --remove-outliers --strength 1.5")
    out, good = load(Path("out.tif")), abs(noisy - 2000.0) < 50
    assert out.dtype == np.float32 and (out[good] % 1).any()
    np.testing.assert_array_equal(out > 0, good)
    assert abs(out[good] - 2000).max() < 1.5


def test_the_largest_16_bit_depth_marks_a_hole_as_zero_does(run):
    noisy = np.random.default_rng(0).normal(2000, 30, (48, 64)).astype(np.uint16)
    holes = np.zeros(noisy.shape, bool)
    holes[:20, :30] = holes[40, 50] = True
    for mark in (0, 65535):
        save(Path(f"in/{mark}.png"), np.where(holes, np.uint16(mark), noisy))
    for options in ("", "--fill-holes"):
        run(f"depth in -o out --overwrite {options}")
        zeros = load(Path("out/0.png"))
        assert (zeros[0, 0], zeros[40, 50] > 0) == (0, bool(options))
        expected = np.where(zeros == 0, np.uint16(65535), zeros)
        np.testing.assert_array_equal(load(Path("out/65535.png")), expected, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "float32"])
def test_depth_of_any_type_comes_back_as_it_was(run, dtype):
    np.save("in.npy", stored := random_pixels((6, 8), dtype))
    run("depth in.npy -o out.npy --sigma 0 --preview")
    np.testing.assert_array_equal(np.load("out.npy"), stored, strict=True)


def test_the_demo_improves_both_scenes_and_replaces_nothing(run):
    Path("oslo-ext-demo").mkdir()
    printed = run("demo --width 256").out
    scores = re.findall(r"([\d.]+) \w+ before, ([\d.]+) \w+ after", printed)
    (noisy_db, denoised_db), (noisy_mm, denoised_mm) = np.array(scores, float)
    assert denoised_db > noisy_db + 5
    assert denoised_mm < noisy_mm / 2
    assert files() == ["oslo-ext-demo-2/depth.png", "oslo-ext-demo-2/panorama.png"]
    run("demo -o oslo-ext-demo-2", error="--overwrite")
