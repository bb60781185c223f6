import re

import cv2
import numpy as np
import pytest
import torch

from oslo_ext import PCNN, SRCNN, denoise_depth
from oslo_ext.cli import main
from oslo_ext.data.depth import sensors
from oslo_ext.data.depth.maps import read_clean_maps
from oslo_ext.data.depth.scenes import Dice, RealScenes
from oslo_ext.data.draws import with_noise
from oslo_ext.evaluation import depth_scores
from oslo_ext.training import depth
from oslo_ext.training.depth.batches import DepthBatches
from oslo_ext.training.recipe import Recipe

CPU = torch.device("cpu")


def disc(size=48):
    y, x = np.indices((size, size)) - size / 2
    return np.where(np.hypot(x, y) < size / 3, 180, 60).astype(np.uint8)


@pytest.fixture
def maps(tmp_path):
    folder = tmp_path / "maps"
    folder.mkdir()
    with_hole = disc().astype(np.uint16) * 20
    with_hole[:4, :4] = 0
    cv2.imwrite(str(folder / "small.png"), with_hole)
    cv2.imwrite(str(folder / "large.png"), disc(56))
    (folder / "notes.txt").write_text("not a map")
    return folder


def test_maps_are_filled_and_scaled(maps):
    read = read_clean_maps(maps)
    assert np.array_equal(read["large.png"], disc(56))
    np.testing.assert_allclose(read["small.png"], disc() * (255 / 180), rtol=1e-6)


def test_magnified_edges_stay_sharp():
    patches = RealScenes([disc()], CPU)(Dice(torch.Generator().manual_seed(0), 50), 32).abs()
    highest = patches.amax((1, 2), keepdim=True)
    mixed = ((patches > 0.01 * highest) & (patches < 0.99 * highest)).flatten(1).any(1)
    assert 0 < mixed.sum() <= 10  # those that imitate a sensor's mixed pixels


def test_batches_have_unit_noise_holes_and_steps_of_every_height():
    batches = DepthBatches([disc()], 200, 32, CPU)
    noisy, clean = batches(3)
    assert clean.isfinite().all() and 0.01 < noisy.isnan().float().mean() < 0.2
    assert (noisy - clean).square().nanmean().sqrt() == pytest.approx(1, abs=0.1)
    steps = clean.diff().abs().amax((1, 2, 3))
    assert all(((steps > low) & (steps < 10 * low)).any() for low in (1, 10, 100, 500))
    assert not torch.equal(batches(4)[1], clean)
    assert torch.equal(batches(3)[1], clean)


@pytest.mark.parametrize(
    ("sensor", "correlation", "terraced"),
    [
        (sensors.white_noise, (-0.05, 0.05), False),
        (sensors.structured_light, (0.3, 0.8), True),
        (sensors.block_matching, (0.7, 1), False),
        (sensors.whole_pixel_stereo, (0.4, 0.9), True),
        (sensors.time_of_flight, (0.3, 0.8), False),
        (sensors.coarser_scale, (0.5, 0.9), False),
    ],
)
def test_each_sensor_has_its_own_kind_of_noise(sensor, correlation, terraced):
    clean = 0.1 * torch.arange(48.0).expand(60, 48, 48)
    measured, truth = sensor(clean, Dice(torch.Generator().manual_seed(0), 60))
    error = measured - truth
    assert 0.55 < error.std() < 1.3 and abs(error.mean()) < 0.1
    assert correlation[0] < (error[..., 1:] * error[..., :-1]).mean() / error.var() < correlation[1]
    assert ((measured.diff() == 0).float().mean() > 0.5) == terraced


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_training_improves_and_leaves_the_first_network_frozen(name, maps, tmp_path):
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")
    clean = read_clean_maps(maps)
    trainer = depth.DepthTrainer(clean, torch.device(name), batch_size=6, patch_size=20)
    first, (noisy, truth) = SRCNN(3).to(name), DepthBatches([disc()], 16, 24, torch.device(name))(0)
    before = depth.euclidean_loss(first.denoise(noisy), noisy, truth).item()
    trainer.train_first([first], Recipe(120, 2e-3, warmup_steps=10), tmp_path / "first")
    assert depth.euclidean_loss(first.denoise(noisy), noisy, truth) < 0.97 * before

    frozen = {key: value.clone() for key, value in first.state_dict().items()}
    models = [depth.pcnn_behind(first, 4, bilateral) for bilateral in (False, True)]
    trainer.train_second(models, Recipe(6, 1e-3), tmp_path / "second")
    torch.testing.assert_close(first.state_dict(), frozen, rtol=0, atol=0)
    assert all(model.second.tail.weight.any() for model in models)


def test_train_then_evaluate(maps, tmp_path, capsys):
    run = tmp_path / "run"
    train = ["train", "depth", str(maps), "-o", str(run), "--layers", "3", "4", "--steps", "6"]
    train += ["--batch", "2", "--patch", "16", "--device", "cpu", "-q"]
    assert main(train) == 0
    weights = run / "pcnn.safetensors"
    trained = PCNN.load(weights)
    assert trained.config == {"first": 3, "second": 4, "bilateral": True}
    weights.unlink()
    assert main(train) == 0  # resumes from both checkpoints
    torch.testing.assert_close(
        PCNN.load(weights).state_dict(), trained.state_dict(), rtol=0, atol=0
    )

    further = ["-o", str(tmp_path / "further"), "--start-from", str(weights)]
    assert main([*train, *further, "--layers", "5", "5", "--learning-rate", "1e-9"]) == 0
    again = PCNN.load(tmp_path / "further/pcnn.safetensors")
    torch.testing.assert_close(again.state_dict(), trained.state_dict(), rtol=0, atol=1e-7)

    capsys.readouterr()
    evaluate = ["evaluate", "depth", str(maps), "--weights", str(weights), "--tune-on", str(maps)]
    assert main([*evaluate, "-q"]) == 0
    head, *rows = capsys.readouterr().out.splitlines()
    assert head.split()[-3:] == ["large", "small", "mean"]
    assert [row.split()[0] for row in rows[:5]] == [
        "Gaussian",
        "median",
        "mean",
        "bilateral",
        "SRCNN",
    ]
    clean, printed = read_clean_maps(maps)["large.png"], [float(row.split()[-3]) for row in rows]
    noisy = with_noise(clean, 15, 0)
    ours = denoise_depth(noisy, 15, np.ones(noisy.shape, bool), model=trained)
    assert printed[-1] == pytest.approx(20 * np.log10(255 / np.std(ours - clean, mean=0)), abs=0.01)
    gains = np.subtract(printed, 20 * np.log10(255 / 15))  # over doing nothing
    assert gains.min() > 1 and gains[3:].min() > 8


def test_filters_are_tuned_to_the_noise():
    crops = [one[::4, ::4].copy() for one in depth_scores.generated_crops(6)]
    light, heavy = (depth_scores.tuned_filters(crops, sigma) for sigma in (3, 40))
    assert light["Gaussian"].keywords["width"] < heavy["Gaussian"].keywords["width"]
    assert depth_scores.psnr(disc() + 2.55, disc()) == pytest.approx(40)


@pytest.mark.parametrize(
    ("extra", "message"),
    [(["--layers", "3", "2"], "at least 3 layers"), (["--batch", "0"], "at least one patch")],
)
def test_bad_settings_are_refused_before_training(maps, tmp_path, capsys, extra, message):
    assert main(["train", "depth", str(maps), "-o", str(tmp_path / "run"), *extra]) == 1
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "run").exists()


def test_an_empty_folder_is_named(tmp_path):
    with pytest.raises(ValueError, match="holds no depth maps"):
        read_clean_maps(tmp_path)
