import csv
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from oslo_ext.training import loop
from oslo_ext.training.loop import train
from oslo_ext.training.recipe import Recipe

CPU = torch.device("cpu")
RECIPE = Recipe(12, 1e-2, warmup_steps=2, weight_decay=0.1, clip_norm=1.0, report_seconds=0)


def batches(step):
    x = torch.randn(4, 3, generator=torch.Generator().manual_seed(step))
    return x, x.sum(1, keepdim=True)


def loss(model, x, y):
    return (model(x) - y).square().mean()


def run(folder, recipe=RECIPE, batches=batches, device=CPU):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))
    log = train(model, batches, loss, recipe, folder, device, progress=False)
    return nn.utils.parameters_to_vector(model.parameters()).detach(), log


def logged_losses(folder):
    with open(folder / "log.csv") as file:
        return [float(row["loss"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("last", [0, 1, 7])
def test_a_broken_run_resumes_exactly(tmp_path, last):
    def interrupted(step):
        if step == last:
            raise KeyboardInterrupt
        return batches(step)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "broken", batches=interrupted)
    assert torch.equal(run(tmp_path / "broken")[0], run(tmp_path / "whole")[0])
    assert logged_losses(tmp_path / "broken") == logged_losses(tmp_path / "whole")


def test_weights_that_are_not_contiguous_resume_exactly(tmp_path):
    def trained(folder, last=None):
        def images(step):
            if step == last:
                raise KeyboardInterrupt
            x = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(step))
            return x, x.flip(1)

        torch.manual_seed(0)
        model = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)
        train(model, images, loss, RECIPE, folder, CPU, progress=False)
        return model.weight

    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "broken", last=5)
    assert torch.equal(trained(tmp_path / "broken"), trained(tmp_path / "whole"))


def test_a_slow_validation_does_not_crowd_out_the_steps(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(loop, "time", clock)

    def slow_batches(step):
        clock.now += 1
        return batches(step)

    def validate(model):
        clock.now += 100
        return {f"at {clock.now:g}": 0}  # and the log takes figures that come and go

    recipe = replace(RECIPE, report_seconds=4)
    log = train(nn.Linear(3, 1), slow_batches, loss, recipe, tmp_path, CPU, validate=validate)
    assert [row["step"] for row in log] == [4, 8, 12]


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": math.inf},
        {"seconds": math.inf},
        {"report_seconds": math.nan},
        {"halve_every": 0},
        {"warmup_steps": -1},
        {"clip_norm": 0},
    ],
)
def test_a_recipe_that_cannot_work_is_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        replace(RECIPE, **change)


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    run(tmp_path)
    with pytest.raises(ValueError, match=r"other settings .learning_rate"):
        run(tmp_path, replace(RECIPE, learning_rate=1.0))


def test_a_batch_that_is_not_finite_is_skipped(tmp_path):
    def poisoned(step):
        return [tensor * (torch.nan if step == 3 else 1) for tensor in batches(step)]

    assert run(tmp_path, batches=poisoned)[0].isfinite().all()


@pytest.mark.parametrize("rate, steps", [(1e3, 3), (1e3, 10**4), (1e30, 10**4)])
def test_divergence_is_an_error_that_comes_soon_and_again_on_resuming(tmp_path, rate, steps):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"diverged.* by step \d\d?\. Lower the learning"):
            run(tmp_path, replace(RECIPE, learning_rate=rate, steps=steps))


def test_reports_come_only_when_the_loss_is_read(tmp_path, monkeypatch):
    monkeypatch.setitem(loop._STEPS_BETWEEN_WAITS, "cpu", 5)
    assert [row["step"] for row in run(tmp_path)[1]] == [5, 10, 12]


def test_the_clock_can_drive_the_schedule(tmp_path):
    recipe = Recipe(1, 1.0, seconds=100)
    assert [recipe.rate(5, seconds) for seconds in (0, 50, 100)] == pytest.approx([1, 0.5, 0])
    assert run(tmp_path, replace(recipe, seconds=0.05))[1][-1]["seconds"] >= 0.05


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
def test_a_captured_step_matches_an_eager_one(tmp_path):
    def on_gpu(step):
        return [tensor.cuda() for tensor in batches(step)]

    graphed, eager = (
        run(tmp_path / str(graph), replace(RECIPE, cuda_graph=graph), on_gpu, torch.device("cuda"))
        for graph in (True, False)
    )
    torch.testing.assert_close(graphed[0], eager[0])


def test_two_processes_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *local, __file__, tmp_path / "two"], check=True, timeout=120)
    run(tmp_path / "one")
    assert logged_losses(tmp_path / "two") == pytest.approx(logged_losses(tmp_path / "one"), 1e-4)


if __name__ == "__main__":
    run(sys.argv[1])
