"""Sky maps, from Python."""

import healpy
import numpy as np
import pytest
import torch

from oslo_ext import Grid, SphereDRUNet, denoise_map


@pytest.fixture
def model():
    return SphereDRUNet(3, (4, 4, 8), 1, scale_kernel=2, residual=True).eval()


def noisy(*shape):
    return np.random.default_rng(0).normal(100, 10, shape)


@pytest.mark.parametrize("nside", [1, 2, 16])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_ring_and_nested_agree(model, nside, channels):
    nested = noisy(*channels, 12 * nside**2)
    ring = denoise_map(healpy.reorder(nested, n2r=True), 10, "ring", model=model)
    expected = denoise_map(nested, 10, model=model)
    assert expected.shape == nested.shape
    assert not np.array_equal(expected, nested)
    np.testing.assert_allclose(healpy.reorder(ring, r2n=True), expected)


def test_a_map_is_what_the_network_makes_of_it(model):
    values = noisy(3, 12 * 12**2)
    centred = torch.from_numpy(values - values.mean(1, keepdims=True)).float()
    change = (model(centred, 10.0, Grid(12, "ring")) - centred).detach().numpy()
    np.testing.assert_allclose(denoise_map(values, 10, "ring", model=model), values + change, 5e-4)
    halfway = denoise_map(values, 10, "ring", strength=0.5, model=model)
    np.testing.assert_allclose(halfway, values + change / 2, 5e-4)


def test_holes_stay_and_touch_nothing(model):
    values = noisy(12 * 16**2).astype(np.float32)
    holes = np.random.default_rng(1).random(len(values)) < 0.02
    holes[:300] = True
    results = []
    for marker in np.nan, healpy.UNSEEN, -np.inf:
        holed = np.where(holes, np.float32(marker), values)
        results.append(denoise_map(holed, model=model))
        assert np.array_equal(results[-1][holes], holed[holes], equal_nan=True)
    results.append(denoise_map(np.ma.array(np.where(holes, 1e6, values), mask=holes), model=model))
    assert np.array_equal(results[-1].mask, holes)
    assert 0 < abs(results[0] - values)[~holes].max() < 100
    for result in results[1:]:
        assert np.array_equal(result[~holes], results[0][~holes])
    assert np.isnan(denoise_map(np.full(48, np.nan), 1, model=model)).all()
