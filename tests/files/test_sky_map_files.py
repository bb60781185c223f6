import gzip
import re

import healpy
import numpy as np
import pytest
from astropy.io import fits
from samples import random_pixels
from skies import e_mode, gaussian_sky, noise

from oslo_ext import Grid, denoise_map
from oslo_ext.files.sky_map import read_sky_map, write_sky_map

NPIX = 12 * 16**2


def save_sky(path, maps, **options):
    healpy.write_map(path, maps, dtype=[np.asarray(m).dtype for m in maps], **options)
    return path


def table_of(columns, **header):
    table = fits.BinTableHDU(np.rec.fromarrays(list(columns.values()), names=list(columns)))
    table.header.update({"ORDERING": "RING", "NSIDE": 16} | header)
    return table


def save_table(path, columns, **header):
    table_of(columns, **header).writeto(path)
    return path


@pytest.fixture
def denoise(run):
    """Runs the command, and returns its output's path and what it printed."""

    def denoise(source, *options, error=None):
        target = source.with_name(f"clean-{source.name}")
        printed = run("denoise --overwrite", str(source), "-o", str(target), *options, error=error)
        assert target.exists() != bool(error)
        return target, printed.out

    return denoise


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
        ("ERR_TEMP SIGMA I_RMS IVAR GLON RA2000 GOOD Temp", "", "Temp"),
        ("TEMPERATURE N_OBS", "n_obs", "N_OBS"),
        ("DUST", "", "DUST"),
    ],
)
def test_only_known_signals_are_chosen(tmp_path, names, wanted, expected):
    source = save_table(tmp_path / "sky.fits", dict.fromkeys(names.split(), np.ones(NPIX)))
    assert read_sky_map(source, wanted.split()).columns == expected.split()


def test_columns_that_may_be_anything_must_be_named(tmp_path):
    source = save_table(tmp_path / "sky.fits", {"DUST": np.ones(NPIX), "GLON": np.ones(NPIX)})
    with pytest.raises(ValueError, match="choose from DUST, GLON with --columns"):
        read_sky_map(source)


@pytest.mark.parametrize(
    "column, other, expected",
    [
        ("I_STOKES", "II_COV", 4),
        ("TEMPERATURE", "ERR_TEMP", 16),
        ("I", "I_RMS", 16),
        ("SIGNAL", "SERROR", 16),
        ("T", "IVAR", 0.25),
        ("Q_STOKES", "QQ_cov", 4),
        ("DUST", "DUST_VAR", 4),
        ("Q_STOKES", "QU_COV", None),
        ("Q_STOKES", "SIGMA", None),
        ("I_STOKES", "BETA_ERR", None),
    ],
)
def test_a_variance_is_found_by_its_name(tmp_path, column, other, expected):
    source = save_table(tmp_path / "sky.fits", {column: np.ones(NPIX), other: np.full(NPIX, 4.0)})
    variance = read_sky_map(source, [column]).variance(column)
    assert (None if variance is None else variance[0]) == expected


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


@pytest.mark.parametrize(
    "pixels, cause",
    [([3, 4, 3], "a pixel twice"), ([0, 1, NPIX], "no pixels"), ([0, 1, 1.5], "no pix")],
)
def test_pixel_numbers_that_cannot_be_right_are_refused(tmp_path, pixels, cause):
    source = save_table(tmp_path / "sky.fits", {"T": np.ones(3), "PIXEL": np.array(pixels)})
    with pytest.raises(ValueError, match=cause):
        read_sky_map(source)


def test_a_gzipped_file_is_refused_from_its_headers(tmp_path):
    """None of these has the data that it announces, so reading on would find it truncated."""
    primary, path = fits.PrimaryHDU().header.tostring().encode(), tmp_path / "sky.fits.gz"
    image = fits.ImageHDU(np.zeros(1)).header
    image["NAXIS1"] = 1 << 26
    small, large = (table_of({"T": np.ones(1)}, NSIDE=nside).header for nside in (16, 4096))
    small["NAXIS2"], large["NAXIS2"] = 1 << 26, 1 << 32
    endless = b"XTENSION" + b" " * (9 << 20)
    for rest in [header.tostring().encode() for header in (image, small, large)] + [endless]:
        path.write_bytes(gzip.compress(primary + rest, 1))
        with pytest.raises(ValueError, match="past the limit"):
            read_sky_map(path)


def test_what_follows_the_last_hdu_is_not_inflated(tmp_path):
    path = save_table(tmp_path / "sky.fits", {"T": np.ones(NPIX)})
    path.write_bytes(gzip.compress(path.read_bytes() + bytes(1 << 24), 1)[:-100])
    assert read_sky_map(path).columns == ["T"]


def test_values_that_are_not_finite_are_never_stored(tmp_path):
    sky = read_sky_map(save_table(tmp_path / "sky.fits", {"T": np.ones(NPIX)}))
    with pytest.raises(ValueError, match="not finite"):
        sky.update("T", np.full(NPIX, np.nan))


def test_every_table_is_denoised_as_python_would_and_reported(tmp_path, denoise):
    noisy = (gaussian_sky(16, 3, 0.5)[0] + noise(NPIX)).astype(np.float32)
    noisy[600:640] = healpy.UNSEEN
    maps = {"RING": noisy, "NESTED": healpy.reorder(noisy, r2n=True)}
    tables = [table_of({"T": maps[order], "GLON": noise(NPIX)}, ORDERING=order) for order in maps]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(tmp_path / "sky.fits.gz", checksum=True)
    target, said = denoise(tmp_path / "sky.fits.gz", "--preview")
    assert re.search(r"HDU 1 T sigma (0\.9|1\.0)\d*, measured; HDU 2 T sigma", said)
    with fits.open(target) as hdus:
        for hdu, order in zip(hdus[1:], maps, strict=True):
            assert hdu.verify_checksum() == 1
            np.testing.assert_array_equal(hdu.data["GLON"], noise(NPIX))
            np.testing.assert_array_equal(
                hdu.data["T"], denoise_map(maps[order], None, order.lower())
            )


def test_a_partial_sky_with_its_pixels_in_the_second_column(tmp_path, denoise):
    pixels = np.random.default_rng(0).permutation(4096) + 4096 * 777
    columns = {"SIGNAL": noise(4096), "PIXEL": pixels}
    source = save_table(tmp_path / "sky.fits", columns, NSIDE=4096, ORDERING="NESTED")
    target, said = denoise(source, "--sigma", "0")
    assert "SIGNAL unchanged: sigma is 0" in said
    assert target.read_bytes() == source.read_bytes()
    written = fits.getdata(denoise(source)[0])
    np.testing.assert_array_equal(written["PIXEL"], pixels)
    expected = denoise_map(noise(4096), grid=Grid(4096, pixels=pixels))
    np.testing.assert_array_equal(written["SIGNAL"], expected)


def test_the_variance_gives_the_noise_and_pixels_with_no_hits_are_holes(tmp_path, denoise):
    sigma, hits = np.linspace(0.2, 2, NPIX), np.arange(NPIX) % 50
    noisy = np.where(hits, gaussian_sky(16, 2, 3)[0] + sigma * noise(NPIX), 7.5)
    columns = {"I_STOKES": noisy, "HITS": hits, "II_COV": sigma**2}
    target, said = denoise(save_table(tmp_path / "sky.fits", columns))
    assert re.search(r"I_STOKES sigma 1\.1\d*, from the variance", said)
    expected = denoise_map(np.where(hits, noisy, np.nan), sigma, "ring")
    np.testing.assert_allclose(
        fits.getdata(target)["I_STOKES"], np.nan_to_num(expected, nan=7.5), atol=0.05
    )


@pytest.mark.parametrize("convention, sign", [("COSMO", 1), ("IAU", -1)])
def test_q_and_u_are_a_pair_in_either_convention(tmp_path, denoise, convention, sign):
    q, u = noisy = e_mode(16) + 0.2 * noise(2, NPIX)
    columns = {"Q_STOKES": q, "U_STOKES": sign * u}
    source = save_table(tmp_path / "sky.fits", columns, POLCCONV=convention)
    expected = denoise_map(noisy, 0.2, "ring", polarised=True)
    written = fits.getdata(denoise(source, "--sigma", "0.2")[0])
    np.testing.assert_array_equal([written["Q_STOKES"], sign * written["U_STOKES"]], expected)
    written = fits.getdata(denoise(source, "--sigma", "0.2", "--columns", "Q_STOKES")[0])
    np.testing.assert_array_equal(
        [written["Q_STOKES"], sign * written["U_STOKES"]], [expected[0], u]
    )


def test_a_map_that_shows_no_noise_asks_for_sigma_and_is_not_written(tmp_path, denoise):
    source = save_table(tmp_path / "sky.fits", {"T": gaussian_sky(16, 2, 30)[0] + noise(NPIX)})
    denoise(source, error="T: .*no white noise.*give sigma")


def test_a_mask_alone_is_unchanged_and_said_to_be(tmp_path, denoise):
    source = save_table(tmp_path / "sky.fits", {"GOOD": (np.arange(NPIX) < 2000).astype(float)})
    source.chmod(0o600)
    target, said = denoise(source)
    assert "GOOD unchanged: " in said
    assert target.stat().st_mode & 0o777 == 0o600
    assert target.read_bytes() == source.read_bytes()
