"""The `oslo-ext` command.

A command is a module here with `add_arguments(parser)` and `run(args) -> int`, and optionally an
`EXAMPLES` string; its docstring is the text of its --help. It imports torch only inside `run`, so
that help and usage errors come at once. To fail, it raises an exception with a clear message.
"""

import argparse
import gc
import os
import signal
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from .. import __version__
from .console import describe, report_error, warn

_COMMANDS = {
    "denoise": "denoise 360° photos and HEALPix sky maps",
    "depth": "denoise depth maps",
    "demo": "denoise a generated panorama and depth map, and picture the results",
    "info": "show what was built and which kernels this machine will use",
}
_COMMANDS_BY_SUBJECT = {"train": "train a model", "evaluate": "score a model on clean test data"}
_SUBJECTS = {"panorama": "the panorama denoiser", "depth": "the depth denoiser"}

_EXAMPLES = """\
oslo-ext demo
oslo-ext denoise photo.jpg -o clean.jpg
oslo-ext denoise holiday/ -o clean/ --skip-existing
oslo-ext depth frame.png -o smooth.png --preview compare.png
"""


def _epilog(examples: str) -> str:
    return "examples:\n" + "".join(f"  {line}\n" for line in examples.splitlines())


class _Parser(argparse.ArgumentParser):
    """Imports its command's module only when that command is chosen."""

    def __init__(self, module: str | None = None, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self._module = module

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._module:
            command = import_module(f".{self._module}", __name__)
            self.description = command.__doc__
            if hasattr(command, "EXAMPLES"):
                self.epilog = _epilog(command.EXAMPLES)
            command.add_arguments(self)
            self.set_defaults(run=command.run)
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        report_error(f"{message} (see `{self.prog} --help`)")
        self.exit(2)


def _parser() -> _Parser:
    parser = _Parser(
        prog="oslo-ext",
        description="Denoise 360° photos, HEALPix sky maps and depth maps.",
        epilog=_epilog(_EXAMPLES),
    )
    parser.add_argument("--version", action="version", version=f"oslo-ext {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, module=name)
    for name, summary in _COMMANDS_BY_SUBJECT.items():
        subjects = commands.add_parser(name, help=summary).add_subparsers(required=True)
        for subject, model in _SUBJECTS.items():
            subjects.add_parser(subject, help=model, module=f"{name}_{subject}")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status. OSLO_EXT_TRACEBACK=1 shows errors in full."""
    # A kill then unwinds as Ctrl-C does, and no partial file stays behind.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        args = _parser().parse_args(argv)
        return args.run(args)
    except KeyboardInterrupt:
        report_error("interrupted")
        return 130
    except Exception as error:
        if os.environ.get("OSLO_EXT_TRACEBACK"):
            raise
        report_error(describe(error))
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)


def program() -> int:
    """`main` in a process of its own. torch's import leaves so many objects that the collector's
    walks through them, on the way in and out, would take most of a second."""
    gc.set_threshold(200_000)
    warnings.showwarning = lambda message, *_, **__: warn(str(message))
    try:
        return main()
    finally:
        gc.freeze()
