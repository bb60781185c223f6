"""The one training loop."""

import csv
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from tqdm import tqdm

from ..atomic import atomic_path, remove_partial_files
from .checkpoint import defaults_of, load_checkpoint, save_checkpoint
from .recipe import Recipe
from .step import Loss, Step

CHECKPOINT_NAME, LOG_NAME = "checkpoint.safetensors", "log.csv"
_STEPS_BETWEEN_WAITS = {"cpu": 1, "cuda": 50}  # reading the loss or the clock waits for the GPU
_BLOWN_UP = 1000  # times the first loss
_PATIENCE = 10  # successive readings of such a loss that count as divergence

Entry = dict[str, float]


def train(
    model: nn.Module,
    batches: Callable[[int], Sequence[Tensor]],
    loss: Loss,
    recipe: Recipe,
    folder: str | os.PathLike[str],
    device: torch.device,
    *,
    validate: Callable[[Any], Mapping[str, float]] | None = None,
    settings: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> list[Entry]:
    """Trains `model` in place on `device`, and returns the entries of the log.

    A checkpoint in `folder` is resumed. Under torchrun every process draws the same batch and takes
    its share of it; only the one for which `is_leader()` holds writes files. Training that diverges
    raises a RuntimeError.

    Args:
        batches: gives a step's tensors, on `device`, with samples on dimension 0 and the same
            shapes every time. Resuming is exact if they depend on the step's number alone, and
            the model draws no random numbers.
        loss: `loss(model, *batch)`, a mean over samples. To be captured in a CUDA graph, it must
            not wait for the GPU, copy from the host or branch on values.
        validate: `validate(model)` gives named figures for the log.
        settings: whatever else defines the run, as JSON values. A checkpoint must match them.
        defaults: for a setting that was added later, the value that older checkpoints ran with.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    settings = {**asdict(recipe), **(settings or {})}
    del settings["report_seconds"], settings["cuda_graph"]
    defaults = {**defaults_of(recipe), **(defaults or {})}
    with _processes(device):
        update = Step(model.to(device).train(), loss, recipe, device)
        log: list[Entry] = []
        if (folder / CHECKPOINT_NAME).exists():
            notes = load_checkpoint(
                folder / CHECKPOINT_NAME, model, update.optimizer, settings, defaults
            )
            log = notes["log"]
        if is_leader():
            remove_partial_files(folder)
            if log:  # a kill may have come between the checkpoint and its log
                _write_log(folder / LOG_NAME, log)
        step, seconds = (int(log[-1]["step"]), log[-1]["seconds"]) if log else (0, 0.0)
        start = time.monotonic() - seconds
        bar = tqdm(
            total=1.0,
            initial=recipe.progress(step, seconds),
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
            disable=None if progress and is_leader() else True,
        )
        watch = _DivergenceWatch(log[0]["loss"] if log else math.nan)
        with bar:
            while recipe.progress(step, seconds) < 1:
                # Counted from now, so that a slow validation does not use up the time for steps.
                first, due = step, _seconds_since(start, device) + recipe.report_seconds
                total = torch.zeros((), device=device)
                while True:
                    rate = recipe.rate(step, seconds)
                    latest = update([_share(tensor) for tensor in batches(step)], rate)
                    total += latest
                    watch.begin(latest)
                    step += 1
                    if step % _STEPS_BETWEEN_WAITS[device.type] == 0 or step == recipe.steps:
                        mean = _mean_of_processes(total) / (step - first)
                        seconds = _seconds_since(start, device)
                        bar.set_postfix_str(f"step {step}, loss {mean:.5f}", refresh=False)
                        bar.update(recipe.progress(step, seconds) - bar.n)
                        done = recipe.progress(step, seconds) >= 1
                        if watch.is_sound(latest, step, done) and (seconds >= due or done):
                            break
                log.append({"step": step, "seconds": seconds, "rate": rate, "loss": mean})
                if is_leader():
                    log[-1].update(_validated(model, validate))
                    notes = {"settings": settings, "log": log}
                    save_checkpoint(folder / CHECKPOINT_NAME, model, update.optimizer, notes)
                    _write_log(folder / LOG_NAME, log)
                    if progress:
                        bar.write(", ".join(f"{name} {x:.6g}" for name, x in log[-1].items()))
    model.eval()
    return log


class _DivergenceWatch:
    """Compares the loss, whenever it is read, with the first one that was finite."""

    def __init__(self, first: float) -> None:
        self._first, self._strikes = first, 0

    def begin(self, loss: Tensor) -> None:
        if not math.isfinite(self._first):
            self._first = _mean_of_processes(loss)

    def is_sound(self, loss: Tensor, step: int, last: bool) -> bool:
        """Raises if the loss has stayed unsound, or ends so."""
        value = _mean_of_processes(loss)
        sound = math.isfinite(value) and not value > _BLOWN_UP * self._first > 0
        self._strikes = 0 if sound else self._strikes + 1
        if self._strikes >= (1 if last else _PATIENCE):
            raise RuntimeError(
                f"training diverged: the loss went from {self._first:.3g} to {value:.3g} by step "
                f"{step}. Lower the learning rate, and train into another folder"
            )
        return sound


def is_leader() -> bool:
    """Whether this process is the only one, or torchrun's first."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def _processes(device: torch.device) -> Iterator[None]:
    """Makes `device` current, and joins the other processes if torchrun started several."""
    joins = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized()
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if joins:
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield
        finally:
            if joins:
                distributed.destroy_process_group()


def _share(tensor: Tensor) -> Tensor:
    if not distributed.is_initialized():
        return tensor
    count = distributed.get_world_size()
    if len(tensor) % count:
        raise ValueError(f"a batch of {len(tensor)} cannot be shared among {count} processes")
    return tensor.chunk(count)[distributed.get_rank()]


def _mean_of_processes(value: Tensor) -> float:
    if distributed.is_initialized():
        value = value / distributed.get_world_size()
        distributed.all_reduce(value)
    return value.item()


def _seconds_since(start: float, device: torch.device) -> float:
    """On the slowest process's clock, so that all processes take the same decisions."""
    seconds = torch.tensor(time.monotonic() - start, dtype=torch.float64)
    if distributed.is_initialized():
        seconds = seconds.to(device)
        distributed.all_reduce(seconds, distributed.ReduceOp.MAX)
    return seconds.item()


def _validated(model: nn.Module, validate: Callable[[Any], Mapping[str, float]] | None) -> Entry:
    if validate is None:
        return {}
    with torch.no_grad():
        figures = {name: float(value) for name, value in validate(model.eval()).items()}
    model.train()
    return figures


def _write_log(path: Path, log: list[Entry]) -> None:
    with atomic_path(path) as partial, partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for entry in log for name in entry)))
        writer.writeheader()
        writer.writerows(log)
