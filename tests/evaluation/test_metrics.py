import healpy
import numpy as np
import pytest

from oslo_ext.metrics import icosahedron_points, s_psnr, ws_psnr


def test_errors_count_by_area():
    clean = np.zeros((180, 360, 3), np.uint8)
    capped = clean.copy()
    capped[:60] = 255  # down to 30 degrees north: a quarter of the sphere
    assert ws_psnr(capped, clean) == pytest.approx(10 * np.log10(4))
    assert ws_psnr(capped / 255, clean / 255) == pytest.approx(10 * np.log10(4))
    assert s_psnr(capped, clean) == pytest.approx(10 * np.log10(4), abs=0.05)
    assert ws_psnr(clean, clean) == np.inf


@pytest.mark.parametrize("metric", [ws_psnr, s_psnr])
def test_maps_and_images_compare_in_any_pairing(metric):
    ring = np.array(healpy.pix2vec(64, np.arange(12 * 64**2)))
    nested = healpy.reorder(ring, r2n=True)
    angles = np.meshgrid(np.arange(-179.5, 180), np.arange(89.5, -90, -1))
    image = healpy.ang2vec(*map(np.ravel, angles), lonlat=True).reshape(180, 360, 3)
    assert metric(ring + 0.1, nested, order=("ring", "nested")) == pytest.approx(20)
    assert metric(nested + 0.1, image, order=("nested", None)) == pytest.approx(20, abs=0.05)
    assert metric(image + 0.1, ring, order=(None, "ring")) == pytest.approx(20, abs=0.05)


def test_the_icosahedron_has_its_points_once_each():
    assert len(icosahedron_points()[0]) == 655_362
    latitude, longitude = icosahedron_points(2)
    points = healpy.ang2vec(longitude, latitude, lonlat=True)
    nearest = np.degrees(np.arccos(np.sort(points @ points.T)[:, -2]))
    assert 15 < nearest.min() < nearest.max() < 19


def test_points_come_from_a_file(tmp_path):
    image = np.zeros((4, 8))
    image[0, 6] = 0.1
    (tmp_path / "points.txt").write_text("2\n80 100\n70.5 120\n")
    assert s_psnr(image, image * 0, points=tmp_path / "points.txt") == pytest.approx(20)
    (tmp_path / "points.txt").write_text("north pole")
    with pytest.raises(ValueError, match="a latitude and a longitude"):
        s_psnr(image, image, points=tmp_path / "points.txt")


def test_mismatches_are_named():
    with pytest.raises(ValueError, match="shapes differ"):
        ws_psnr(np.ones((4, 8)), np.ones((8, 16)))
    with pytest.raises(ValueError, match="common peak"):
        ws_psnr(np.ones((4, 8)), np.ones((4, 8), np.uint8))
    with pytest.raises(ValueError, match="order="):
        ws_psnr(np.ones(48), np.ones(48))
