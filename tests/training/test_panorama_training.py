from dataclasses import replace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch

from oslo_ext import Grid, SphereDRUNet, denoise_panorama
from oslo_ext.cli import main
from oslo_ext.data.camera import photograph
from oslo_ext.data.draws import Draws, with_noise
from oslo_ext.data.jpeg import compress
from oslo_ext.data.photos import PhotoStream, list_photos
from oslo_ext.data.views import random_mosaic
from oslo_ext.functional import sphere_conv2d
from oslo_ext.metrics import ws_psnr
from oslo_ext.models.meter import NoiseMeter
from oslo_ext.models.refiner import Refiner
from oslo_ext.training.panorama import (
    PRESETS,
    WEIGHTS_NAME,
    meter,
    pairs,
    patch_pool,
    small_networks,
)
from oslo_ext.training.panorama.pairs import CLEAN, NOISE_MAP, NOISY, mixed_pair
from oslo_ext.training.panorama.patches import PatchLayout

CPU = torch.device("cpu")


def scene(seed, height=64):
    coarse = np.random.default_rng(seed).integers(40, 216, (8, 16, 3), np.uint8)
    return cv2.resize(coarse, (2 * height, height), interpolation=cv2.INTER_CUBIC)


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for seed in range(5):
        cv2.imwrite(str(folder / f"{seed}.png"), scene(seed))
    return folder


def test_patches_keep_the_neighbours_that_they_have_on_the_sphere():
    layout, weight = PatchLayout(48, 16, True, CPU), torch.randn(1, 1, 3, 3)
    sphere = torch.randn(1, 12 * 48**2)
    picks = [rows[-layout.counts[kind] :].flatten() for kind, rows in layout.rows.items()]
    rows = torch.cat(picks)
    on_patches = sphere_conv2d(sphere[:, rows], weight, grid=layout.grid)[0]
    on_sphere = sphere_conv2d(sphere, weight, grid=Grid(48, "xy"))[0, rows]
    same = torch.isclose(on_patches, on_sphere, atol=1e-4)
    # Only the rim of a patch lacks neighbours.
    assert layout.patch_means(same[None].float()).min() >= 14**2 / 16**2


def test_a_batch_depends_on_its_step_alone(photos):
    preset = replace(PRESETS["shipped"], nside=16, patch=16, pool=3, renew_every=2)
    layout = PatchLayout(16, 16, True, CPU)
    walked, jumped = (patch_pool(list_photos(photos), preset, layout, CPU) for _ in range(2))
    batches = [walked(step)[0] for step in range(10)]
    assert torch.equal(jumped(9)[0], batches[9])
    assert not torch.equal(batches[8], batches[9])


def noises_and_maps(kind, monkeypatch):
    """Of 16 pairs of one kind, from a plain grey scene."""

    def grey(width, *_):
        return torch.full((3, width // 2, width), 0.5)

    monkeypatch.setattr(pairs, "_KINDS", {kind: 1})
    made = torch.stack([mixed_pair(grey, 28, Draws([seed], CPU)) for seed in range(16)])
    assert made.isfinite().all()
    return (made[..., NOISY] - made[..., CLEAN]).std((1, 2)), made[..., NOISE_MAP].mean((1, 2))


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    # On the sphere a photo's noise lacks its finest part, so it is a little under its map.
    [("white", 0.7, 0.95), ("on the sphere", 0.97, 1.03), ("clean", 0, 0), ("blank", 0, 0)],
)
def test_every_pair_has_the_noise_that_its_map_states(monkeypatch, kind, low, high):
    noise, stated = noises_and_maps(kind, monkeypatch)
    assert ((low * stated <= noise) & (noise <= high * stated)).all()
    assert (stated > 0).all() or kind == "clean"


def test_a_cameras_noise_map_is_a_hint_that_follows_its_noise(monkeypatch):
    noise, stated = noises_and_maps("camera", monkeypatch)
    # The noise meter overstates such noise, as suits the denoiser.
    assert (noise > 0).all() and 0.5 < noise.mean() / stated.mean() < 1
    assert torch.stack([noise, stated]).corrcoef()[0, 1] > 0.8


def test_a_large_folder_is_seen_whole_and_decoded_seldom():
    decoded = []

    def read(path):
        decoded.append(path)
        return np.zeros(1, np.float32)

    stream = PhotoStream(range(150), read, 48, CPU, 0)
    for number in range(4500):
        stream(number)
    assert len(set(decoded)) == 150
    assert len(decoded) < 4500 / 8


@pytest.mark.parametrize("quality", [40, 90])
def test_simulated_jpeg_is_close_to_the_codec(quality):
    noise = np.random.default_rng(0).normal(0, 8, (64, 128, 3))
    image = (scene(0) + noise).clip(0, 255).astype(np.uint8)
    _, data = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    real = cv2.imdecode(data, cv2.IMREAD_COLOR_RGB).astype(float)
    ours = compress(torch.from_numpy(image).permute(2, 0, 1) / 255, quality, True)
    assert np.std(ours.permute(1, 2, 0).numpy() * 255 - real) < 0.3 * np.std(image - real)


def test_the_camera_adds_about_the_noise_asked_for():
    clean = torch.from_numpy(scene(0)).permute(2, 0, 1) / 255
    for seed in range(12):
        assert 0.015 < (photograph(clean, 0.04, Draws([seed], CPU)) - clean).std() < 0.06


@pytest.mark.parametrize("preset", PRESETS)
def test_the_commands_train_and_score(photos, tmp_path, preset, monkeypatch, capsys):
    small = {**PRESETS[preset].model, "widths": (4, 8), "blocks": 1}
    monkeypatch.setitem(PRESETS, preset, replace(PRESETS[preset], model=small))
    sizes = ["--steps=3", "--nside=16", "--patch=16", "--pool=2", f"--preset={preset}"]
    assert main(["train", "panorama", str(photos), "-o", str(tmp_path / "run"), *sizes]) == 0
    weights = tmp_path / "run" / WEIGHTS_NAME
    assert SphereDRUNet.load(weights).config["widths"] == [4, 8]
    assert "ws_psnr" in (tmp_path / "run" / "log.csv").read_text()
    assert main(["evaluate", "panorama", str(photos), "--sigma=30", f"--weights={weights}"]) == 0
    name, score = capsys.readouterr().out.splitlines()[-1].split()
    assert name == "mean"
    model, scores = SphereDRUNet.load(weights), []
    for seed in range(5):
        clean = np.float32(scene(seed)[..., ::-1]) / 255
        denoised = denoise_panorama(with_noise(clean, 30 / 255, seed), 30 / 255, model=model)
        scores.append(ws_psnr(denoised.clip(0, 1), clean))
    assert float(score) == pytest.approx(np.mean(scores), abs=0.01)


def test_a_mosaic_at_zoom_one_holds_the_photos_own_pixels():
    photos = [torch.full((9 + n, 20 - n, 3), 20 * n, dtype=torch.uint8) for n in range(8)]
    squares = random_mosaic(photos, 32, 1, Draws([0], CPU)).sum(0).view(2, 8, 4, 8)
    assert squares.std((1, 3)).max() < 1e-6
    assert (squares.mean((1, 3)).flatten().diff() > 0).all()


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (70, 50)])
def test_training_goes_on_from_weights_with_flat_photos_of_any_shape(photos, tmp_path, shape):
    (tmp_path / "flat").mkdir()
    cv2.imwrite(str(tmp_path / "flat/a.png"), np.full(shape, 90, np.uint8))
    start = SphereDRUNet(3, (4, 8), 1, residual=True)
    start.save(tmp_path / "start.safetensors")
    options = ["--steps=2", "--nside=16", "--patch=16", "--pool=2", "--preset=large"]
    options += [f"--flat={tmp_path / 'flat'}", f"--start={tmp_path / 'start.safetensors'}"]
    assert main(["train", "panorama", str(photos), "-o", str(tmp_path / "run"), *options]) == 0
    trained = SphereDRUNet.load(tmp_path / "run" / WEIGHTS_NAME)
    assert 0 < (trained.head.weight - start.head.weight).abs().max() < 1e-3


@pytest.mark.parametrize(("preset", "kind"), [("refiner", Refiner), ("meter", NoiseMeter)])
def test_the_small_networks_can_be_trained_again(photos, tmp_path, preset, kind):
    command = ["train", "panorama", str(photos), "-o", str(tmp_path / "run"), "--preset", preset]
    command += ["--steps", "12", "--pool", "2", "--batch", "2", "--report-seconds", "0", "-q"]
    assert main([*command, "--patch", "16"]) != 0
    assert main([*command, "--device", "cpu"]) == 0
    trained = kind.load(tmp_path / f"run/{kind.stored_as}.safetensors")
    assert trained.config == kind.pretrained().config
    torch.manual_seed(0)
    for before, after in zip(kind().parameters(), trained.parameters(), strict=True):
        assert not torch.equal(before.half(), after.half())


def test_the_meter_meets_cameras_noise_on_every_kind_of_scene():
    photos = Mock()
    for number in range(0, 30 * meter._CAMERA_EVERY, meter._CAMERA_EVERY):
        small_networks._crop_scene(photos, number, Draws([number], CPU))
    assert photos.panorama.called and photos.flat.called and photos.mosaic.called


def test_noisy_photos_are_scored_against_their_clean_twins(tmp_path, capsys):
    clean = scene(0)[:, :80]
    noisy = (clean + np.random.default_rng(0).normal(0, 8, clean.shape)).round()
    noisy = noisy.clip(0, 255).astype(np.uint8)
    for name, pixels in {
        "a_noisy": noisy,
        "a_clean": clean,
        "b_real": noisy,
        "b_mean": clean,
    }.items():
        cv2.imwrite(str(tmp_path / f"{name}.png"), pixels)
    command = ["evaluate", "panorama", str(tmp_path), "-q"]
    assert main(command) == 0
    _, *lines = map(str.split, capsys.readouterr().out.splitlines())
    assert [line[0] for line in lines] == ["a_noisy.png", "b_real.png", "mean"]
    before, after = map(float, lines[-1][1:])
    assert before == pytest.approx(cv2.PSNR(noisy, clean), abs=0.01) and after > before + 3
    (tmp_path / "b_mean.png").unlink()
    assert main(command) != 0
    assert "b_real.png has no twin" in capsys.readouterr().err
