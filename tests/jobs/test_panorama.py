"""The jobs' plumbing, on a small untrained network. test_shipped_panorama.py checks quality."""

import healpy
import numpy as np
import pytest
import torch

from oslo_ext import SphereDRUNet, View, denoise_panorama, reorder
from oslo_ext.jobs.blocks import cut
from oslo_ext.jobs.noise_map import for_each_pixel, resampled_noise
from oslo_ext.jobs.panorama import estimate_sigma, passes
from oslo_ext.jobs.panorama.image_blocks import cut_image
from oslo_ext.jobs.sphere import denoise_sphere

DTYPES = ["u1", "u2", ">u2", "i2", "i8", "f2", "f4", "f8"]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return SphereDRUNet(3, (4, 4, 8), 1, scale_kernel=2, residual=True).eval()


def noisy(*shape, sigma=10, seed=0):
    return np.random.default_rng(seed).normal(100, sigma, shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 3), (17, 35, 1), (24, 48, 3)])
def test_shape_and_dtype_are_kept_and_do_not_matter(model, dtype, shape):
    image = noisy(*shape).round().astype(dtype)
    image.flags.writeable = False
    result = denoise_panorama(image[:, ::-1], 10, model=model)
    assert (result.shape, result.dtype) == (shape, image.dtype)
    exact = denoise_panorama(image[:, ::-1].astype(float), 10, model=model)
    np.testing.assert_allclose(result, exact, atol=0.6)
    for unchanged in {"sigma": 0}, {"sigma": 10, "strength": 0}:
        assert np.array_equal(denoise_panorama(image, **unchanged, model=model), image)


@pytest.mark.slow_to_emulate
def test_every_back_end_gives_the_same_photo(model, device):
    image = noisy(24, 48, 3).astype(np.uint16)
    result = denoise_panorama(image, model=model, device=device)
    np.testing.assert_allclose(result, denoise_panorama(image, model=model, device="cpu"), atol=1)
    assert not model.head.weight.is_cuda


@pytest.mark.parametrize(("gain", "offset"), [(1e-30, 0), (1e200, 0), (1, -1e9), (1, -100)])
def test_range_and_sign_do_not_matter(model, gain, offset):
    image = noisy(24, 48, 3)
    moved = (denoise_panorama(image * gain + offset, model=model) - offset) / gain
    np.testing.assert_allclose(moved, denoise_panorama(image, model=model), atol=0.05)


@pytest.mark.parametrize("sigma", [1e-300, 1e300])
def test_no_sigma_overflows(model, sigma):
    assert np.isfinite(denoise_panorama(noisy(8, 16).astype(np.float32), sigma, model=model)).all()


def test_a_small_sigma_makes_a_small_change(model):
    image = noisy(24, 48, 3)
    assert abs(denoise_panorama(image, 1e-3, model=model) - image).max() < 0.05


@pytest.mark.parametrize("width", [64, 128])
def test_a_quarter_turn_commutes(model, width):
    image = noisy(width // 2, width, 3)
    turned = denoise_panorama(np.roll(image, width // 4, 1), model=model)
    expected = np.roll(denoise_panorama(image, model=model), width // 4, 1)
    np.testing.assert_allclose(turned, expected, atol=0.05)


@pytest.mark.parametrize("view", [View(-179, 179), View(10, 40, 50, 80)])
def test_the_ends_of_a_partial_panorama_do_not_meet(model, view):
    image = noisy(64, 256)
    other = image.copy()
    other[:, :8] = image[::-1, :8]
    first, second = (denoise_panorama(x, 10, model=model, view=view) for x in (image, other))
    np.testing.assert_allclose(first[:, -8:], second[:, -8:], atol=0.02)


@pytest.mark.parametrize("wraps", [False, True])
def test_blocks_cover_any_photo_once_and_share_one_size(wraps):
    random = np.random.default_rng(0)
    for height, width in [(1, 1), *random.integers(1, 300, (40, 2)).tolist()]:
        photo, copy = torch.rand(height, width, 1), torch.zeros(height, width, 1)
        blocks = cut_image(photo, wraps, 8, 16, 96**2)
        for block in blocks:
            block.write(copy, block.read(copy) + block.read(photo))
        assert torch.equal(copy, photo)
        ((rows, columns, _),) = {block.read(photo).shape for block in blocks}
        assert rows % 8 == columns % 8 == 0 and rows * columns <= 96**2


@pytest.mark.parametrize("view", [View(0, 40, 0, 30), View(south=-20, north=20)])
def test_blocks_equal_the_whole_view(model, view, monkeypatch):
    image = noisy(150, 290, 3)
    whole = denoise_panorama(image, 10, model=model, view=view)
    monkeypatch.setitem(passes._BLOCK_PIXELS, "cpu", 128**2)
    blocks = denoise_panorama(image, 10, model=model, view=view, device="cpu")
    assert abs(blocks - whole).max() < 1 and (blocks - whole).std() < 0.2


def test_the_ends_of_a_strip_that_goes_all_round_meet(model):
    image, view = noisy(24, 160), View(south=-27, north=27)
    turned = denoise_panorama(np.roll(image, 80, 1), 10, model=model, view=view)
    expected = np.roll(denoise_panorama(image, 10, model=model, view=view), 80, 1)
    np.testing.assert_allclose(turned, expected, atol=0.5)


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((256, 256), View(-20, 20, -20, 20)),
        ((75, 1024), View(south=-13, north=13)),
        ((190, 512), View(south=-45, north=90)),
        ((8, 40_000), None),
    ],
)
def test_the_work_follows_the_photos_size(model, shape, view):
    pixels = []
    model.register_forward_pre_hook(lambda _, inputs: pixels.append(inputs[0].shape[2]))
    denoise_panorama(noisy(*shape).astype(np.uint8), 10, model=model, view=view, device="cpu")
    assert sum(pixels) < 1.9 * np.prod(shape)


def test_strength_is_the_share_of_the_noise_removed(model):
    image = noisy(24, 48, 3)
    half, whole = (denoise_panorama(image, 10, model=model, strength=s) - image for s in (0.5, 1))
    np.testing.assert_allclose(2 * half, whole, atol=1e-3)


def test_values_that_are_not_finite_stay_put(model):
    image = noisy(24, 48, 3).astype(np.float32)
    image[3, 4], image[20, 0, 1] = np.nan, np.inf
    result = denoise_panorama(image, model=model)
    assert np.array_equal(np.isfinite(result), np.isfinite(image))
    assert result[20, 0, 1] == np.inf


@pytest.mark.parametrize(("nside", "side"), [(32, 96), (40, 84), (112, 104)])
def test_blocks_equal_the_whole_sphere(model, nside, side):
    sphere, levels = torch.randn(12 * nside**2, 3), torch.rand(4 * nside - 1) + 1
    with torch.no_grad():
        whole = denoise_sphere(model, sphere, levels)
        blocks = denoise_sphere(model, sphere, levels, max_pixels=side**2)
    torch.testing.assert_close(blocks, whole, atol=1e-4, rtol=0)


def test_blocks_share_few_grids():
    grids = {block.layout(8, torch.device("cpu"))[0] for block in cut(200, 8, 104**2)}
    assert len(grids) == 13


@pytest.mark.parametrize("sigma", [2, 30])
def test_white_noise_is_measured_beside_texture(sigma):
    image = noisy(256, 512, 3, sigma=sigma) + np.linspace(0, 100, 512)[:, None]
    image[:, ::2][:, :100] += noisy(256, 100, 1, sigma=40, seed=1) - 100
    assert estimate_sigma(image) == pytest.approx(sigma, rel=0.04)


def test_correlated_noise_is_measured():
    white = noisy(257, 513, 3)
    blurred = (white[1:, 1:] + white[:-1, 1:] + white[1:, :-1] + white[:-1, :-1]) / 4
    assert 4 < estimate_sigma(blurred) < 10  # its level is 5, but coarse noise is best overstated


def test_bad_arguments_are_named(model):
    image = noisy(8, 16, 3)
    for error, message, arguments in [
        (TypeError, "NumPy array", [torch.ones(8, 16)]),
        (TypeError, "integers or floats", [image > 0]),
        (ValueError, "leave alpha out", [np.ones((8, 16, 4))]),
        (ValueError, "sigma must be", [image, -1]),
        (ValueError, "sigma must be", [image, np.nan]),
    ]:
        with pytest.raises(error, match=message):
            denoise_panorama(*arguments, model=model)
    with pytest.raises(ValueError, match="not a device"):
        denoise_panorama(image, model=model, device="gpu")


def test_the_noise_map_follows_the_density_of_pixels():
    nside, area = 6, 0.01
    levels = for_each_pixel(resampled_noise(2.0, area, nside, torch.device("cpu")))
    colatitude = healpy.pix2ang(nside, np.arange(12 * nside**2))[0]
    expected = 2 * np.sqrt(area * np.sin(colatitude) / healpy.nside2pixarea(nside))
    np.testing.assert_allclose(reorder(levels[:, 0], "xy", "ring"), expected, 1e-5)


def test_white_noise_is_measured_under_grey_texture_that_covers_everything():
    image = noisy(128, 256, 3, sigma=5) + noisy(128, 256, 1, sigma=12, seed=1)
    assert estimate_sigma(image) == pytest.approx(5, rel=0.15)
