"""Every example runs as it is, and does what it claims."""

import re
import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def figures_of(tmp_path, monkeypatch, capsys):
    """Runs an example, and returns the decimal numbers that it printed."""

    def run(name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name])
        with torch.enable_grad():  # restores the mode, whatever the example does to it
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [float(number) for number in re.findall(r"\d+\.\d+", capsys.readouterr().out)]

    return run


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_every_example_is_run_by_a_test_below(name):
    assert f'figures_of("{name}")' in Path(__file__).read_text()


def test_the_photo_is_denoised(figures_of):
    before, after = figures_of("denoise_panorama.py")
    assert after > before + 8


def test_the_depth_frame_is_denoised(figures_of):
    before, after = figures_of("denoise_depth.py")
    assert after < before / 3


def test_the_swap_mends_the_edges_of_faces(figures_of):
    _, _, planar_inside, planar_edges, inside, edges = figures_of("swap_conv2d.py")
    assert inside == planar_inside
    assert edges < 0.8 * planar_edges


def test_inpainting_beats_interpolation(figures_of):
    interpolated, restored = figures_of("inpaint_panorama.py")
    assert restored > interpolated + 1.5


def test_the_masked_sky_is_denoised(figures_of, tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    _, observed, denoised = figures_of("masked_sky.py")
    assert denoised < 0.6 * observed
    assert (tmp_path / "masked_sky.png").exists()


def test_training_through_a_latitude_longitude_loss_beats_regridding_alone(figures_of):
    _, regridded, denoised = figures_of("latlon_loss.py")
    assert denoised < 0.8 * regridded


def test_an_imagenet_network_finds_the_ball_across_the_date_line(figures_of):
    pytest.importorskip("timm")
    true_lon, true_lat, lon, lat = figures_of("across_the_date_line.py")
    assert abs(lon - true_lon) < 5 and abs(lat - true_lat) < 5


def test_the_fused_weather_model_gives_the_same_forecast(figures_of):
    pytest.importorskip("physicsnemo")
    assert figures_of("fuse_weather_model.py")[-1] < 1e-5
