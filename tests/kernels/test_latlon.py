"""The weights between latitude-longitude grids and the sphere."""

import gc
import pickle

import numpy as np
import pytest
import torch
from checks import assert_matches, ragged

from oslo_ext import Grid, LatLonToSphere, SphereToLatLon
from oslo_ext.functional import sphere_sample
from oslo_ext.ops.latlon_tables import METHODS
from oslo_ext.reference import regrid as reference
from oslo_ext.reference.regrid import cell_areas, harmonics

LON = np.arange(24) * 15.0
LATITUDES = {
    "poles": np.linspace(90, -90, 13),
    "centres": 82.5 - 15.0 * np.arange(12),
    "gaussian": -np.degrees(np.arcsin(np.polynomial.legendre.leggauss(10)[0])),
    "one pole": np.linspace(90, -90, 13)[:-1],
}
each_method = pytest.mark.parametrize("method", METHODS)
each_latitudes = pytest.mark.parametrize("lat", LATITUDES.values(), ids=LATITUDES)


def matrix_of(layer, *shape):
    count = np.prod(shape)
    return layer(torch.eye(count).double().view(-1, *shape)).reshape(count, -1).T


@each_latitudes
@pytest.mark.parametrize("grid", [Grid(8), ragged(7, "xy")], ids=str)
def test_bilinear_to_the_sphere_matches_the_reference(lat, grid):
    actual = matrix_of(LatLonToSphere(lat, LON + 4, grid), len(lat), 24)
    assert_matches(
        actual, torch.from_numpy(reference.bilinear_to_sphere(lat, LON + 4, grid)), 1e-12
    )


@each_latitudes
@pytest.mark.parametrize("grid", [Grid(1), Grid(3, "ring")], ids=str)
def test_conservative_weights_are_the_shared_areas(lat, grid):
    actual = matrix_of(LatLonToSphere(lat, LON + 4, grid, "conservative"), len(lat), 24)
    assert (actual - torch.from_numpy(reference.overlaps(lat, LON + 4, grid))).abs().max() < 6e-3


@each_latitudes
@pytest.mark.parametrize("nside", [1, 4, 16])
def test_conservative_keeps_constants_means_and_signs(lat, nside):
    there = LatLonToSphere(lat, LON, Grid(nside), "conservative")
    back = SphereToLatLon(Grid(nside), lat, LON, "conservative")
    rain = torch.rand(2, len(lat), 24).double() ** 9
    rain[0] = 3
    for result in there(rain), back(there(rain)):
        mean = result.mean(-1) if result.dim() == 2 else result.mean(-1) @ cell_areas(lat)
        assert_matches(mean, rain.mean(-1) @ cell_areas(lat), 1e-10)
        assert result.min() >= 0 and (result[0] - 3).abs().max() < 1e-12


@pytest.mark.parametrize(("method", "tolerance"), [("bilinear", 1e-3), ("lanczos", 3e-3)])
def test_smooth_fields_come_back_at_every_cell(method, tolerance):
    lat, lon, grid = np.linspace(90, -90, 361), np.arange(720) / 2, Grid(64)
    field = harmonics(lon, lat[:, None])
    signal = LatLonToSphere(lat, lon, grid, method)(field)
    assert_matches(signal, harmonics(*reference.lonlat(grid)), 1e-3)
    assert_matches(SphereToLatLon(grid, lat, lon, method)(signal), field, tolerance)


@pytest.mark.parametrize("nside", [1, 2, 8, 64])
def test_bilinear_from_the_sphere_is_a_mean_and_healpys_away_from_the_poles(nside):
    lat, grid = np.linspace(-90, 90, 241), Grid(nside)
    x, layer = torch.rand(12 * nside**2).double(), SphereToLatLon(grid, lat, LON + 1)
    assert layer._regridding.table(x).weights.min() > 0
    assert_matches(layer(x * 0 + 1), torch.ones(241, 24), 1e-12)
    far = abs(lat) < (41 if nside < 64 else 66)
    assert_matches(layer(x)[far], sphere_sample(x, LON + 1, lat[far, None]), 1e-12)


@each_method
@each_latitudes
def test_the_order_of_the_coordinates_does_not_matter(method, lat):
    grid, lon, x = Grid(4), LON + 1, torch.randn(len(lat), 24).double()
    lat = lat + 1e-3 * (abs(lat) < 90)  # so that no pixel lies midway between two rows
    signal = LatLonToSphere(lat, lon, grid, method)(x)
    back = SphereToLatLon(grid, lat, lon, method)(signal)
    down, across = np.arange(len(lat)), np.arange(24)
    for rows, columns, turns in [
        (down[::-1].copy(), across, 0),
        (down, np.roll(across, 7), -360),
        (down, across[::-1].copy(), 720),
        (down, np.r_[across, 0], 0),
    ]:
        coordinates = lat[rows], lon[columns] + turns
        assert_matches(
            LatLonToSphere(*coordinates, grid, method)(x[rows][:, columns]), signal, 1e-9
        )
        if len(columns) == 24 or method != "conservative":  # a repeated column is two halves
            actual = SphereToLatLon(grid, *coordinates, method)(signal)
            assert_matches(actual, back[rows][:, columns], 1e-6)


@each_method
def test_a_region_covers_only_itself(method):
    lat, lon, grid = np.arange(30, 61), np.r_[340:360, 0:30], Grid(32)
    field = harmonics(lon, lat[:, None])[:4]
    signal = LatLonToSphere(lat, lon, grid, method)(field)
    pixel_lon, pixel_lat = grid.lonlat()
    outside = torch.maximum(
        (pixel_lat - 45).abs() - 15.5, ((pixel_lon + 175.5) % 360 - 180).abs() - 25
    )
    margin = 3 if method == "conservative" else 1e-6
    assert signal[:, outside > margin].isnan().all()
    assert_matches(signal[:, outside < 0], harmonics(pixel_lon, pixel_lat)[:4, outside < 0], 0.06)

    part = Grid(32, pixels=torch.nonzero(outside < 0)[:, 0])
    kept = LatLonToSphere(lat, lon, part, method)(field)
    assert_matches(kept, signal[:, outside < 0], 1e-12)
    wider = SphereToLatLon(part, np.arange(20, 71), np.r_[-30:40], method)(kept)
    assert wider[:, :7].isnan().all() and wider[:, :, -7:].isnan().all()
    assert_matches(wider[:, 13:38, 13:57], field[:, 3:-3, 3:-3], 0.06)


@each_method
def test_grids_that_do_not_meet_give_nan_and_no_gradient(device, method):
    lat, lon, north = [-60, -61], [10, 11, 12], Grid(4, "ring", pixels=[0, 1, 5])
    for layer, shape in [
        (LatLonToSphere(lat, lon, north, method), (2, 2, 3)),
        (SphereToLatLon(north, lat, lon, method), (2, 3)),
    ]:
        x = torch.ones(shape, device=device, requires_grad=True)
        out = layer(x)
        assert out.isnan().all() and not torch.autograd.grad(out, x, out)[0].any()


@each_method
@pytest.mark.parametrize("share", [0.3, 0.8])
def test_a_mask_does_not_grow(method, share):
    lat, lon, grid = np.linspace(90, -90, 33), np.arange(64) * 360 / 64, Grid(16)
    x = torch.full((33, 64), 2.0).masked_fill(torch.rand(33, 64) < share, torch.nan)
    signal = LatLonToSphere(lat, lon, grid, method)(x)
    for result in signal, SphereToLatLon(grid, lat, lon, method)(signal):
        assert result.isnan().float().mean() < share + 0.03
        assert (result.nan_to_num(2) - 2).abs().max() < 1e-5


@each_method
def test_gradcheck(method):
    lat, lon = [90, 30, -30], [0, 90, 180, 270]
    for layer, shape in [
        (LatLonToSphere(lat, lon, Grid(1), method), (2, 3, 4)),
        (SphereToLatLon(Grid(1), lat, lon, method), (2, 12)),
    ]:
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(layer, x) and torch.autograd.gradgradcheck(layer, x)


def test_any_leading_dimensions():
    lat, x = LATITUDES["poles"], torch.randn(2, 3, 4, 13, 24)
    for layer in LatLonToSphere(lat, LON, Grid(2)), SphereToLatLon(Grid(2), lat, LON):
        out = layer(x)
        for index in (1,), (1, 2), (1, 2, 3):
            assert_matches(layer(x[index]), out[index], 1e-6)
        x = out


def test_the_gradient_outlives_the_layer_and_a_pickle_holds_no_tables():
    x = torch.randn(13, 24, requires_grad=True)
    layer = LatLonToSphere(LATITUDES["poles"], LON + 0.125, Grid(16))
    out = layer(x)
    assert len(pickle.dumps(layer)) < 4000 and not layer.state_dict()
    del layer
    gc.collect()
    assert torch.autograd.grad(out.mean(), x)[0].sum().item() == pytest.approx(1)


def test_bad_arguments_are_named():
    lat = LATITUDES["poles"]
    for error, message, arguments in [
        (ValueError, "swapped", (LON, lat, Grid(2))),
        (ValueError, "one for each row", (lat[:, None] + 0 * LON, LON, Grid(2))),
        (ValueError, "rise or fall", ([0, 10, 5], LON, Grid(2))),
        (ValueError, "more than once", (lat, 2 * LON, Grid(2))),
        (ValueError, "method must be", (lat, LON, Grid(2), "cubic")),
        (TypeError, "oslo_ext.Grid", (lat, LON, 2)),
    ]:
        with pytest.raises(error, match=message):
            LatLonToSphere(*arguments)
    with pytest.raises(ValueError, match=r"latitude and longitude, \(13, 24\)"):
        LatLonToSphere(lat, LON, Grid(2))(torch.ones(24, 13))
    with pytest.raises(ValueError, match="has 12 pixels"):
        SphereToLatLon(Grid(2), lat, LON)(torch.ones(12))
