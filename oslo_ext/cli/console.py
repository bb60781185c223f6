"""What the commands say, one line at a time."""

import logging
import os
import sys
import warnings
from typing import TextIO


def describe(error: BaseException) -> str:
    """An exception as one line."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    message = " ".join(str(error).split())
    if message and isinstance(error, ValueError | OSError | RuntimeError | ImportError):
        return message
    return f"{type(error).__name__} {message} (OSLO_EXT_TRACEBACK=1 shows where)"


def report_error(message: str) -> None:
    _write(f"oslo-ext: error: {message}", sys.stderr)


def warn(message: str) -> None:
    _write(f"oslo-ext: warning: {message}", sys.stderr)


def say(message: str) -> None:
    _write(message, sys.stdout)


def _write(line: str, stream: TextIO) -> None:
    """Above any progress bar, and safe for a file name that the terminal cannot encode."""
    from tqdm import tqdm

    encoding = stream.encoding or "utf-8"
    try:
        tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), stream)
        stream.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough; the work goes on
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def quiet_libraries() -> None:
    """Decoders remark on harmless oddities of real files; what matters they raise."""
    for name in ("tifffile", "imagecodecs"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module=r"PIL\.|astropy\.")
