import numpy as np
import pytest

from oslo_ext.metrics import s_psnr, ws_psnr

pytestmark = pytest.mark.parametrize("metric", [ws_psnr, s_psnr])


def test_maps_may_be_big_endian_as_in_fits_or_reversed(metric):
    values = np.random.default_rng(0).random(48)
    for stored in values.astype(">f8"), values[::-1].copy()[::-1]:
        assert metric(stored, values + 0.1, order="ring") == pytest.approx(20)


def test_an_infinite_error_has_a_score(metric):
    assert metric(np.full((4, 8), np.inf), np.zeros((4, 8))) == -np.inf


@pytest.mark.parametrize(
    ("values", "peak", "message"),
    [
        (np.ones((3, 16, 32)), None, "not the shape of an image"),
        (np.ones((3, 192)), None, "order="),
        (np.ones((4, 8), np.int64), None, "give peak="),
        (np.ones((4, 8)), 0, "peak must be positive"),
    ],
)
def test_what_would_give_a_meaningless_score_is_refused(metric, values, peak, message):
    with pytest.raises(ValueError, match=message):
        metric(values, values * 2, peak)
