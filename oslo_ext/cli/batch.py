"""Runs a command over many files: one is read and one is written while a third is denoised."""

import argparse
import errno
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from ..atomic import check_free, remove_partial_files_of
from ..jobs.outcome import Outcome
from .console import describe, note, quiet_libraries, report_error, warn
from .options import add_run_arguments
from .tasks import Task, check_input, plan


class Item(Protocol):
    """A file that has been read, and that its output's format can hold."""

    def denoise(self, model: Any, device: Any) -> dict[str, Outcome]:
        """What was done to each column, or under "" to the whole. Sigma is on --sigma's scale."""

    def picture(self) -> Any:
        """The before-and-after picture."""

    def write(self, path: Path) -> list[str]:
        """Writes the result, and lists what it could not hold."""


Opener = Callable[[Task, argparse.Namespace], Item]
Loader = Callable[[Any], Any]  # the model for a device, or None for the job's own choice


@dataclass
class _Tally:
    written: int = 0
    skipped: int = 0
    failed: list[str] = field(default_factory=list)

    @contextmanager
    def isolated(self, task: Task) -> Iterator[None]:
        """A failure is reported, and the other files go on."""
        try:
            yield
        except Exception as error:
            if os.environ.get("OSLO_EXT_TRACEBACK"):
                raise
            message = describe(error)
            named = any(str(path) in message for path in (task.source, *task.outputs))
            report_error(message if named else f"{task.source}: {message}")
            self.failed.append(str(task.source))


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="IN", help="files, or folders to search")
    add("-o", "--output", required=True, metavar="OUT", help="a file, or a folder")
    add(
        "--include",
        action="append",
        default=[],
        metavar="PATTERN",
        help="in folders, take only files that match, as in '*_depth.png' or 'depth/*'; may repeat",
    )
    add(
        "--preview",
        nargs="?",
        const="",
        metavar="PATH",
        help="also write a before-and-after picture (default: beside the output)",
    )
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--overwrite", action="store_true", help="replace outputs that exist")
    existing("--skip-existing", action="store_true", help="resume: leave outputs that exist")
    add_run_arguments(parser)


def _still_to_do(tasks: list[Task]) -> list[Task]:
    return [
        task._replace(preview=None) if task.preview and os.path.isfile(task.preview) else task
        for task in tasks
        if not os.path.isfile(task.target)
    ]


def _read(task: Task, args: argparse.Namespace, open_item: Opener) -> Item:
    check_input(task.source)
    for path in task.outputs:
        check_free(path, args.overwrite)
    return open_item(task, args)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Errors name the output, not the hidden file that becomes it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise OSError(error.errno or errno.EIO, error.strerror or error, path) from error


def _write(task: Task, args: argparse.Namespace, item: Item) -> None:
    for path in task.outputs:
        check_free(path, args.overwrite)  # again, since the work may have taken minutes
    with _writing(task.target):
        lost = item.write(task.target)
    if lost:
        warn(f"{task.target} does not carry over {', '.join(lost)}")
    if task.preview:
        from .preview import write_preview

        with _writing(task.preview):
            write_preview(task.preview, item.picture(), task.source)


def _described(part: str, outcome: Outcome) -> str:
    sigma = f"sigma {outcome.sigma:.4g}, {outcome.source}"
    text = f"unchanged: {outcome.unchanged}" if outcome.unchanged else sigma
    return f"{part} {text}".strip()


def _announce(task: Task, outcomes: dict[str, Outcome], seconds: float, quiet: bool) -> None:
    """One line for the file. With --quiet, only a warning about what was left unchanged."""
    if not quiet:
        parts = [_described(part, outcome) for part, outcome in outcomes.items()]
        note(f"{task.source} -> {task.target} ({'; '.join([*parts, f'{seconds:.1f} s'])})")
        return
    for part, outcome in outcomes.items():
        if outcome.unchanged and (outcome.sigma, outcome.source) != (0, "given"):
            warn(f"{task.source}: {_described(part, outcome)}")


def _process(
    tasks: list[Task], args: argparse.Namespace, open_item: Opener, load_model: Loader
) -> _Tally:
    tally = _Tally()

    def finish(task: Task, item: Item, outcomes: dict[str, Outcome], seconds: float) -> None:
        with tally.isolated(task):
            _write(task, args, item)
            tally.written += 1
            _announce(task, outcomes, seconds, args.quiet)

    model = device = None
    writing: Future[None] | None = None
    # On Ctrl-C, leaving this block lets a write in progress finish.
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        # Starts the thread now: if Ctrl-C came while it was starting, it would not be waited for.
        writer.submit(int).result()
        reads = (reader.submit(_read, task, args, open_item) for task in tasks)
        upcoming = next(reads, None)
        for task in tasks:
            assert upcoming
            reading, upcoming, item = upcoming, next(reads, None), None
            with tally.isolated(task):
                item = reading.result()
            if item is None:
                continue
            if device is None:  # only now, so that a bad file is refused before torch is imported
                from ..jobs.devices import pick_device

                device = pick_device(args.device)
                if (model := load_model(device)) is not None:
                    model = model.to(device)
            with tally.isolated(task):
                start = time.perf_counter()
                outcomes = item.denoise(model, device)
                seconds = time.perf_counter() - start
                if writing:
                    writing.result()
                writing = writer.submit(finish, task, item, outcomes, seconds)
    if writing:
        writing.result()
    return tally


@contextmanager
def _ranks() -> Iterator[tuple[int, int, Callable[[_Tally], list[_Tally]]]]:
    """This process's rank, the number of them, and a way to gather their tallies.

    torchrun kills every rank as soon as one exits with an error, so all wait for the last.
    """
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield 0, 1, lambda tally: [tally]
        return
    import torch.distributed as dist

    def gather(tally: _Tally) -> list[_Tally]:
        tallies = [tally] * dist.get_world_size()
        dist.all_gather_object(tallies, tally)
        return tallies

    dist.init_process_group("gloo", timeout=timedelta(days=7))
    yield dist.get_rank(), dist.get_world_size(), gather
    dist.barrier()
    dist.destroy_process_group()


def run_batch(
    args: argparse.Namespace, suffixes: tuple[str, ...], open_item: Opener, load_model: Loader
) -> int:
    """Denoises every input, or under torchrun this rank's share. Returns the exit status."""
    quiet_libraries()
    tasks = plan(args, suffixes)
    with _ranks() as (rank, ranks, gather):
        share = tasks[rank::ranks]
        remove_partial_files_of(path for task in share for path in task.outputs)
        todo = _still_to_do(share) if args.skip_existing else share
        tally = _process(todo, args, open_item, load_model)
        tally.skipped = len(share) - len(todo)
        tallies = gather(tally)
        failed = sorted(name for tally in tallies for name in tally.failed)
        skipped = sum(tally.skipped for tally in tallies)
        summary = f"{sum(tally.written for tally in tallies)} written, {skipped} skipped"
        if rank == 0 and len(tasks) > 1 and failed:
            report_error(f"{summary}, {len(failed)} failed: {', '.join(failed)}")
        elif rank == 0 and (len(tasks) > 1 or skipped) and not args.quiet:
            note(summary)
    return 1 if failed else 0
