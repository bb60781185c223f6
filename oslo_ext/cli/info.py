"""Show what was built, and which kernels this machine will use."""

import argparse
import platform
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

    from ..jobs.devices import pick_device
    from ..ops import native

    yield "oslo_ext", f"{__version__} ({native.module.__file__})"
    yield "torch", f"{torch.__version__}, Python {platform.python_version()}"
    usable = ", ".join(native.instruction_sets())
    yield (
        "CPU kernels",
        f"{native.cpu_backend}, {torch.get_num_threads()} threads (can run {usable})",
    )
    yield from _convolutions("cpu", ("float32",))

    built = "cuda" in native.module.backends
    missing = "not built: install again with nvcc on PATH to use a GPU"
    yield "CUDA kernels", f"built for {native.module.cuda_architectures}" if built else missing
    if not torch.cuda.is_available():
        yield "GPU", "none visible" if torch.version.cuda else "none: this torch is a CPU build"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        yield f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}"
        if built:
            yield from _convolutions(f"cuda:{index}", ("bfloat16", "float16", "float32"))
    yield "default device", str(pick_device(None))
    yield "OpenEXR files", "yes" if find_spec("OpenEXR") else "no: run `pip install OpenEXR`"


def run(args: argparse.Namespace) -> int:
    for label, fact in _facts():
        say(f"{label:24}{fact}")
    return 0
