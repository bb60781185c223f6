"""The jobs' plumbing, on a small untrained network. test_shipped_panorama.py checks quality."""

import healpy
import numpy as np
import pytest
import torch

from oslo_ext import SphereDRUNet, View, denoise_panorama, reorder
from oslo_ext.jobs import panorama
from oslo_ext.jobs.blocks import cut
from oslo_ext.jobs.noise_map import for_each_pixel, resampled_noise
from oslo_ext.jobs.panorama import estimate_sigma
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


@pytest.mark.parametrize("width", [48, 100])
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


def test_skipped_blocks_are_not_seen(model, monkeypatch):
    image, view, answers = noisy(220, 60), View(0, 6, 0, 22), []
    shows = panorama._shows
    monkeypatch.setattr(
        panorama, "_shows", lambda *args: answers.append(shows(*args)) or answers[-1]
    )
    some = denoise_panorama(image, 10, model=model, view=view)
    assert 0 < sum(answers) < len(answers) / 2
    monkeypatch.setattr(panorama, "_shows", lambda *args: True)
    assert np.array_equal(some, denoise_panorama(image, 10, model=model, view=view))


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
    assert estimate_sigma(blurred) == pytest.approx(5, rel=0.15)


def test_bad_arguments_are_named(model):
    image = noisy(8, 16, 3)
    for error, message, arguments in [
        (TypeError, "NumPy array", [torch.ones(8, 16)]),
        (TypeError, "integers or floats", [image > 0]),
        (ValueError, "leave alpha out", [np.ones((8, 16, 4))]),
        (ValueError, "sigma must be", [image, -1]),
        (ValueError, "sigma must be", [image, np.nan]),
        (ValueError, "limit is 32768", [np.ones((2, 40000), np.uint8)]),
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
    assert estimate_sigma(image) == pytest.approx(5, rel=0.05)
