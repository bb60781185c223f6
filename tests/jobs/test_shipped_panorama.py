"""What the shipped SphereDRUNet must do, on a generated scene."""

import cv2
import numpy as np
import pytest
import torch

from oslo_ext import SphereDRUNet, View, denoise_panorama
from oslo_ext.data.camera import photograph
from oslo_ext.data.draws import Draws, with_noise
from oslo_ext.data.town_square import panorama_scene
from oslo_ext.evaluation.panorama_scores import with_white_noise
from oslo_ext.jobs.panorama import estimate_sigma
from oslo_ext.jobs.panorama.noise import sample_patches, working_scale
from oslo_ext.metrics import ws_psnr
from oslo_ext.models.planar import load_denoiser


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
    assert speckle[1:-1].max() < 0.04 * 30 / 255
    assert speckle.max() < 0.06 * 30 / 255  # a viewer averages many pixels of the poles' rows


def test_camera_noise_is_removed(clean):
    image = torch.from_numpy(clean).permute(2, 0, 1)
    noisy = photograph(image, 0.05, Draws([0], image.device)).permute(1, 2, 0).numpy()
    assert ws_psnr(denoise_panorama(noisy), clean) > ws_psnr(noisy, clean) + 2.5


@pytest.fixture(scope="module")
def gravel(clean):
    """The scene under a grey texture that is strong down to single pixels."""
    grains = cv2.GaussianBlur(np.random.default_rng(1).normal(0, 0.25, (96, 192)), None, 0.6)
    return (clean[::2, ::2] * (1 + grains[..., None])).clip(0, 1).astype(np.float32)


def test_a_clean_photo_is_not_harmed(clean, gravel):
    assert min(ws_psnr(denoise_panorama(photo), photo) for photo in (clean, gravel)) > 50


@pytest.mark.parametrize("view", [None, View(0, 60, 0, 30)])
@pytest.mark.parametrize(("sigma", "gain"), [(0.1, -0.01), (0.3, -0.01), (2, 0), (10, 2)])
def test_fine_texture_is_never_left_worse(gravel, sigma, gain, view):
    noisy = with_white_noise(gravel, sigma, 0)
    for told in sigma / 255, None:
        result = denoise_panorama(noisy, told, view=view)
        assert ws_psnr(result, gravel) > ws_psnr(noisy, gravel) + gain


def test_faint_noise_in_a_smooth_16_bit_photo_is_not_overestimated(clean):
    steps = np.rint(clean[60:124, :128] * 200) * 257 + 5000
    smooth = cv2.resize(steps, None, fx=4, fy=4, interpolation=cv2.INTER_CUBIC)
    assert estimate_sigma(with_noise(smooth, 20, 0).astype(np.uint16)) < 40


def test_a_soft_photo_is_denoised_on_fewer_pixels(clean):
    soft = cv2.GaussianBlur(with_white_noise(clean, 30, 0), None, 1)
    photos = soft, with_white_noise(soft, 8, 1)
    scales = [working_scale(sample_patches(torch.from_numpy(x)), 8 / 255) for x in photos]
    assert scales == [0.75, 1]


@pytest.mark.parametrize("sigma", [None, 5, 50])
def test_a_constant_stays_constant(sigma):
    photo = np.full((64, 128, 3), (250, 128, 3), np.uint8)
    np.testing.assert_allclose(denoise_panorama(photo, sigma), photo, atol=1, rtol=0)


def test_neither_pole_takes_the_colour_of_the_other():
    photo = np.repeat(np.uint8([230, 20]), 64 * 256).reshape(128, 256)
    result = denoise_panorama(photo, 20).astype(int)
    assert abs(result - photo)[np.r_[:8, -8:0]].max() <= 1


def test_the_large_network_is_better_and_is_the_default_on_a_gpu_alone(clean):
    noisy = with_white_noise(clean, 30, 0)
    compact, large = (
        ws_psnr(denoise_panorama(noisy, 30 / 255, model=load_denoiser(name)), clean)
        for name in ("compact", "large")
    )
    assert large > compact
    widths = [SphereDRUNet.default_for(torch.device(d)).head.out_channels for d in ("cpu", "cuda")]
    assert widths == [32, 64]
    with pytest.raises(ValueError, match="compact and large"):
        SphereDRUNet.pretrained("huge")


@pytest.mark.parametrize(("blank", "rows"), [(0, np.r_[:24, 104:192]), (255, np.r_[:110])])
def test_blank_areas_do_not_switch_the_denoiser_off(clean, blank, rows):
    noisy = np.rint(with_white_noise(clean, 12, 0).clip(0, 1) * 255).astype(np.uint8)
    rest = np.setdiff1d(np.arange(192), rows)
    before = np.square(noisy / 255 - clean)[rest].mean()
    noisy[rows] = blank
    measured, given = (
        np.square(denoise_panorama(noisy, sigma) / 255 - clean)[rest].mean() for sigma in (None, 12)
    )
    assert 10 * np.log10(measured / given) < 0.2 and measured < before / 3
    assert (denoise_panorama(noisy)[rows] == blank).all()


def test_a_drawing_has_no_noise():
    drawing = np.full((256, 512, 3), 255, np.uint8)
    drawing[100:160:7, :300], drawing[90:170, 30:300:23] = 0, (200, 0, 0)
    with pytest.warns(UserWarning, match="no noise was found"):
        assert np.array_equal(denoise_panorama(drawing), drawing)


@pytest.mark.parametrize("linear", [False, True])
def test_grey_stored_as_rgb_stays_grey(clean, linear):
    grey = with_white_noise(clean[::2, ::2].mean(2), 20, 0)
    result = denoise_panorama(np.dstack([grey] * 3), linear=linear)
    assert np.array_equal(result, np.dstack([denoise_panorama(grey, linear=linear)] * 3))


def test_weights_that_overflow_are_an_error_and_not_a_black_photo():
    model = SphereDRUNet.pretrained()
    for weight in model.parameters():
        weight.data *= 1e4
    with pytest.raises(ValueError, match="not finite"):
        denoise_panorama(
            np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8), 10, model=model
        )


def test_a_photo_that_comes_back_the_same_is_reported_so():
    outcomes = []
    denoise_panorama(np.full((32, 64, 3), (9, 90, 200), np.uint8), 20, report=outcomes.append)
    assert [bool(outcome.unchanged) for outcome in outcomes] == [True]
