import cv2
import numpy as np
import pytest
import torch
from samples import load, save

from oslo_ext import SphereDRUNet
from oslo_ext.cli import main
from oslo_ext.evaluation.protocols import compare
from oslo_ext.evaluation.protocols.methods import Networks, attempts
from oslo_ext.evaluation.protocols.projections import CUBE, from_cube, views
from oslo_ext.evaluation.protocols.sizes import Sizes


def scene(width, seed=0):
    coarse = np.random.default_rng(seed).integers(60, 196, (4, 8, 3), np.uint8)
    return cv2.resize(coarse, (width, width // 2), interpolation=cv2.INTER_CUBIC)


def centred(width):
    return torch.from_numpy(scene(width)).permute(2, 0, 1) / 255 - 0.5


def identity(channels=3, residual=False, scales=2):
    """A network that returns its input."""
    model = SphereDRUNet(channels, [4] * scales, 0, 2, residual).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    if not residual:
        for layer in model.head, model.tail:
            layer.weight[:channels, :channels, 1, 1] = torch.eye(channels)
    return model


def pair(model):
    return Networks({"sphere": model}, {"ERP": model})


@pytest.fixture
def photos(tmp_path):
    return save(tmp_path / "photos" / "a.png", scene(128)).parent


def evaluate(*arguments):
    return main(["evaluate", "panorama", *map(str, arguments)])


def test_the_grids_are_those_of_the_documented_figures():
    assert Sizes.of(3072) == Sizes(3072, 1712, 352, 496)


def test_a_cubemap_projects_back():
    image = centred(128)
    assert (from_cube(views(image, CUBE, 48, 1, 1), 128) - image)[:, 8:-8].std() < 0.01


@pytest.mark.parametrize("width", [128, 64])
@pytest.mark.parametrize(("channels", "residual"), [(3, True), (3, False), (1, False)])
def test_each_network_gets_the_range_that_it_was_trained_on(width, channels, residual):
    model, clean, lowest = identity(channels, residual), centred(width), []
    model.register_forward_pre_hook(lambda _, inputs: lowest.append(inputs[0].min()))
    made = list(attempts(pair(model), clean, torch.randn_like(clean), 1 / 255, Sizes.of(128)))
    assert [attempt.row for attempt in made] == ["sphere", "ERP", "cubemap"]
    assert [bool(low < 0) for low in lowest] == [residual] * 3
    assert all((result - truth).abs().mean() < 0.03 for _, result, truth in made)


def test_noise_has_its_level_and_a_deep_network_gets_grids_that_it_can_halve(photos):
    scores = compare([photos / "a.png"], pair(identity(scales=5)), [2.55]).scores
    for metric in "WS-PSNR", "S-PSNR":
        assert scores["matched", metric, "ERP", 2.55] == [pytest.approx(40, abs=0.3)]
        assert scores["paper", metric, "ERP", 2.55][0] > 44  # reducing the photo averages noise


def test_the_command_prints_tables_and_crops_for_unequal_photos(photos, tmp_path, capsys):
    save(photos / "a.tif", scene(65, 1)[..., 0])
    crops = tmp_path / "crops"
    assert evaluate(photos, "--tables", "--sigma=40", "--width=96", "--crops", crops) == 0
    out = capsys.readouterr().out
    assert "the sphere's own weights" in out and "96 wide" in out and "65 wide" in out
    rows = [line.strip("| ").split(" | ") for line in out.splitlines() if line.startswith("| ")]
    assert [row[0] for row in rows[:4]] == ["paper protocol, WS-PSNR", "sphere", "ERP", "cubemap"]
    figures = [float(figure) for head, figure in rows if "protocol" not in head]
    assert len(figures) == 12 and min(figures) > 20  # the noisy photo has 16 dB
    sheets = [load(path) for path in sorted(crops.iterdir())]
    assert [sheet.shape for sheet in sheets] == [(640, 5 * 320, 3)] * 2
    clean, noisy, sphere, *_ = np.hsplit(sheets[0].astype(float), 5)
    assert np.std(sphere - clean) < 0.6 * np.std(noisy - clean)


def test_planar_weights_are_used_and_crops_are_kept(photos, tmp_path, capsys):
    identity().save(weights := tmp_path / "planar.safetensors")
    (old := tmp_path / "a.png.crops.png").write_text("mine")
    command = photos, "--tables", "--sigma=10", "--planar-weights", weights, "--crops", tmp_path
    assert evaluate(*command) == 1
    assert "--overwrite" in capsys.readouterr().err and old.read_text() == "mine"
    assert evaluate(*command, "--overwrite") == 0
    out = capsys.readouterr().out
    assert "own weights" not in out and load(old).ndim == 3
    matched = [line for line in out.splitlines() if line.startswith("| ERP")][2]
    assert float(matched.split()[3]) == pytest.approx(20 * np.log10(25.5), abs=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--crops=out"], "--crops needs --tables"),
        (["--tables", "--estimate"], "leave out --estimate"),
        (["--tables", "--width=0"], "64 pixels or more, not 0"),
        (["--tables", "--sigma=300"], "from 0 to 255"),
        (["--tables", "--crops=photos"], "holds the photos"),
        (["--tables", "--crops=out"], "tiny.png: the tables need a width of 64"),
    ],
)
def test_bad_input_is_refused_before_any_work(photos, monkeypatch, capsys, options, message):
    save(photos / "tiny.png", scene(32))
    monkeypatch.chdir(photos.parent)
    assert evaluate(photos, *options) == 1
    assert message in capsys.readouterr().err
    assert not (photos.parent / "out").exists()
