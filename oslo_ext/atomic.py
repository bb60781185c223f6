"""Output files: checked before the work, and written whole or not at all."""

import os
import secrets
import shutil
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PARTIAL_NAMES = f".{'[0-9a-f]' * 16}.partial*"


def check_folder(folder: Path, *, create: bool) -> None:
    """Refuses a folder that files cannot be written to."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise ValueError(f"{nearest} is a file, but the output needs it to be a folder")
    if nearest != folder and not create:
        raise ValueError(f"the folder {folder} does not exist: create it first")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ValueError(f"cannot write to {nearest} ({error.strerror}): choose another") from error


def check_free(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} exists and is not a plain file: choose another output")
    if os.path.lexists(path) and not overwrite:
        raise ValueError(f"{path} exists: add --overwrite to replace it")


def _partial_prefix(final: Path) -> str:
    """Marks the partial files of `final`: a hash, since its name may be as long as names can be."""
    return f".{zlib.crc32(os.fsencode(final.name)):08x}"


@contextmanager
def atomic_path(path: str | os.PathLike[str], source: Path | None = None) -> Iterator[Path]:
    """An empty, hidden file to write to. It replaces `path`, or the file that this links to, if the
    block ends normally.

    A replaced file keeps its permissions and, where that is allowed, its owner. A new one is no
    more open than the `source` that it was made from.
    """
    final = Path(os.path.realpath(path))
    check_free(Path(path), overwrite=True)
    partial = final.with_name(
        f"{_partial_prefix(final)}{secrets.token_hex(4)}.partial{Path(path).suffix}"
    )
    model = final if final.exists() else source
    mode = model.stat().st_mode & 0o666 if model and model.exists() else 0o666
    try:
        partial.touch(mode | 0o600, exist_ok=False)
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        if final.exists():
            _take_permissions(partial, final)
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)


def _take_permissions(new: Path, old: Path) -> None:
    status = old.stat()
    with suppress(OSError):  # only root may give a file away, and some disks know no owners
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    with suppress(PermissionError):  # a camera's card has one mode for all files
        shutil.copystat(old, new)  # with the access control lists
        os.utime(new)


def remove_partial_files(folder: Path) -> None:
    """Those that killed processes left in `folder`, which no other process may be writing to."""
    for path in folder.glob(_PARTIAL_NAMES):
        path.unlink(missing_ok=True)


def remove_partial_files_of(paths: Iterable[Path]) -> None:
    """Those that killed processes left on their way to `paths`. Other writers are not disturbed."""
    prefixes = defaultdict(set)
    for final in map(Path, map(os.path.realpath, paths)):
        prefixes[final.parent].add(_partial_prefix(final))
    for folder, own in prefixes.items():
        for path in folder.glob(_PARTIAL_NAMES):
            if path.name[:9] in own:
                with suppress(OSError):  # another user's, in a shared folder
                    path.unlink()
