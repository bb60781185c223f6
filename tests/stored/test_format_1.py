"""Weight files and checkpoints that the first release wrote still open whole, and resume.

The archive holds them, what their models computed then, and the two scripts that made it all.
Never make it again with newer code: add another archive beside it.
"""

import csv
import tarfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from oslo_ext import PCNN, SRCNN, SphereDRUNet
from oslo_ext.training.loop import CHECKPOINT_NAME, LOG_NAME, train
from oslo_ext.training.panorama import PRESETS, WEIGHTS_NAME, Preset
from oslo_ext.training.recipe import Recipe

LOOP = {"warmup_steps": 2, "weight_decay": 0.1, "clip_norm": 1.0, "report_seconds": 0}
PANORAMA = "train panorama photos --steps 3 --nside 16 --patch 16 --pool 2 --device cpu -q"


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            path = tmp_path / Path(member.name).relative_to("format_1")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    monkeypatch.chdir(tmp_path)


def log_of(folder):
    with open(Path(folder, LOG_NAME)) as file:
        return list(csv.DictReader(file))


def assert_resumes(command, folder, steps):
    """The log goes on from its stored part, and the optimiser from its stored state."""
    before = log_of(folder)
    command()
    *earlier, last = log_of(folder)
    assert earlier[: len(before)] == before and int(last["step"]) == steps
    state = load_file(Path(folder, CHECKPOINT_NAME))
    assert {int(count) for name, count in state.items() if name.endswith("/step")} == {steps}


def resume_loop(recipe):
    signals, model = load_file("loop.call")["input"], SphereDRUNet(3, (2, 4), 1)

    def loss(model, x):
        return (model(x, 0.1) - x).square().mean()

    cpu = torch.device("cpu")
    train(model, lambda step: [signals[step]], loss, recipe, "loop", cpu, progress=False)
    return model.state_dict()


def with_small_network(preset):
    return replace(preset, model={**preset.model, "widths": (2, 4), "blocks": 1})


@pytest.mark.parametrize(
    ("kind", "name"),
    [(SphereDRUNet, "drunet_3x3"), (SphereDRUNet, "drunet_2x2"), (SRCNN, "srcnn"), (PCNN, "pcnn")],
)
def test_a_weight_file_computes_what_it_did(kind, name):
    call = load_file(f"{name}.call")
    output = kind.load(f"{name}.safetensors")(call["input"], 0.1)
    torch.testing.assert_close(output, call["output"], rtol=0, atol=1e-5)


def test_the_loop_resumes_to_the_weights_of_an_unbroken_run():
    weights = resume_loop(Recipe(6, 1e-2, **LOOP))
    torch.testing.assert_close(weights, load_file("loop_unbroken.safetensors"), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["shipped", "paper"])
def test_the_same_command_resumes_a_panorama_run(run, monkeypatch, name):
    monkeypatch.setitem(PRESETS, name, with_small_network(PRESETS[name]))
    assert_resumes(lambda: run(f"{PANORAMA} -o {name} --preset {name}"), name, 3)
    assert SphereDRUNet.load(Path(name, WEIGHTS_NAME)).config["widths"] == [2, 4]


def test_the_same_command_resumes_a_depth_run(run):
    command = "train depth maps -o depth --layers 3 3 --steps 3 --batch 2 --patch 16 --device cpu"
    assert_resumes(lambda: run(command), "depth/second", 2)
    first = PCNN.load("depth/pcnn.safetensors").first
    stored = load_file(Path("depth/first", CHECKPOINT_NAME))
    assert torch.equal(first.tail.weight, stored["model/0.tail.weight"])


def test_a_new_field_of_the_recipe_stops_a_checkpoint_only_if_it_is_changed():
    @dataclass(frozen=True)
    class Later(Recipe):
        smoothing: tuple = (0.5, 2)

    with pytest.raises(ValueError, match=r"smoothing was \[0.5, 2\]"):
        resume_loop(Later(6, 1e-2, **LOOP, smoothing=(1, 1)))
    assert_resumes(lambda: resume_loop(Later(6, 1e-2, **LOOP)), "loop", 6)


def test_a_new_field_of_the_preset_does_not_stop_a_checkpoint(run, monkeypatch):
    @dataclass(frozen=True)
    class Later(Preset):
        mirrored: bool = True
        cameras: list = field(default_factory=list)

    monkeypatch.setitem(PRESETS, "paper", Later(**vars(with_small_network(PRESETS["paper"]))))
    assert_resumes(lambda: run(f"{PANORAMA} -o paper --preset paper"), "paper", 3)
