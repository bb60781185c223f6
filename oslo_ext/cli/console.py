"""What the commands say, one line at a time."""

import sys


def describe(error: BaseException) -> str:
    """An exception as one line."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    message = " ".join(str(error).split())
    if message and isinstance(error, ValueError | OSError | RuntimeError | ImportError):
        return message
    return f"{type(error).__name__} {message} (OSLO_EXT_TRACEBACK=1 shows where)"


def report_error(message: str) -> None:
    print(f"oslo-ext: error: {message}", file=sys.stderr)
