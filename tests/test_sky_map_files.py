import gzip

import healpy
import numpy as np
import pytest
from astropy.io import fits
from samples import random_pixels

from oslo_ext.files.sky_map import read_sky_map, write_sky_map

NPIX = 12 * 16**2


def save_sky(path, maps, **options):
    healpy.write_map(path, maps, dtype=[np.asarray(m).dtype for m in maps], **options)
    return path


@pytest.mark.parametrize("name", ["sky.fits", "sky.fits.gz"])
@pytest.mark.parametrize("nest", [False, True])
@pytest.mark.parametrize("partial", [False, True])
def test_only_known_values_change(tmp_path, name, nest, partial):
    maps = [random_pixels(NPIX, "float32") - 2, random_pixels(NPIX, "float64") * 1e-9]
    for values in maps:
        values[5:9] = healpy.UNSEEN
    maps[1][20] = np.nan
    hits = np.arange(NPIX, dtype=np.int32)
    options = {"column_names": ["I", "Q", "HITS"], "extra_header": [("FREQ", 143)]}
    source = save_sky(tmp_path / name, [*maps, hits], nest=nest, partial=partial, **options)

    sky = read_sky_map(source)
    assert (sky.order, sky.columns) == ("nested" if nest else "ring", ["I", "Q"])
    assert np.flatnonzero(np.isnan(sky.values("Q"))).tolist() == [5, 6, 7, 8, 20]
    for column in sky.columns:
        sky.update(column, np.nan_to_num(sky.values(column)) * 2)
    write_sky_map(target := tmp_path / f"out-{name}", sky)

    assert target.read_bytes().startswith(b"\x1f\x8b" if name.endswith(".gz") else b"SIMPLE")
    assert fits.getheader(target, 1) == fits.getheader(source, 1)
    np.testing.assert_array_equal(fits.getdata(target)["HITS"], fits.getdata(source)["HITS"])
    for field, values in enumerate(maps):
        expected = np.where(values < -1e30, values, 2 * values)
        np.testing.assert_allclose(healpy.read_map(target, field, nest=nest), expected, 1e-6)


@pytest.mark.parametrize(
    "names, wanted, expected",
    [
        ("TEMPERATURE N_OBS", "", "TEMPERATURE"),
        ("I_STOKES Q_STOKES Hits II_cov TMASK", "", "I_STOKES Q_STOKES"),
        ("TEMPERATURE N_OBS", "n_obs", "N_OBS"),
        ("VARIANCE", "", "VARIANCE"),
    ],
)
def test_counts_masks_and_errors_are_no_signal(tmp_path, names, wanted, expected):
    maps = [np.ones(NPIX, np.float32) for _ in names.split()]
    source = save_sky(tmp_path / "sky.fits", maps, column_names=names.split())
    assert read_sky_map(source, wanted.split()).columns == expected.split()


def test_other_hdus_and_checksums_stay_valid(tmp_path):
    with fits.open(save_sky(tmp_path / "a.fits", [np.arange(NPIX, dtype=np.int16)])) as hdus:
        hdus.insert(1, fits.ImageHDU(random_pixels((3, 4), "uint16")))
        hdus.writeto(tmp_path / "b.fits", checksum=True)
    sky = read_sky_map(tmp_path / "b.fits")
    sky.update("T", sky.values("T") + 0.9)
    write_sky_map(tmp_path / "c.fits", sky)
    with fits.open(tmp_path / "c.fits") as hdus:
        assert [hdu.verify_checksum() for hdu in hdus] == [1, 1, 1]
        np.testing.assert_array_equal(hdus[1].data, random_pixels((3, 4), "uint16"))
        np.testing.assert_array_equal(hdus[2].data["T"].ravel(), np.arange(NPIX) + 1)


@pytest.mark.parametrize("scale, zero", [(1, 0), (0.5, 10), (1, 32768)])
def test_scaled_integers_keep_their_holes_and_never_wrap(tmp_path, scale, zero):
    steps = np.zeros(NPIX, ">i2")
    steps[:4] = -32768, 32767, -32767, 7
    table = fits.BinTableHDU.from_columns([fits.Column("T", "I", null=-32768, array=steps)])
    table.header.update(ORDERING="RING", NSIDE=16)
    table.writeto(source := str(tmp_path / "in.fits"))
    with fits.open(source, "update") as hdus:
        hdus[1].header.update(TSCAL1=scale, TZERO1=zero)

    sky = read_sky_map(source)
    values = sky.values("T")
    assert np.flatnonzero(np.isnan(values)).tolist() == [0]
    values[:4] += scale * np.array([3, 3, -3, 2.8])
    sky.update("T", values)
    write_sky_map(target := str(tmp_path / "out.fits"), sky)
    written = fits.getdata(target).view(np.ndarray)["T"]
    assert written[:5].tolist() == [-32768, 32767, -32767, 10, 0]


@pytest.mark.parametrize(
    "key, value, cause",
    [
        ("ORDERING", "NUNIQ", "multi-order"),
        ("ORDERING", "", "set it to 'RING' or 'NESTED'"),
        ("NSIDE", 8, "do not fit nside 8"),
        ("NSIDE", 8192, "past the limit"),
    ],
)
def test_a_header_that_cannot_be_right_is_refused(tmp_path, key, value, cause):
    path = save_sky(tmp_path / "sky.fits", [np.ones(NPIX)])
    fits.setval(path, key, value=value, ext=1)
    with pytest.raises(ValueError, match=cause):
        read_sky_map(path)


def test_flat_images_missing_columns_and_cut_files_are_refused(tmp_path):
    fits.writeto(tmp_path / "flat.fits", np.ones((4, 8)))
    with pytest.raises(ValueError, match="no HEALPix map"):
        read_sky_map(tmp_path / "flat.fits")
    path = save_sky(tmp_path / "sky.fits", [random_pixels(NPIX, "float32")])
    with pytest.raises(ValueError, match="no column Z: choose from T"):
        read_sky_map(path, ["Z"])
    data = path.read_bytes()
    for cut in (data[:100], data[:4000], data[:9000], gzip.compress(data)[:9000]):
        path.write_bytes(cut)
        with pytest.raises(ValueError, match="truncated or damaged"):
            read_sky_map(path)
