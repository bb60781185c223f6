"""The regridding kernels, through sphere_sample, sphere_rotate and the layers."""

from functools import partial
from pathlib import Path

import healpy
import numpy as np
import pytest
import torch
from checks import DTYPES, TOLERANCE, assert_matches, ragged

from oslo_ext import Grid, LatLonToSphere, SphereToLatLon
from oslo_ext.functional import sphere_rotate, sphere_sample
from oslo_ext.ops import point_tables, regrid
from oslo_ext.reference import regrid as reference

LAT, LON = np.linspace(90, -90, 9), np.arange(14) * 360 / 14 + 3
GRIDS = [
    Grid(1),
    Grid(4),
    Grid(3, "xy"),
    Grid(5, "ring"),
    Grid(6, "pad_xy"),
    ragged(4),
    ragged(3, "xy"),
]


def points(count):
    random = np.random.default_rng(0)
    return random.uniform(-400, 400, count), random.uniform(-90, 90, count)


def rotations(count):
    return torch.linalg.qr(torch.randn(count, 3, 3, dtype=torch.float64)).Q


def pixel_major(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_regrids(function, matrices, x, device, tolerance, layout=torch.clone, **options):
    """Values, holes and the gradient. `matrices` is one for all samples, or one for each."""
    ours, exact = layout(x.to(device)).requires_grad_(), x.double().requires_grad_()
    actual = function(ours)
    matrices = matrices if isinstance(matrices, list) else [matrices] * len(x)
    expected = torch.stack(
        [
            reference.regrid(sample.flatten(1), matrix, **options)
            for sample, matrix in zip(exact, matrices, strict=True)
        ]
    ).view(actual.shape)
    holes = expected.isnan()
    assert actual.dtype == x.dtype and torch.equal(actual.isnan().cpu(), holes)
    assert_matches(actual.nan_to_num(), expected.nan_to_num(), tolerance)
    assert torch.equal(function(ours.detach()).nan_to_num(), actual.nan_to_num())
    grad = torch.randn(actual.shape).to(x.dtype).masked_fill(holes, torch.nan)
    (gradient,) = torch.autograd.grad(actual, ours, layout(grad.to(device)))
    assert_matches(gradient, torch.autograd.grad(expected, exact, grad.double())[0], tolerance)


def with_holes(x, share=0.3):
    return x.masked_fill(torch.rand(x.shape) < share, torch.nan)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_lonlat_is_healpys(grid):
    for ours, true in zip(grid.lonlat(), reference.lonlat(grid), strict=True):
        assert_matches(ours, torch.from_numpy(true), 1e-14)


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_sampling_and_rotating_match_healpy(device, grid, method):
    x, (lon, lat), turns = torch.randn(2, 3, grid.npix).double(), points(301), rotations(2)
    lat[:2] = 90, -90
    sample = partial(sphere_sample, lon=lon, lat=lat, grid=grid, method=method)
    assert_regrids(sample, reference.sampling(grid, lon, lat, method), x, device, 1e-12)
    matrices = [reference.rotating(grid, turn.numpy(), method) for turn in turns]
    rotate = partial(sphere_rotate, grid=grid, method=method)
    assert_regrids(partial(rotate, rotation=turns), matrices, x, device, 1e-12)
    assert_regrids(
        partial(rotate, rotation=turns[0].to(device)), matrices[0], x.float(), device, 1e-5
    )


def test_sampling_a_large_map_matches_healpy(device):
    x, (lon, lat) = torch.randn(2, 12 * 128**2).double(), points(500)
    expected = healpy.get_interp_val(x.numpy(), lon, lat, nest=True, lonlat=True)
    assert_matches(sphere_sample(x.to(device), lon, lat), torch.from_numpy(expected), 1e-11)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [1, 3, 16, 75, 136])
@pytest.mark.parametrize("layout", [torch.clone, pixel_major])
@pytest.mark.parametrize("holes", [0, 0.3])
def test_every_layout_and_dtype(device, dtype, channels, layout, holes):
    grid, tolerance = Grid(2), TOLERANCE[dtype]
    x = with_holes(torch.randn(2, channels, len(LAT), len(LON)), holes).to(dtype)
    matrix = reference.bilinear_to_sphere(LAT, LON, grid)
    assert_regrids(LatLonToSphere(LAT, LON, grid), matrix, x, device, tolerance, layout)
    x, (lon, lat) = with_holes(torch.randn(2, channels, 48), holes).to(dtype), points(70)
    sample, matrix = (
        partial(sphere_sample, lon=lon, lat=lat),
        reference.sampling(grid, lon, lat, "bilinear"),
    )
    assert_regrids(sample, matrix, x, device, tolerance, layout)


@pytest.mark.parametrize("method", ["bilinear", "lanczos", "conservative"])
@pytest.mark.parametrize("layout", [torch.clone, pixel_major])
@pytest.mark.parametrize("holes", [0, 0.3])
def test_entries_of_very_different_lengths(device, method, layout, holes):
    lat, lon, grid = np.linspace(90, -60, 21), np.arange(40) * 9, Grid(2)
    options = {"least_weight": 0.25} if method == "lanczos" else {}
    for layer, shape in [
        (LatLonToSphere(lat, lon, grid, method), (21, 40)),
        (SphereToLatLon(grid, lat, lon, method), (48,)),
    ]:
        table = layer._regridding.table(torch.empty(0, dtype=torch.float64))
        entries = torch.arange(table.entries) if table.targets is None else table.targets
        matrix = np.zeros((table.entries, np.prod(shape)))
        where = entries.repeat_interleave(table.lengths()).numpy(), table.sources.numpy()
        np.add.at(matrix, where, table.weights.numpy())
        x = with_holes(torch.randn(2, 11, *shape), holes)
        assert_regrids(layer, matrix, x, device, 1e-4, layout, **options)


@pytest.mark.parametrize("holes", [0, 0.3])
def test_planes_and_rows_agree_on_a_grid_of_many_blocks(device, holes):
    lat, lon = np.linspace(90, -90, 61), np.arange(120) * 3
    there, back = LatLonToSphere(lat, lon, Grid(16)), SphereToLatLon(Grid(16), lat, lon)
    x, grad = with_holes(torch.randn(2, 20, 61, 120), holes), torch.randn(2, 20, 61, 120)
    results = []
    for layout in torch.clone, pixel_major:
        leaf = layout(x.to(device)).requires_grad_()
        out = back(there(leaf))
        results.append([out.nan_to_num(), *torch.autograd.grad(out, leaf, layout(grad.to(device)))])
    for planes, rows in zip(*results, strict=True):
        assert_matches(planes, rows, 1e-6)


@pytest.mark.parametrize("holes", [0, 0.3])
def test_bands_add_up(device, holes, monkeypatch):
    for module in point_tables, regrid:
        monkeypatch.setattr(module, "band_taps", lambda device: 300)
    x, turns = torch.randn(2, 5, 192), rotations(2)
    x[..., :9] = with_holes(x[..., :9], holes)
    matrices = [reference.rotating(Grid(4), turn.numpy(), "bilinear") for turn in turns]
    assert_regrids(partial(sphere_rotate, rotation=turns), matrices, x, device, 1e-4)


def test_points_off_the_sphere_are_nan(device):
    lon, lat = [0, np.nan, np.inf, 5, 5], [-90.00001, 0, 0, 90.5, np.nan]
    for method in point_tables.WIDTHS:
        x = torch.ones(48, device=device, requires_grad=True)
        out = sphere_sample(x, lon, lat, method=method)
        assert out.isnan().tolist() == [False, True, True, True, True]
        assert torch.autograd.grad(out, x, out)[0].sum().item() == pytest.approx(1)


def test_an_infinity_spreads_only_where_it_has_weight(device):
    x = torch.zeros(48, dtype=torch.float64)
    x[1] = torch.inf  # on the second ring, and the next pixel to the east has longitude 67.5
    out = sphere_sample(x.to(device), [45, 225], [90, 0], Grid(2, "ring"))
    assert out.tolist() == [torch.inf, 0]


@pytest.mark.parametrize("order", ["nested", "ring", "xy", "pad_xy"])
def test_lanczos_misplaces_nothing_near_the_poles(device, order):
    grid, (lon, lat) = Grid(32, order), points(400)
    lat = np.sign(lat) * (90 - abs(lat) / 5)
    x = torch.from_numpy(healpy.ang2vec(*reference.lonlat(grid), lonlat=True).T)
    actual = sphere_sample(x.to(device), lon, lat, grid, method="lanczos")
    expected = torch.from_numpy(healpy.ang2vec(lon, lat, lonlat=True).T)
    assert_matches(actual, expected, 0.04 * healpy.nside2resol(32))


def test_a_rotation_carries_features_along(device):
    x = torch.zeros(12 * 8**2)
    x[healpy.ang2pix(8, 10, 20, nest=True, lonlat=True)] = 1
    quarter_east = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
    moved = sphere_rotate(x.to(device), quarter_east).cpu()
    assert moved[healpy.ang2pix(8, 100, 20, nest=True, lonlat=True)] == pytest.approx(1, abs=1e-5)


def test_the_cubemap_and_the_fisheye_of_the_docs_look_where_they_should():
    page = (Path(__file__).parents[2] / "docs" / "regridding.md").read_text()
    x = torch.from_numpy(healpy.ang2vec(*reference.lonlat(Grid(16)), lonlat=True).T)
    names = {"x": x, "sphere_sample": sphere_sample}
    exec(page.split("```python")[2].split("```")[0], names)
    ahead = torch.tensor([[1, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0], [0, 0, 1], [0, 0, -1]])
    assert_matches(names["cubemap"][..., 128, 128], ahead.T, 0.02)
    assert_matches(names["fisheye"][:, [128, 128, 0], [128, 255, 128]], torch.eye(3), 0.02)
    assert names["fisheye"][:, 0, 0].isnan().all()


def test_leading_dimensions_and_shapes_of_points():
    x, lon, lat = torch.randn(2, 3, 4, 48), torch.rand(5, 1), torch.rand(6)
    out = sphere_sample(x, lon, lat)
    assert out.shape == (2, 3, 4, 5, 6)
    assert_matches(out[1, 2, 3, 4, 5], sphere_sample(x[1, 2, 3], lon[4, 0], lat[5]), 1e-6)
    assert sphere_sample(x, [], []).shape == (2, 3, 4, 0)
    turns = rotations(2)
    assert_matches(sphere_rotate(x, turns)[1, 2], sphere_rotate(x[1, 2], turns[1]), 1e-6)


@pytest.mark.parametrize("method", ["nearest", "bilinear", "lanczos"])
def test_gradcheck(method):
    x = torch.randn(2, 1, 12, dtype=torch.float64, requires_grad=True)
    hole, turns = torch.zeros(12).index_fill(0, torch.tensor(3), torch.nan), rotations(2)
    for function in (
        lambda x: sphere_sample(x, *points(7), method=method),
        lambda x: sphere_rotate(x + hole, turns, method=method).nan_to_num(),
    ):
        assert torch.autograd.gradcheck(function, x)
        assert torch.autograd.gradgradcheck(function, x)


def test_gradients_do_not_depend_on_the_threads():
    x, turn, before = (
        torch.randn(2, 8, 12 * 32**2).requires_grad_(),
        rotations(1)[0],
        torch.get_num_threads(),
    )
    gradients = []
    for threads in 1, 3, before:
        torch.set_num_threads(threads)
        gradients += torch.autograd.grad(sphere_rotate(x, turn), x, x)
    assert torch.equal(*gradients[:2])


def test_bad_arguments_are_named():
    x = torch.ones(2, 1, 48)
    for error, message, call in [
        (ValueError, "method must be", lambda: sphere_sample(x, 0, 0, method="conservative")),
        (ValueError, "one for each sample", lambda: sphere_rotate(x, rotations(3))),
        (ValueError, "orthogonal", lambda: sphere_rotate(x, torch.ones(3, 3))),
        (ValueError, r"lon.detach", lambda: sphere_sample(x, torch.ones(1).requires_grad_(), 0)),
        (ValueError, "not a whole", lambda: sphere_sample(x[..., 1:], 0, 0)),
        (TypeError, "floating point", lambda: sphere_sample(x.long(), 0, 0)),
    ]:
        with pytest.raises(error, match=message):
            call()
