"""denoise_depth with the shipped weights, on generated scenes."""

import numpy as np
import pytest
import torch

from oslo_ext import PCNN, SRCNN, denoise_depth
from oslo_ext.jobs import depth as depth_job
from oslo_ext.jobs.depth_noise import estimate_noise


def scene(height=72, width=96):
    """A sloping wall with a ball and a box before it, in millimetres."""
    y, x = np.indices((height, width)) / height
    ball = (x - 0.4) ** 2 + (y - 0.5) ** 2
    depth = np.where(ball < 0.07, 2000 + 900 * ball, 2400 + 150 * x - 60 * y)
    return np.where((abs(x - 1) < 0.15) & (abs(y - 0.6) < 0.25), 2330, depth)


def with_noise(clean, sigma, seed=0):
    return clean + sigma * np.random.default_rng(seed).standard_normal(clean.shape)


def rms(error):
    return np.sqrt(np.mean(np.square(error)))


def scattered(shape, share):
    return np.random.default_rng(1).random(shape) < share


@pytest.mark.parametrize("sigma", [20, None])
def test_noise_falls_sixfold(sigma):
    clean = scene()
    assert rms(denoise_depth(with_noise(clean, 20), sigma) - clean) < 20 / 6


def test_every_shipped_network_works():
    clean = scene()
    for model in (SRCNN.pretrained(), PCNN.pretrained(bilateral=False)):
        assert rms(denoise_depth(with_noise(clean, 20), 20, model=model) - clean) < 20 / 5


def test_the_callers_model_stays_on_its_device(monkeypatch):
    seen = []
    monkeypatch.setattr(depth_job, "pick_device", torch.device)
    monkeypatch.setattr(depth_job, "_change", lambda d, _, model, __: seen.append(model) or 0 * d)
    model = PCNN.pretrained()
    for device in ("meta", "cpu"):
        denoise_depth(scene(9, 9), 20, model=model, device=device)
    assert seen[0].first.head.weight.is_meta and seen[1] is model
    assert all(weight.is_cpu for weight in model.parameters())


def test_a_model_of_another_type_runs_as_float32_and_keeps_its_type():
    noisy, model = with_noise(scene(30, 40), 20), PCNN.pretrained().double()
    np.testing.assert_array_equal(denoise_depth(noisy, 20, model=model), denoise_depth(noisy, 20))
    assert model.first.head.weight.dtype == torch.float64
    with pytest.raises(TypeError, match="a PCNN or an SRCNN, not str"):
        denoise_depth(noisy, model="pcnn.safetensors")


@pytest.mark.parametrize("sigma", [2, 15, 50])
@pytest.mark.parametrize("told", [True, False])
def test_a_high_step_stays_a_step(sigma, told):
    y, x = np.indices((64, 64))
    side = x + 0.3 * y - 40.5
    clean = np.where(side > 0, 3000.0, 1000.0)
    noisy = with_noise(clean, sigma)
    out = denoise_depth(noisy, sigma if told else None)
    assert not ((out > 1150) & (out < 2850)).any()
    near = abs(side) < 5
    assert rms((out - clean)[near]) < rms((noisy - clean)[near]) / 2


@pytest.mark.parametrize("sigma", [20, None])
@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (7, 1e9), (1e-30, 0), (1e30, 0)])
def test_unit_and_offset_do_not_matter(sigma, scale, offset):
    noisy = with_noise(scene(40, 48), 20)
    moved = denoise_depth(noisy * scale + offset, sigma and sigma * scale, device="cpu")
    expected = denoise_depth(noisy, sigma, device="cpu")
    np.testing.assert_allclose((moved - offset) / scale, expected, rtol=0, atol=0.02)


@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "i4", "i8", "f2", "f4", "f8"])
def test_dtype_and_input_are_kept(dtype):
    clean = scene(30, 40) / 12
    noisy = with_noise(clean, 4).astype(dtype)[::-1]
    noisy.flags.writeable = False
    out = denoise_depth(noisy)
    assert out.dtype == noisy.dtype and out.shape == noisy.shape
    assert rms(out - clean[::-1]) < 2


def test_holes_stay_and_what_they_hold_does_not_matter():
    clean = scene()
    noisy, holes = with_noise(clean, 20), scattered(clean.shape, 0.2)
    markers = np.resize([0, -5, np.nan, np.inf, -np.inf], clean.shape)
    out = denoise_depth(np.where(holes, markers, noisy))
    np.testing.assert_array_equal(out[holes], markers[holes])
    assert rms((out - clean)[~holes]) < 20 / 5
    by_mask = denoise_depth(noisy, valid=~holes)
    np.testing.assert_array_equal(by_mask, np.where(holes, noisy, out))
    masked = denoise_depth(np.ma.array(noisy, mask=holes))
    assert np.array_equal(masked.data, by_mask) and np.array_equal(masked.mask, holes)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sigma", [20, None])
def test_the_largest_float_as_a_marker_harms_nothing(dtype, sigma):
    clean = scene()
    noisy = with_noise(clean, 20).astype(dtype)
    noisy[:, :20] = np.finfo(dtype).max
    out = denoise_depth(noisy, sigma)
    assert np.array_equal(out[:, :20], noisy[:, :20])
    assert rms((out - clean)[:, 20:]) < 20 / 5


def test_valid_lets_zero_and_negative_values_count():
    noisy = with_noise(np.zeros((40, 40)), 1)
    assert rms(denoise_depth(noisy, 1, np.ones(noisy.shape, bool))) < 0.15


def test_no_pixel_becomes_a_hole():
    ramp = np.maximum(with_noise(np.indices((40, 40))[1] * 2.0 - 20, 3), 1).astype(np.uint8)
    assert denoise_depth(ramp, 10).min() >= 1


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (50, 1), (2, 2), (0, 4)])
@pytest.mark.parametrize("sigma", [1, None])
def test_tiny_maps(shape, sigma):
    noisy = with_noise(np.full(shape, 100.0), 1)
    out = denoise_depth(noisy, sigma, fill_holes=True)
    assert out.shape == shape and (abs(out - 100) < 3).all()


def test_maps_without_noise_or_without_depth_come_back_unchanged():
    y, x = np.indices((80, 80))
    boxes = np.where(np.hypot(x - 40, y - 40) < 25, 1000, 3000).astype(np.uint16)
    for depth in (boxes, 5 + 0.1 * x + 0.37 * y, np.full((9, 9), 7.0), np.zeros((9, 9))):
        np.testing.assert_allclose(denoise_depth(depth), depth, rtol=1e-12)
    noisy = with_noise(scene(9, 9), 5)
    assert np.array_equal(denoise_depth(noisy, 0), noisy)


def test_noise_that_grows_with_distance_is_measured():
    clean = np.broadcast_to(np.linspace(1000, 4000, 300), (200, 300))
    curve = estimate_noise(with_noise(clean, 2e-6 * clean**2))
    np.testing.assert_allclose(curve.sigmas, 2e-6 * curve.depths**2, rtol=0.15)
    np.testing.assert_allclose(curve.to_depth(curve.to_noise_units(clean)), clean)


def test_a_structured_light_sensors_terraces_are_smoothed():
    y, x = np.indices((96, 128))
    disparity = 120 + 0.11 * x + 0.06 * y
    clean, measured = 3e5 / disparity, (3e5 / with_noise(disparity, 0.2).round()).astype(np.uint16)
    assert rms(denoise_depth(measured) - clean) < rms(measured - clean) / 3


def test_small_holes_are_filled_from_one_side():
    clean = np.where(np.indices((64, 64))[1] < 30, 1000.0, 3000.0)
    noisy = with_noise(clean, 10)
    noisy[4:14, 25:36], noisy[20, 50], noisy[30:60, 15:45] = 0, np.nan, 0
    plain, filled = denoise_depth(noisy), denoise_depth(noisy, fill_holes=True)
    assert (np.minimum(abs(filled[:30] - 1000), abs(filled[:30] - 3000)) < 15).all()
    assert (filled[30:60, 15:45] == 0).all()
    assert np.array_equal(filled[noisy > 0], plain[noisy > 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((4, 4, 3)),), "height, width"),
        (([[1.0]],), "NumPy array"),
        ((np.ones((4, 4), bool),), "integers or floats"),
        ((np.ones((4, 4)), -1), "sigma"),
        ((np.ones((4, 4)), np.nan), "sigma"),
        ((np.ones((4, 4)), 1, np.ones((4, 3), bool)), "valid must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        denoise_depth(*arguments)
