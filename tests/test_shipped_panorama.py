"""What the shipped SphereDRUNet must do, on a generated scene."""

import numpy as np
import pytest
import torch

from oslo_ext import denoise_panorama
from oslo_ext.cli.scenes import panorama_scene
from oslo_ext.metrics import ws_psnr
from oslo_ext.training.camera import photograph
from oslo_ext.training.draws import Draws
from oslo_ext.training.panorama_scores import with_white_noise


@pytest.fixture(scope="module")
def clean():
    return panorama_scene(192)


@pytest.mark.parametrize("grey", [False, True])
def test_white_noise_is_removed_with_or_without_sigma(clean, grey):
    clean = clean.mean(2) if grey else clean
    noisy = with_white_noise(clean, 30, 0)
    given, estimated = (ws_psnr(denoise_panorama(noisy, s), clean) for s in (30 / 255, None))
    assert given > ws_psnr(noisy, clean) + 8
    assert estimated > given - 0.2


def test_oversampling_keeps_more_of_a_sharp_photo(clean):
    noisy = with_white_noise(clean, 10, 0)
    low, high = (ws_psnr(denoise_panorama(noisy, oversampling=x), clean) for x in (0.85, 1.3))
    assert high > low


def test_no_latitude_lets_noise_back_into_a_plain_sky():
    sky = np.full((512, 1024, 3), 0.5, np.float32)
    error = denoise_panorama(with_white_noise(sky, 30, 0), 30 / 255) - sky
    speckle = np.square(np.diff(error, axis=0, prepend=error[:1])).reshape(16, -1).mean(1) ** 0.5
    assert speckle.max() < 0.04 * 30 / 255


def test_camera_noise_is_removed(clean):
    image = torch.from_numpy(clean).permute(2, 0, 1)
    noisy = photograph(image, 0.05, Draws([0], image.device)).permute(1, 2, 0).numpy()
    assert ws_psnr(denoise_panorama(noisy), clean) > ws_psnr(noisy, clean) + 3


def test_a_clean_photo_is_not_harmed(clean):
    assert ws_psnr(denoise_panorama(clean), clean) > 42


@pytest.mark.parametrize("sigma", [None, 5, 50])
def test_a_constant_stays_constant(sigma):
    photo = np.full((64, 128, 3), (250, 128, 3), np.uint8)
    np.testing.assert_allclose(denoise_panorama(photo, sigma), photo, atol=1, rtol=0)


def test_neither_pole_takes_the_colour_of_the_other():
    photo = np.repeat(np.uint8([230, 20]), 64 * 256).reshape(128, 256)
    result = denoise_panorama(photo, 20).astype(int)
    assert abs(result - photo)[np.r_[:8, -8:0]].max() <= 1
