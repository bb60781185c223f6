import numpy as np
import pytest

from oslo_ext import denoise_panorama
from oslo_ext.data.town_square import panorama_scene
from oslo_ext.jobs.panorama.linear_light import in_compressed_range


@pytest.mark.parametrize("samples", [1, 4, 16])
def test_noisy_light_keeps_its_total_in_every_region(samples):
    clean = (panorama_scene(128) ** 2.2 + 0.01).astype(np.float32)
    clean[20:50, 100:150] *= 100
    noise = np.random.default_rng(0).gamma(samples, 1 / samples, clean.shape)
    noisy = (clean * noise).astype(np.float32)
    denoised = denoise_panorama(noisy, linear=True)
    before, after = (image.reshape(4, 32, 8, 32, 3).sum((1, 3, 4)) for image in (noisy, denoised))
    assert after.sum() == pytest.approx(before.sum(), rel=0.02)
    np.testing.assert_allclose(after, before, rtol=0.06 if samples == 1 else 0.05)
    assert np.abs(denoised / clean - 1).mean() < 0.5 * np.abs(noise - 1).mean()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("wraps", [False, True])
def test_values_that_the_denoiser_leaves_stay_exact(dtype, wraps):
    light = np.array([[0, -0.01, 1e-4, 0.3, 65504, np.inf, np.nan, 0.5, 0.6]], dtype)

    def levelled(values):
        return np.concatenate([values[:, :7], values[:, [7, 7]]], 1)

    result = in_compressed_range(light, levelled, wraps)
    np.testing.assert_array_equal(result[:, :7], light[:, :7], strict=True)
    assert result.sum(where=[False] * 7 + [True] * 2) == pytest.approx(1.1, rel=2e-3)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("sigma", [-1, np.nan, [1, 2], np.ones(3), "5", True])
def test_a_sigma_that_is_not_one_plain_number_is_refused(sigma, linear):
    with pytest.raises((TypeError, ValueError), match="sigma must be"):
        denoise_panorama(np.ones((8, 16)), sigma, linear=linear)


def test_integers_are_not_linear_light():
    with pytest.raises(TypeError, match="must be floats"):
        denoise_panorama(np.ones((8, 16), np.uint8), linear=True)
