from concurrent.futures import ThreadPoolExecutor
from functools import partial

import healpy
import numpy as np
import pytest
import torch
from checks import assert_matches

from oslo_ext import View, reference, reorder
from oslo_ext.functional import equirectangular_to_healpix, healpix_to_equirectangular
from oslo_ext.ops import equirectangular, point_tables, tables
from oslo_ext.ops.resample import photo_to_sphere, sphere_to_photo

WHOLE = View()


def image_of_directions(height, width, view=WHOLE):
    longitude = np.interp(np.arange(width) + 0.5, [0, width], [view.west, view.east])
    latitude = np.interp(np.arange(height) + 0.5, [0, height], [view.north, view.south])
    vectors = healpy.ang2vec(*map(np.ravel, np.meshgrid(longitude, latitude)), lonlat=True)
    return torch.from_numpy(vectors.T.reshape(3, height, width)).float()


def map_of_directions(nside):
    return torch.from_numpy(np.stack(healpy.pix2vec(nside, np.arange(12 * nside**2)))).float()


@pytest.mark.parametrize(
    ("nside", "shape"),
    [(1, (1, 1, 1)), (2, (3, 3, 5)), (7, (4, 16, 32)), (3, (1, 37, 75)), (9, (3, 9, 20))],
)
def test_to_the_sphere_matches_the_reference(device, nside, shape):
    image = torch.randn(shape)
    actual = equirectangular_to_healpix(image.to(device), nside, "ring")
    assert_matches(actual, reference.equirectangular_to_healpix(image, nside), 1e-3)


@pytest.mark.parametrize(("nside", "height", "width"), [(5, 9, 20), (12, 17, 36), (20, 35, 12)])
def test_to_the_image_matches_the_reference(device, nside, height, width):
    x = torch.randn(4, 12 * nside**2)
    actual = healpix_to_equirectangular(x.to(device), height, width, "ring").cpu()
    expected = reference.healpix_to_equirectangular(x, height, width)
    known = expected.isfinite()
    assert known.any()
    assert_matches(actual[known], expected[known], 1e-3)


def test_nothing_is_shifted_or_mirrored(device):
    nside, pixel = 16, 2 * np.pi / 64
    image, signal = image_of_directions(32, 64), map_of_directions(nside)
    assert_matches(equirectangular_to_healpix(image.to(device), nside, "ring"), signal, pixel / 30)
    back = healpix_to_equirectangular(signal.to(device), 32, 64, "ring").cpu()
    assert_matches(back, image, pixel / 3)
    assert (back - image).abs().mean() < pixel / 50


@pytest.mark.parametrize("cached_taps", [0, equirectangular.MAX_CACHED_TAPS])
def test_nothing_is_misplaced_near_the_poles(device, cached_taps, monkeypatch):
    monkeypatch.setattr(equirectangular, "MAX_CACHED_TAPS", cached_taps)
    back = healpix_to_equirectangular(map_of_directions(32).to(device), 256, 24, "ring")
    assert_matches(back, image_of_directions(256, 24), 0.07 * healpy.nside2resol(32))


@pytest.mark.parametrize(
    ("nside", "height", "width", "view"),
    [
        (1, 1, 1, WHOLE),
        (2, 3, 5, WHOLE),
        (7, 16, 32, WHOLE),
        (3, 21, 41, View(10, 370, -90, 40)),
        (4, 7, 9, View(121, 250, -20, 90)),
    ],
)
def test_the_tables_hold_the_weights_of_the_kernels(
    device, nside, height, width, view, monkeypatch
):
    """Float64 and the gradients use tables, and float32 does not."""
    for module in equirectangular, point_tables:
        monkeypatch.setattr(module, "band_taps", lambda device: 9000)
    for function, shape in [
        (partial(equirectangular_to_healpix, nside=nside), (height, width)),
        (partial(healpix_to_equirectangular, height=height, width=width), (12 * nside**2,)),
    ]:
        x = torch.randn(4, *shape, device=device, requires_grad=True)
        out, exact = (function(one, order="xy", view=view) for one in (x, x.double()))
        assert_matches(out, exact, 1e-4)
        grad, other = torch.randn_like(out), torch.randn_like(x).double()
        expected = (function(other, order="xy", view=view) * grad).sum()
        for result in out, exact:
            (gradient,) = torch.autograd.grad(result, x, grad.to(result.dtype))
            assert abs((gradient * other).sum() - expected) < 1e-5 * gradient.norm() * other.norm()


def test_gradcheck():
    for function, shape in [
        (partial(equirectangular_to_healpix, nside=1), (1, 2, 5)),
        (partial(healpix_to_equirectangular, height=2, width=5), (1, 12)),
    ]:
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(function, x) and torch.autograd.gradgradcheck(function, x)


def test_tables_can_be_built_in_another_thread_as_for_a_gpu(monkeypatch):
    built, pool = tables.built, ThreadPoolExecutor(2)
    monkeypatch.setattr(tables, "built", lambda *args: pool.submit(built, *args).result(20))
    assert_matches(
        healpix_to_equirectangular(torch.ones(1, 12 * 11**2), 9, 7, "xy"), torch.ones(1, 9, 7), 1e-5
    )


def test_a_result_may_be_changed_in_place():
    x = torch.ones(3, 48, requires_grad=True)
    equirectangular_to_healpix(
        healpix_to_equirectangular(x, 4, 8).relu_(), 2, "xy"
    ).relu_().sum().backward()
    assert x.grad.sum().item() == pytest.approx(3 * 48)


def test_a_partial_view_may_cross_the_date_line(device):
    view = View(120, 250, -20, 60)
    image = image_of_directions(24, 39, view)
    back = healpix_to_equirectangular(map_of_directions(20).to(device), 24, 39, "ring", view)
    assert_matches(back, image, 0.01)
    signal = equirectangular_to_healpix(image.to(device), 20, "ring", view)
    inside = healpy.query_disc(20, healpy.ang2vec(185, 20, lonlat=True), 0.4)
    assert_matches(signal[:, inside], map_of_directions(20)[:, inside], 0.002)


@pytest.mark.parametrize("order", ["nested", "xy"])
def test_orders_and_batches_agree(order):
    images = torch.randn(2, 2, 16, 32, dtype=torch.float64) * 1e6
    ring = torch.stack([equirectangular_to_healpix(image, 8, "ring") for image in images])
    signal = equirectangular_to_healpix(images, 8, order)
    assert signal.dtype == images.dtype
    assert_matches(reorder(signal, order, "ring"), ring, 1e-6)
    back = healpix_to_equirectangular(signal, 16, 32, order)
    assert_matches(back, healpix_to_equirectangular(ring, 16, 32, "ring"), 1e-6)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32])
@pytest.mark.parametrize(("channels", "lanes"), [(1, 1), (3, 3), (3, 4)])
def test_a_photos_type_and_a_spare_lane_change_nothing(device, dtype, channels, lanes):
    photo = torch.randint(256, (11, 22, channels)).to(dtype).to(device)
    sphere, plain = (
        photo_to_sphere(photo, 3, WHOLE, lanes),
        photo_to_sphere(photo.float(), 3, WHOLE),
    )
    assert_matches(sphere[:, :channels], plain, 1e-6)
    assert_matches(*(sphere_to_photo(one, 11, 22, WHOLE) for one in (sphere, plain)), 1e-6)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="must be positive"):
        equirectangular_to_healpix(torch.ones(1, 0, 8), 2)
    with pytest.raises(TypeError, match="floating-point"):
        equirectangular_to_healpix(torch.ones(1, 4, 8, dtype=torch.uint8), 2)
    with pytest.raises(ValueError, match="not a whole HEALPix sphere"):
        healpix_to_equirectangular(torch.ones(1, 13), 4, 8)
    with pytest.raises(ValueError, match="north must lie above south"):
        View(south=10, north=-10)
