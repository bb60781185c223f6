"""Which convolution kernel runs, and why."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal, NamedTuple

import torch

from .. import native

CPU_KERNELS = ("auto", "direct", "thin", "winograd")
CUDA_KERNELS = ("general", "mma", "hopper")

# A sparse convolution has two planes that no tap joins, as do the input gradients of strided
# layers other than 2x2 and plain 3x3.
Work = Literal["convolution", "sparse convolution", "weight gradient"]

_selected: str | None = None


class Choice(NamedTuple):
    kernel: str
    reason: str


@contextmanager
def conv_kernel(name: str) -> Iterator[None]:
    """Selects a convolution kernel by name, in every thread, for the devices that it is for.

    "hopper:<tile rows>:<halo stages>:<weight stages>" also sets that kernel's pipeline.
    """
    global _selected
    if name not in CPU_KERNELS + CUDA_KERNELS and not re.fullmatch(r"hopper(:\d+){3}", name):
        raise ValueError(f"the kernels are {CPU_KERNELS} on the CPU and {CUDA_KERNELS} on CUDA")
    previous, _selected = _selected, name
    try:
        yield
    finally:
        _selected = previous


@cache
def cuda_kernels(device: torch.device) -> list[str]:
    """The kernels of this build that the GPU can run, slowest first."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return native.module.cuda_conv_kernels(index)


def _tf32_allowed() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def choose_conv_kernel(
    device: torch.device | str, dtype: torch.dtype, work: Work = "convolution"
) -> Choice:
    """The kernel that does `work` for signals of this device and dtype, with the reason."""
    device = device if isinstance(device, torch.device) else torch.device(device)
    if native.backend(device) != "cuda":
        if _selected in CPU_KERNELS:
            return Choice(_selected, "selected by name")
        return Choice("auto", "Winograd, thin or direct, whichever suits the layer's shape")
    exact = dtype == torch.float32 and not _tf32_allowed()
    return _choose_on_gpu(device, dtype, work, exact, _selected)


def kernel_for(x: torch.Tensor, work: Work) -> str:
    """The name without the reason, which would slow small calls on the CPU."""
    if _selected is None and x.is_cpu and native.cpu_backend != "cuda":
        return "auto"
    return choose_conv_kernel(x.device, x.dtype, work).kernel


@cache
def _choose_on_gpu(
    device: torch.device, dtype: torch.dtype, work: Work, exact: bool, selected: str | None
) -> Choice:
    usable = cuda_kernels(device)
    if dtype == torch.float64:
        return Choice("general", "float64 does not use tensor cores")
    if exact:
        return Choice("general", "torch has TF32 switched off for convolutions")
    choice = Choice(usable[-1], "the fastest that this GPU and build can run")
    if selected is not None and selected not in CPU_KERNELS:
        if selected.partition(":")[0] not in usable:
            raise RuntimeError(f"this GPU and build can run {usable}, not {selected!r}")
        choice = Choice(selected, "selected by name")
    if choice.kernel.startswith("hopper"):
        if work == "sparse convolution":
            return Choice("mma", "the Hopper kernel needs a tap between each pair of planes")
        if work == "weight gradient" and dtype == torch.float32:
            return Choice("mma", "the Hopper weight gradient takes only 16-bit signals")
    return choice


def uses_tensor_cores(kernel: str) -> bool:
    return kernel.startswith(("mma", "hopper"))
