"""denoise_map. What it promises must hold for any network, so most tests give it a harmful one."""

import tracemalloc

import healpy
import numpy as np
import pytest
import torch
from skies import bright, e_mode, gaussian_sky, lost_at_poles, noise, rms, wiener

from oslo_ext import Grid, SphereDRUNet, denoise_map, reorder

NPIX = 12 * 32**2


@pytest.fixture
def model():
    model = SphereDRUNet(3, (4, 4, 8), 1, scale_kernel=2, residual=True).eval()
    model.tail.weight.data *= 5
    return model


@pytest.fixture
def denoise(model):
    return lambda values, sigma=None, **more: denoise_map(
        values, sigma, "ring", model=model, **more
    )


@pytest.fixture
def sky():
    return gaussian_sky(32, 3, 0.5)[0]


@pytest.mark.parametrize("feature", ["", "ridge", "sources"])
@pytest.mark.parametrize("slope, beam", [(1, 0), (2, 0), (3, 2.5)])
@pytest.mark.parametrize("signal", [0.3, 3, 50, 1000])
def test_no_sky_gets_worse(denoise, feature, slope, beam, signal):
    sky = gaussian_sky(32, slope, signal, beam)[0] + bright(feature, 32)
    noisy = sky + noise(NPIX)
    assert rms(denoise(noisy, 1) - sky) < 1.005 * rms(noisy - sky)
    try:
        assert rms(denoise(noisy) - sky) < rms(noisy - sky)
    except ValueError as error:
        assert "give sigma" in str(error)
        assert signal > 1


@pytest.mark.parametrize("slope, beam, signal", [(1, 0, 0.3), (2, 2.5, 1), (3, 0, 0.3)])
def test_where_noise_dominates_it_is_near_a_wiener_filter(denoise, slope, beam, signal):
    sky, spectrum = gaussian_sky(32, slope, signal, beam)
    noisy = sky + noise(NPIX)
    for sigma in 1, None:
        assert rms(denoise(noisy, sigma) - sky) < 1.1 * rms(wiener(noisy, spectrum) - sky)


def test_bright_sources_keep_their_flux_and_spoil_no_other_pixel(denoise, sky):
    sources = bright("sources", 32)
    result = denoise(sky + sources + noise(NPIX), 1)
    assert abs(result - sky - sources)[sources > 10].max() < 4
    assert rms(result - sky - sources) < 1.3 * rms(denoise(sky + noise(NPIX), 1) - sky)


@pytest.mark.parametrize("share, height", [(0.03, 30), (0.1, 8), (0.1, 30), (0.3, 8), (0.6, 30)])
def test_crowded_sources_are_not_taken_for_noise(denoise, share, height):
    rng = np.random.default_rng(1)
    sky = (rng.random(NPIX) < share) * height * rng.random(NPIX)
    try:
        assert rms(denoise(sky + noise(NPIX)) - sky) < 1
    except ValueError as error:
        assert "give sigma" in str(error)
        assert share > 0.03


def test_the_shipped_network_adds_what_a_filter_cannot(denoise):
    x, y, z = healpy.pix2vec(32, np.arange(NPIX))
    sky = 5.0 * (np.sin(5 * x) * np.cos(4 * y) > z)
    noisy = sky + noise(NPIX)
    assert rms(denoise_map(noisy, 1, "ring") - sky) < 0.8 * rms(denoise(noisy, 1) - sky)


def test_a_network_that_fails_is_not_used(denoise, model, sky):
    model.tail.weight.data.fill_(np.nan)
    assert rms(denoise(sky + noise(NPIX), 1) - sky) < 0.25


@pytest.mark.slow_to_emulate
def test_every_back_end_does_as_well(device, sky):
    sky = np.vstack([sky + bright("sources", 32), e_mode(32)])
    noisy = np.where(noise(3, NPIX, seed=1) > 2.5, np.nan, sky + noise(3, NPIX))
    results = [denoise_map(noisy, None, "ring", polarised=True, device=d) for d in (device, "cpu")]
    ours, expected = (np.nanstd(result - sky, 1) for result in results)
    np.testing.assert_allclose(ours, expected, 0.05)


def test_a_noise_map_does_better_than_one_number(denoise):
    sky, sigma = gaussian_sky(32, 2, 1)[0], np.geomspace(0.1, 3, NPIX)
    noisy = sky + sigma * noise(NPIX)
    result = denoise(noisy, sigma)
    assert rms(result - sky) < 0.8 * rms(denoise(noisy, rms(sigma)) - sky)
    assert rms((result - sky)[:1000]) < 1.02 * rms((noisy - sky)[:1000])
    for stated in {"variance": sigma**2}, {"hits": 100 / sigma**2}:
        sky = gaussian_sky(32, 3, 0.2)[0]
        noisy = sky + sigma * noise(NPIX)
        assert rms(denoise(noisy, **stated) - sky) < 1.15 * rms(denoise(noisy, sigma) - sky)


def test_a_quiet_region_keeps_its_signal_when_the_noise_is_measured(denoise):
    sky, quiet = gaussian_sky(64, 3, 0.5)[0], np.arange(4 * NPIX) < 8000
    noisy = sky + np.where(quiet, 0.02, 1) * noise(len(sky))
    result = denoise(noisy)
    assert rms((result - sky)[:3000]) < 0.021
    assert rms((result - sky)[~quiet]) < 0.35


def test_a_variance_that_the_map_does_not_bear_out_is_not_used(denoise, sky):
    told = []
    denoise(sky + noise(NPIX), variance=np.full(NPIX, 1e12), report=told.append)
    assert (told[0].sigma, told[0].source) == (pytest.approx(1, 0.05), "measured")
    with pytest.raises(ValueError, match="smoother than its variance"):
        denoise(gaussian_sky(32, 1, 1, beam=3)[0], variance=np.ones(NPIX))


def test_pixels_of_no_noise_or_of_unknown_noise_stay(denoise, sky):
    sigma, noisy = np.resize([0, np.nan, np.inf, healpy.UNSEEN, *[1] * 47], NPIX), sky + noise(NPIX)
    np.testing.assert_array_equal(denoise(noisy, sigma) == noisy, sigma != 1)


@pytest.mark.parametrize("true, said", [("ring", "nested"), ("nested", "ring"), ("ring", "xy")])
@pytest.mark.parametrize("slope, signal", [(1, 100), (2, 1)])
def test_another_order_is_named(model, true, said, slope, signal):
    noisy = torch.from_numpy(gaussian_sky(32, slope, signal)[0] + noise(NPIX))
    with pytest.raises(ValueError, match=f'order="{true}"'):
        denoise_map(reorder(noisy, "ring", true).numpy(), 1, said, model=model)


def test_maps_that_follow_the_rings_are_in_no_other_order(denoise):
    height = healpy.pix2vec(32, np.arange(NPIX))[2]
    stripes = noise(127)[np.unique(height, return_inverse=True)[1]]
    for sky, left in (
        (100 * height, 0.3),
        (100 * np.exp(-50 * height**2), 0.5),
        (10 * stripes, 1.01),
    ):
        assert rms(denoise(sky + noise(NPIX), 1) - sky) < left


def test_a_sharpened_map_is_in_no_other_order(denoise):
    white = noise(NPIX)
    sharp = white - white[healpy.get_all_neighbours(32, np.arange(NPIX))].mean(0)
    assert rms(denoise(sharp, 0.1) - sharp) < 0.1


@pytest.mark.parametrize("sigma", [0.02, 0.1])
def test_polarisation_is_kept_at_the_poles(denoise, sigma):
    sky = e_mode(64)
    result = denoise(sky + sigma * noise(*sky.shape), sigma, polarised=True)
    assert abs(lost_at_poles(result, sky)) < 0.02
    assert rms(result - sky) < 0.15 * sigma


def test_i_q_and_u_each_have_their_own_noise(denoise, sky):
    sky, sigma, told = np.vstack([sky, e_mode(32)]), np.array([[1], [0.1], [0.3]]), []
    result = denoise(sky + sigma * noise(3, NPIX), polarised=True, report=told.append)
    assert [one.sigma for one in told] == pytest.approx(sigma[:, 0], rel=0.05)
    assert (np.std(result - sky, 1) < 0.3 * sigma[:, 0]).all()


@pytest.mark.parametrize("nside", [1, 2, 16])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_ring_and_nested_agree(model, nside, channels):
    nested = noise(*channels, 12 * nside**2)
    ring = denoise_map(healpy.reorder(nested, n2r=True), 1, "ring", model=model)
    expected = denoise_map(nested, 1, model=model)
    assert expected.shape == nested.shape
    np.testing.assert_array_equal(healpy.reorder(ring, r2n=True), expected)


def test_a_colour_with_nothing_to_denoise_leaves_the_others_alone(denoise, sky):
    noisy = sky + noise(3, NPIX)
    noisy[1] = np.nan
    result = denoise(noisy, [[1], [1], [0]])
    np.testing.assert_array_equal(result[1:], noisy[1:])
    assert rms(result[0] - sky) < 0.25


@pytest.mark.parametrize("nside", [7, 24, 33])
def test_any_nside_works(denoise, nside):
    sky = e_mode(nside)
    assert rms(denoise(sky + 0.5 * noise(*sky.shape), 0.5, polarised=True) - sky) < 0.2
    assert rms(denoise(sky[0] + 0.5 * noise(len(sky[0])), 0.5) - sky[0]) < 0.2


def test_a_map_in_sections_is_denoised_as_well(denoise, monkeypatch):
    sky = gaussian_sky(64, 2, 1)[0]
    noisy = sky + noise(len(sky))
    whole = denoise(noisy, 1)
    monkeypatch.setattr("oslo_ext.jobs.sky._MAX_PIXELS", 64**2)
    cut = denoise(noisy, 1)
    assert 0 < rms(cut - whole) < 0.1
    assert rms(cut - sky) < 1.02 * rms(whole - sky)


def test_a_grid_is_a_sphere_with_holes(model, denoise, sky):
    pixels = np.random.default_rng(0).permutation(healpy.query_disc(32, (0.6, 0, 0.8), 0.9))
    noisy = np.full(NPIX, np.nan)
    noisy[pixels] = sky[pixels] + noise(len(pixels))
    part = denoise_map(noisy[pixels], 1, grid=Grid(32, "ring", pixels), model=model)
    np.testing.assert_array_equal(part, denoise(noisy, 1)[pixels])
    assert rms(part - sky[pixels]) < 0.25


def test_the_cost_of_a_grid_follows_its_pixels(model):
    """One byte for each pixel of this sphere would be 800 MB."""
    tracemalloc.start()
    result = denoise_map(noise(4096), grid=Grid.patch(8192, 64, 1000), model=model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    assert rms(result) < 0.1


def test_holes_stay_and_touch_nothing(denoise, sky):
    values = (sky + noise(NPIX) + 100).astype(np.float32)
    holes = noise(NPIX, seed=1) > 2
    holes[:3000] = True
    results = []
    for marker in np.nan, healpy.UNSEEN, -np.inf, 0:
        holed = np.where(holes, np.float32(marker), values)
        results.append(denoise(holed))
        assert np.array_equal(results[-1][holes], holed[holes], equal_nan=True)
    results.append(denoise(np.ma.array(np.where(holes, np.float32(1e6), values), mask=holes)))
    assert np.array_equal(results[-1].mask, holes)
    assert rms((results[0] - 100 - sky)[~holes]) < 0.25
    for result in results[1:]:
        assert np.array_equal(result[~holes], results[0][~holes])


@pytest.mark.parametrize("sigma", [1, None])
def test_a_region_filled_with_any_one_value_is_a_hole(denoise, sky, sigma):
    filled = np.arange(NPIX) < 7000
    result = denoise(np.where(filled, -3, sky + noise(NPIX)), sigma)
    assert (result[filled] == -3).all()
    assert rms((result - sky)[~filled]) < 0.25


def test_zero_is_data_among_integers(denoise, sky):
    noisy = np.rint(10 * (sky + 0.5 * noise(NPIX))).astype(np.int16)
    result = denoise(noisy)
    assert result.dtype == np.int16
    assert rms((result - 10 * sky)[noisy == 0]) < 2


@pytest.mark.parametrize("dipole, left", [(100, 0.35), (1e4, 0.65), (1e5, 0.8)])
def test_noise_is_removed_from_a_strong_background(denoise, sky, dipole, left):
    sky = sky + dipole * healpy.pix2vec(32, np.arange(NPIX))[0]
    assert rms(denoise(sky + noise(NPIX), 1) - sky) < left


def test_values_too_large_for_float32_to_see_their_noise_stay(denoise, sky):
    far = healpy.pix2vec(32, np.arange(NPIX))[0] > 0.8
    noisy = sky + noise(NPIX) + 1e8 * far
    result = denoise(noisy, 1)
    np.testing.assert_array_equal(result[far], noisy[far])
    assert rms((result - sky)[~far]) < 0.3


@pytest.mark.parametrize(("gain", "offset"), [(1e-30, 0), (1e200, 0), (1, -1e9), (-1, 100)])
def test_range_and_sign_do_not_matter(denoise, sky, gain, offset):
    noisy = sky + noise(NPIX)
    assert rms((denoise(noisy * gain + offset) - offset) / gain - denoise(noisy)) < 0.05


def test_strength_scales_the_change(denoise, sky):
    noisy = sky + noise(NPIX)
    np.testing.assert_allclose(denoise(noisy, 1, strength=0.5), (noisy + denoise(noisy, 1)) / 2)
    np.testing.assert_allclose(denoise(noisy, 0.5, strength=2), denoise(noisy, 1))


@pytest.mark.parametrize(
    "values, arguments, reason",
    [
        (noise(768), {"sigma": 0}, "sigma is 0"),
        (noise(768), {"strength": 0}, "strength is 0"),
        (np.full(768, np.nan), {}, "every pixel is a hole"),
        (np.full(NPIX, -70.0), {}, "only flat regions"),
        (np.arange(NPIX // 4.0), {"order": "xy"}, "no noise was found"),
        (np.full(NPIX, -70.0), {"sigma": 50}, "only flat regions"),
        (noise(2, 768) * [[1], [0]], {"sigma": 1, "polarised": True}, "the other of Q and U"),
        (noise(768), {"sigma": 1e-300}, "no change was found"),
    ],
)
def test_an_unchanged_map_is_reported_with_the_reason(model, values, arguments, reason):
    told = []
    np.testing.assert_array_equal(
        denoise_map(values, **arguments, model=model, report=told.append), values
    )
    assert reason in told[0].unchanged


def test_with_no_report_an_unchanged_map_warns(denoise):
    with pytest.warns(UserWarning, match="unchanged"):
        denoise(np.ones(NPIX))
    assert np.isfinite(denoise(noise(768), 1e300)).all()


@pytest.mark.parametrize(
    "shape, arguments, error, message",
    [
        ((48,), {"sigma": -1}, ValueError, "sigma must be"),
        ((48,), {"sigma": np.nan}, ValueError, "sigma must be"),
        ((48,), {"sigma": -np.ones(48)}, ValueError, "sigma must be zero or more"),
        ((48,), {"sigma": "ring"}, TypeError, "sigma must be a number"),
        ((48,), {"sigma": [1, [2]]}, TypeError, "sigma must be a number"),
        ((3, 48), {"sigma": [1, 2, 3]}, ValueError, r"one for each row is \(3, 1\)"),
        ((48,), {"sigma": 1, "variance": 1}, ValueError, "not both"),
        ((48,), {}, ValueError, "too few pixels.*give sigma"),
        ((50,), {}, ValueError, "not a whole HEALPix sphere"),
        ((48, 3), {}, ValueError, "one by one"),
        ((2, 48), {}, ValueError, "polarised=True"),
        ((48,), {"polarised": True}, ValueError, r"is \(Q, U\)"),
        ((48,), {"grid": Grid(4)}, ValueError, "has 48 pixels"),
        ((48,), {"grid": Grid(2), "order": "ring"}, ValueError, "the grid alone"),
    ],
)
def test_bad_arguments_are_named(model, shape, arguments, error, message):
    with pytest.raises(error, match=message):
        denoise_map(noise(*shape), model=model, **arguments)
