"""denoise_depth with the shipped weights, on generated scenes."""

import cv2
import numpy as np
import pytest
import torch

from oslo_ext import PCNN, SRCNN, DepthNoise, denoise_depth, estimate_depth_noise
from oslo_ext.jobs.devices import placed_on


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
    for model in (SRCNN.pretrained(), PCNN.pretrained(bilateral=False), PCNN.for_sensors()):
        assert rms(denoise_depth(with_noise(clean, 20), 20, model=model) - clean) < 20 / 5


def test_the_callers_model_stays_on_its_device():
    model = PCNN.pretrained()
    denoise_depth(scene(9, 9), 20, model=model)
    assert placed_on(torch.device("meta"), model).first.head.weight.is_meta
    assert placed_on(torch.device("cpu"), model) is model
    assert all(weight.is_cpu for weight in model.parameters())


def test_a_model_of_another_type_runs_as_float32_and_keeps_its_type():
    noisy, model = with_noise(scene(30, 40), 20), PCNN.pretrained().double()
    expected = denoise_depth(noisy, 20, model=PCNN.pretrained())
    np.testing.assert_array_equal(denoise_depth(noisy, 20, model=model), expected)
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
    out = denoise_depth(noisy, sigma, remove_outliers=True, fill_holes=True)
    assert out.shape == shape and (abs(out - 100) < 3).all()


def test_maps_without_noise_or_without_depth_come_back_unchanged():
    y, x = np.indices((80, 80))
    boxes = np.where(np.hypot(x - 40, y - 40) < 25, 1000, 3000).astype(np.uint16)
    for depth in (boxes, 5 + 0.1 * x + 0.37 * y, np.full((9, 9), 7.0), np.zeros((9, 9))):
        with pytest.warns(UserWarning, match="unchanged: it shows no noise"):
            assert np.array_equal(denoise_depth(depth), depth)
    noisy = with_noise(scene(9, 9), 5)
    assert np.array_equal(denoise_depth(noisy, 0), noisy)


def test_noise_that_grows_with_distance_is_measured():
    clean = np.broadcast_to(np.linspace(1000, 4000, 300), (200, 300))
    noise = estimate_depth_noise(with_noise(clean, 2e-6 * clean**2))
    np.testing.assert_allclose(noise.at(clean[0, 10:-10]), 2e-6 * clean[0, 10:-10] ** 2, rtol=0.15)
    assert noise.wide == (0, 0)
    depths = torch.arange(500, 5000).double()
    units, sigma = noise.in_noise_units(depths)
    np.testing.assert_allclose(units.diff() * sigma[1:], 1, rtol=3e-3)
    np.testing.assert_allclose(sigma, noise.at(depths.numpy()))


def test_clutter_is_not_noise():
    random, clean = np.random.default_rng(0), np.full((120, 160), 2000.0)
    for x, y, depth in random.integers((0, 0, 1800), (160, 120, 2200), (120, 3)).tolist():
        cv2.circle(clean, (x, y), 11, depth, -1)
    assert estimate_depth_noise(with_noise(clean, 1)).sigmas == pytest.approx((1, 1), rel=0.15)


@pytest.mark.parametrize("pattern", ["scattered", "scan lines", "one corner"])
def test_a_map_with_few_valid_pixels_is_denoised(pattern):
    clean = scene(120, 160)
    y, x = np.indices(clean.shape)
    valid = {"scan lines": y % 20 == 3, "one corner": (y < 30) & (x < 32)}
    valid = valid.get(pattern, scattered(clean.shape, 0.05))
    outcomes = []
    out = denoise_depth(with_noise(clean, 20) * valid, report=outcomes.append)
    assert outcomes[0].sigma == pytest.approx(20, rel=0.15)
    assert rms((out - clean)[valid]) < 0.9 * 20


def test_the_largest_16_bit_value_is_a_hole_unless_it_is_called_valid():
    noisy = with_noise(np.full((20, 30), 65500), 20).clip(max=65535).astype(np.uint16)
    marked = noisy == 65535
    assert np.array_equal(denoise_depth(noisy) == 65535, marked) and marked.any()
    assert denoise_depth(noisy, valid=np.ones(noisy.shape, bool)).max() < 65535


def test_broken_weights_are_an_error():
    model = PCNN.pretrained()
    model.second.tail.bias.data.fill_(np.nan)
    with pytest.raises(ValueError, match="not finite"):
        denoise_depth(scene(9, 9), 20, model=model)


@pytest.mark.parametrize("enlarged", [False, True])
def test_noise_that_is_many_pixels_wide_is_removed(enlarged):
    white = with_noise(np.zeros((120, 160)), 1)
    wide = cv2.resize(white[:30, :40], (160, 120)) if enlarged else cv2.GaussianBlur(white, None, 3)
    assert rms(denoise_depth(1500 + 5 * wide / wide.std()) - 1500) < 1.5


@pytest.mark.parametrize("distance", [1000, 4000])
def test_relief_that_is_alone_at_its_distance_is_not_noise(distance):
    y, x = np.indices((240, 320))
    patch = (abs(x - 160.5) < 24) & (abs(y - 120.5) < 24)
    clean = np.where(patch, distance + 10 * np.sin(0.8 * x) * np.sin(0.8 * y), 2500)
    assert estimate_depth_noise(with_noise(clean, 1)).sigmas == pytest.approx((1, 1), rel=0.05)
    around = np.s_[90:150, 130:190]
    out = denoise_depth(with_noise(clean[around], 1), 1)
    assert rms((out - clean[around])[patch[around]]) < 0.9


def test_wide_terraces_count_as_half_their_height_and_are_smoothed():
    disparity = 20 + np.indices((40, 320))[1] / 16
    clean, terraces = 33000 / disparity, np.rint(33000 / np.rint(disparity))
    assert rms(denoise_depth(terraces) - clean) < rms(terraces - clean) / 3
    noise = estimate_depth_noise(terraces)
    depths = np.array([900, 1500])
    np.testing.assert_allclose(noise.at(depths), depths**2 / 33000 / 2, rtol=0.1)


@pytest.mark.parametrize("seed", range(40))
def test_any_map_has_an_estimate(seed):
    random = np.random.default_rng(seed)
    depth = random.normal(0, 1, random.integers(1, 70, 2))
    depth = cv2.GaussianBlur(depth, None, random.choice([0.1, 1, 4])).cumsum(seed % 2)
    depth = (depth.round(random.integers(3)) + 200) * random.choice([1e-200, 1, 1e300])
    depth[random.random(depth.shape) < random.choice([0, 0.3, 0.8])] = random.choice([0, 1.7e308])
    assert max(estimate_depth_noise(depth).sigmas) <= depth.max()


def test_strength_multiplies_the_noise():
    noisy = with_noise(scene(30, 40), 20)
    assert np.array_equal(denoise_depth(noisy, 10, strength=2), denoise_depth(noisy, 20))
    assert np.array_equal(denoise_depth(noisy, strength=0), noisy)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16, torch.int32], ids=str)
def test_a_batch_of_tensors_is_each_frame_alone(dtype):
    frames = np.stack([with_noise(scene(30, 40), sigma) for sigma in (5, 30)])[:, None]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch, valid = torch.from_numpy(frames).to(dtype), ~scattered((30, 40), 0.05)
    given = batch.to(device, copy=True)
    out = denoise_depth(given, valid=torch.from_numpy(valid), fill_holes=True)
    assert (out.dtype, out.shape, out.device) == (dtype, batch.shape, given.device)
    assert np.array_equal(given.cpu().numpy(), batch.numpy())
    for ours, frame in zip(out.cpu().numpy()[:, 0], batch.numpy()[:, 0], strict=True):
        np.testing.assert_array_equal(ours, denoise_depth(frame, valid=valid, fill_holes=True))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
def test_a_stream_on_a_gpu_matches_the_cpu_once_it_is_replayed():
    for shape in [(120, 160)] * 5 + [(100, 131)] * 4 + [(90, 90), (120, 160)] * 2:
        white = np.random.default_rng(torch.randint(1000, ()).item()).standard_normal(shape)
        noisy = scene(*shape) + cv2.GaussianBlur(100 * white, None, 2)
        with torch.inference_mode(bool(white[0, 0] > 0)):
            ours = denoise_depth(noisy, device="cuda")
        assert rms(ours - denoise_depth(noisy, device="cpu")) < 0.2


def test_one_estimate_serves_a_stream():
    frames = np.stack([with_noise(scene(), 20, seed) for seed in range(3)])
    assert estimate_depth_noise(frames).sigmas == pytest.approx((20, 20), rel=0.1)
    noise = estimate_depth_noise(frames[0])
    assert np.array_equal(denoise_depth(frames[:2], noise)[0], denoise_depth(frames[0]))
    with pytest.raises(ValueError, match="both positive"):
        DepthNoise((1, 2), (0, 1))


@pytest.mark.parametrize(("sigma", "dtype"), [(0, "u2"), (3, "u2"), (10, "f4")])
def test_flying_pixels_and_speckles_go_and_a_pole_stays(sigma, dtype):
    y, x = np.indices((120, 160))
    clean = np.where(x < 80, 1000 + y, 2000 + 40 * (x - 80).clip(50))  # ends in a steep slope
    clean[20:100, 100:103] = 1200
    depth, wrong = with_noise(clean, sigma), x == 80
    depth[wrong] = np.random.default_rng(2).uniform(1300, 3800, 120)
    for top, left, height in (10, 10, 200), (60, 40, -300), (90, 115, 900):
        depth[top : top + 3, left : left + 3] += height
        wrong[top : top + 3, left : left + 3] = True
    out = denoise_depth(depth.astype(dtype), strength=0, remove_outliers=True)
    np.testing.assert_array_equal(~(out > 0), wrong)
    np.testing.assert_array_equal(out[~wrong], depth.astype(dtype)[~wrong])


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
    masked = denoise_depth(np.ma.array(noisy, mask=~(noisy > 0)), fill_holes=True)
    assert np.array_equal(masked.filled(0), filled)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((4, 4, 3)),), "height, width"),
        ((np.ones(4),), "height, width"),
        ((torch.ones(4, 4).bool(),), "integers or floats"),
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
