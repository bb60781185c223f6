"""One training run, killed with SIGKILL again and again, against a run left alone."""

import csv
import itertools
import os
import random
import signal
import threading
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from processes import exit_codes
from samples import random_pixels, save

from oslo_ext.training.loop import CHECKPOINT_NAME, LOG_NAME
from oslo_ext.training.panorama import PRESETS, WEIGHTS_NAME, train_panorama
from oslo_ext.training.panorama.patches import PatchPool

STEPS = 24
SHIPPED = PRESETS["shipped"]
PRESET = replace(
    SHIPPED,
    model={**SHIPPED.model, "widths": (4, 8), "blocks": 1},
    recipe=replace(SHIPPED.recipe, steps=STEPS, warmup_steps=2, report_seconds=0),
    nside=16,
    patch=16,
    batch=1,
    pool=2,
    renew_every=3,
)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def while_writing(count):
    """Halfway through this process's `count`-th checkpoint or weight file."""
    write, calls = Path.write_bytes, itertools.count(1)

    def write_bytes(path, data):
        if next(calls) == count:
            write(path, data[: len(data) // 2])
            die()
        return write(path, data)

    Path.write_bytes = write_bytes


def before_the_log_of(step):
    """That step's checkpoint is in place, and its log is written but not yet renamed."""
    rename = Path.replace

    def replace(path, target):
        if target.name == LOG_NAME and len(logged_losses(path)) >= step:
            die()
        return rename(path, target)

    Path.replace = replace


def after(seconds):
    """Wherever the process is, that long into its steps. It waits rather than take the last."""
    draw, timer = PatchPool.__call__, threading.Timer(seconds, die)

    def batches(pool, step):
        batch = draw(pool, step)
        if timer.ident is None:
            timer.start()
        if step == STEPS - 1:
            timer.join()
        return batch

    PatchPool.__call__ = batches


def live(photos, folder, arm=None, *arguments):
    torch.set_num_threads(1)
    if arm:
        arm(*arguments)
    train_panorama(photos, folder, PRESET, torch.device("cpu"), progress=False)


def exit_code(*arguments):
    return exit_codes(live, arguments)[0]


def logged_losses(path):
    with path.open() as file:
        return [row["loss"] for row in csv.DictReader(file)]


def test_a_run_killed_at_any_moment_ends_as_an_unbroken_one(tmp_path):
    photos, whole, broken = tmp_path / "photos", tmp_path / "whole", tmp_path / "broken"
    save(photos / "a.png", random_pixels((32, 64, 3)))
    assert exit_code(photos, whole) == 0

    delays = random.Random(0)
    deaths = [(while_writing, 1), (while_writing, 3), (while_writing, 1), (before_the_log_of, 4)]
    deaths += [(after, delays.uniform(0, 0.06)) for _ in range(6)]
    deaths += [(before_the_log_of, STEPS), (while_writing, 1)]  # by now, of the final weights
    for death in deaths:
        assert exit_code(photos, broken, *death) == -signal.SIGKILL, death
        assert len(list(broken.glob(".*"))) in ((0, 1) if death[0] is after else (1,)), death
        if (broken / CHECKPOINT_NAME).exists():
            assert safetensors.torch.load_file(broken / CHECKPOINT_NAME)
        assert not (broken / WEIGHTS_NAME).exists()
    assert exit_code(photos, broken) == 0

    assert sorted(os.listdir(broken)) == [CHECKPOINT_NAME, LOG_NAME, WEIGHTS_NAME]
    assert logged_losses(broken / LOG_NAME) == logged_losses(whole / LOG_NAME)
    for name in CHECKPOINT_NAME, WEIGHTS_NAME:
        ours, theirs = (safetensors.torch.load_file(folder / name) for folder in (broken, whole))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
