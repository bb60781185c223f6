"""Show what was built, and which kernels this machine will use."""

import argparse
import platform
import warnings
from collections.abc import Iterator

from .. import __version__
from .console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def _convolutions(device: str, dtypes: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    import torch

    from ..ops.conv.kernel_choice import choose_conv_kernel

    for dtype in dtypes:
        kernel, reason = choose_conv_kernel(device, getattr(torch, dtype))
        yield f"  {dtype} convolution", f"{kernel} ({reason})"


def _facts() -> Iterator[tuple[str, str]]:
    from importlib.util import find_spec

    import torch

    from ..jobs.devices import gpu_fault, pick_device
    from ..ops import native

    yield "oslo_ext", f"{__version__} ({native.module.__file__})"
    yield "torch", f"{torch.__version__}, Python {platform.python_version()}"
    usable = ", ".join(native.instruction_sets())
    yield (
        "CPU kernels",
        f"{native.cpu_backend}, {torch.get_num_threads()} threads (can run {usable})",
    )
    yield from _convolutions("cpu", ("float32",))

    built = native.module.cuda_architectures
    yield "CUDA kernels", f"built for {built}" if built else "not built"
    for note in native.module.build_notes.splitlines():
        yield "  note from the build", note
    if not torch.cuda.is_available():
        yield "GPU", "none visible" if torch.version.cuda else "none: this torch is a CPU build"
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        yield f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}"
        if fault := gpu_fault(index):
            yield "  not usable", fault
        else:
            yield from _convolutions(f"cuda:{index}", ("bfloat16", "float16", "float32"))
    with warnings.catch_warnings(action="ignore"):  # the lines above say the same
        device = pick_device(None)
    yield "default device", str(device)
    yield "OpenEXR files", "yes" if find_spec("OpenEXR") else "no: run `pip install OpenEXR`"


def run(args: argparse.Namespace) -> int:
    for label, fact in _facts():
        say(f"{label:24}{fact}")
    return 0
