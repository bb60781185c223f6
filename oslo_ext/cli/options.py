"""Options and value types that commands share."""

import argparse
import math
import sys
from typing import Any


def non_negative(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more, such as 2.5")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")


def job_options(args: argparse.Namespace, model: Any, device: Any) -> dict[str, Any]:
    progress = not args.quiet and sys.stderr.isatty()
    return {"strength": args.strength, "model": model, "device": device, "progress": progress}
