"""Files that appear whole or not at all."""

import os
import secrets
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PARTIAL_NAMES = f".{'[0-9a-f]' * 16}.partial*"


def _partial_prefix(final: Path) -> str:
    """Tells whose a partial file is. The name itself may be too long to lengthen."""
    return f".{zlib.crc32(os.fsencode(final.name)):08x}"


@contextmanager
def atomic_path(path: str | os.PathLike[str], source: Path | None = None) -> Iterator[Path]:
    """An empty, hidden file to write to. It replaces `path`, or the file that this links to, if the
    block ends normally.

    A replaced file keeps its permissions and, where that is allowed, its owner. A new one is no
    more open than the `source` that it was made from.
    """
    final = Path(os.path.realpath(path))
    if final.exists() and not final.is_file():
        raise ValueError(f"{path} exists and is not a plain file: choose another output")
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
