"""From the inputs and the output that were named, to one checked task for each file."""

import argparse
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..atomic import check_folder
from .console import warn

_PREVIEW_ENDING = ".preview.png"


class Task(NamedTuple):
    source: Path
    target: Path
    preview: Path | None

    @property
    def outputs(self) -> list[Path]:
        return [self.target, self.preview] if self.preview else [self.target]


def _files_in(
    folder: Path, suffixes: tuple[str, ...], patterns: list[str], outputs: set[str]
) -> Iterator[Path]:
    """Hidden files (macOS leaves them on cards) and this command's own outputs are not inputs. A
    folder that cannot be read is listed as an input, so that it fails alone, as a bad file does."""
    others: list[str] = []
    errors: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=errors.append):
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "." and os.path.realpath(Path(parent, name)) not in outputs
        )
        for name in sorted(name for name in names if name[0] != "."):
            path = Path(parent, name)
            if patterns and not any(Path(str(path).lower()).match(one.lower()) for one in patterns):
                continue
            if not name.lower().endswith(suffixes):
                others.append(name)
            elif not name.endswith(_PREVIEW_ENDING):
                yield path
    yield from sorted(Path(error.filename) for error in errors)
    if others:
        warn(f"{folder}: left out {len(others)} of other types, such as {others[0]}")


def _identity(path: Path) -> object:
    """Equal for two names of one file, through links and on disks that ignore case."""
    if os.path.exists(path):
        return path.stat().st_dev, path.stat().st_ino
    return os.path.realpath(path)


def _check_distinct(tasks: list[Task]) -> None:
    sources = {_identity(task.source): task for task in tasks}
    taken: dict[object, Task] = {}
    for task in tasks:
        for output in task.outputs:
            key = _identity(output)
            if taken.get(key) is task:
                raise ValueError(f"{output} cannot be both the result and its preview")
            if key in taken:
                raise ValueError(
                    f"{taken[key].source} and {task.source} would both be written to {output}: "
                    "give a folder that holds both as the input, or run them one by one"
                )
            if key in sources and (key != _identity(task.source) or output is task.preview):
                raise ValueError(f"{output} is one of the inputs: choose another output")
            taken[key] = task


def check_input(path: Path) -> None:
    """Refuses what is not a plain file: opening a pipe would wait for ever."""
    if path.is_dir():
        os.listdir(path)  # raises what kept it from being searched
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError(f"{path} is not a plain file: save it as one")


def _names_a_folder(text: str) -> bool:
    return Path(text).is_dir() or text.endswith(("/", os.sep))


def _check_preview(path: Path) -> None:
    from .preview import check_preview_output, is_other_picture

    check_preview_output(path)
    check_folder(path.parent, create=False)
    if is_other_picture(path):  # in `--preview a.jpg b.jpg`, a.jpg was meant as an input
        raise ValueError(
            f"the preview would replace the picture {path}: "
            "if that is an input, put --preview after the inputs"
        )


def plan(args: argparse.Namespace, suffixes: tuple[str, ...]) -> list[Task]:
    """Folders are searched for files with these `suffixes`, and keep their layout."""
    inputs, output = list(dict.fromkeys(args.inputs)), Path(args.output)
    many = len(inputs) > 1 or os.path.isdir(inputs[0])
    surely_folder = _names_a_folder(args.output)
    if many and not surely_folder and output.name.lower().endswith(suffixes):
        raise ValueError(f"several inputs need a folder as the output, not {output}")
    to_folder = many or surely_folder or not output.suffix
    previews = Path(args.preview) if args.preview else None
    own = {os.path.realpath(folder) for folder in (output, previews) if folder}

    tasks = []
    for given in inputs:
        found = _files_in(given, suffixes, args.include, own) if os.path.isdir(given) else [given]
        for source in found:
            name = Path(source.name) if source == given else source.relative_to(given)
            target = output / name if to_folder else output
            if args.preview is None:
                preview = None
            elif previews is None:
                preview = Path(f"{target}{_PREVIEW_ENDING}")
            elif many or _names_a_folder(args.preview) or not previews.suffix:
                preview = previews / f"{name}{_PREVIEW_ENDING}"
            else:
                preview = previews
            tasks.append(Task(source, target, preview))
    if not tasks:
        matching = f"match {' or '.join(args.include)} and " * bool(args.include)
        raise ValueError(f"found no files that {matching}end in {' '.join(suffixes)}")
    _check_distinct(tasks)
    if previews and tasks[0].preview == previews:
        _check_preview(previews)
    if not to_folder:
        check_folder(output.parent, create=False)
    for folder in {path.parent for task in tasks for path in task.outputs}:
        check_folder(folder, create=True)
    return tasks
