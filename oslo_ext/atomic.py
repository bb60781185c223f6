"""Files that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TOKEN_BYTES = 8


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A hidden name beside `path` to write to. It replaces `path` if the block ends normally."""
    final = Path(path)
    partial = final.with_name(f".{secrets.token_hex(_TOKEN_BYTES)}.partial{final.suffix}")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        if final.exists():  # a private file stays private
            shutil.copymode(final, partial)
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Those that killed processes left in `folder`, which no other process may be writing to."""
    for path in folder.glob(f".{'[0-9a-f]' * 2 * _TOKEN_BYTES}.partial*"):
        path.unlink(missing_ok=True)
