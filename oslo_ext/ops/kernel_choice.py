"""Which convolution kernel runs, and why."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch

from . import native

CPU_KERNELS = ("auto", "direct", "winograd")
CUDA_KERNELS = ("general", "mma", "hopper")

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


def choose_conv_kernel(device: torch.device | str, dtype: torch.dtype) -> Choice:
    """The kernel that convolves signals of this device and dtype, with the reason."""
    device = device if isinstance(device, torch.device) else torch.device(device)
    if native.backend(device) != "cuda":
        if _selected in CPU_KERNELS:
            return Choice(_selected, "selected by name")
        return Choice("auto", "Winograd or direct, whichever suits the layer's shape")
    return _choose_on_gpu(device, dtype, dtype == torch.float32 and not _tf32_allowed(), _selected)


@cache
def _choose_on_gpu(
    device: torch.device, dtype: torch.dtype, exact: bool, selected: str | None
) -> Choice:
    usable = cuda_kernels(device)
    if dtype == torch.float64:
        return Choice("general", "float64 does not use tensor cores")
    if exact:
        return Choice("general", "torch has TF32 switched off for convolutions")
    if selected is not None and selected not in CPU_KERNELS:
        if selected.partition(":")[0] not in usable:
            raise RuntimeError(f"this GPU and build can run {usable}, not {selected!r}")
        return Choice(selected, "selected by name")
    return Choice(usable[-1], "the fastest that this GPU and build can run")


def uses_tensor_cores(kernel: str) -> bool:
    return kernel.startswith(("mma", "hopper"))
