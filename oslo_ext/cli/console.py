"""What the commands say, one line at a time."""

import logging
import os
import re
import sys
import warnings
from contextlib import suppress
from typing import TextIO

# Control characters, and the Unicode ones that break a line or reverse its direction.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def describe(error: BaseException) -> str:
    """An exception as one line."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    message = " ".join(str(error).split())
    if message and isinstance(error, ValueError | OSError | RuntimeError | ImportError):
        return message
    return f"{type(error).__name__} {message} (OSLO_EXT_TRACEBACK=1 shows where)"


def report_error(message: str) -> None:
    with suppress(OSError):  # there is nowhere left to say so
        _write(f"oslo-ext: error: {message}", sys.stderr)


def warn(message: str) -> None:
    with suppress(OSError):
        _write(f"oslo-ext: warning: {message}", sys.stderr)


def say(text: str) -> None:
    """Prints a command's result. If that fails, so does the command."""
    for line in text.split("\n"):
        _write(line, sys.stdout)


def note(message: str) -> None:
    """Prints a line about finished work. If that fails, the command only warns."""
    try:
        _write(message, sys.stdout)
    except OSError as error:
        warn(f"{describe(error)}: the work goes on in silence")


def _write(line: str, stream: TextIO | None) -> None:
    """Prints above any progress bar, with escapes for control characters and for whatever the
    terminal cannot encode. A stream that has failed is not tried again."""
    from tqdm import tqdm

    if stream is None:  # it was closed when the program started
        return
    line = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], line)
    encoding = stream.encoding or "utf-8"
    try:
        tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), stream)
        stream.flush()
    except OSError as error:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if not isinstance(error, BrokenPipeError):  # a reader such as `head` may stop early
            raise OSError(error.errno, error.strerror, "standard output") from error


def quiet_libraries() -> None:
    """Hides decoders' warnings about harmless oddities. Real faults are still raised."""
    for name in ("tifffile", "imagecodecs"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module=r"PIL\.|astropy\.")
