"""The compiled module, and the one way into its kernels."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..torch_internals import current_stream
from .gpu_advice import REINSTALL, advice
from .sources import source_digest


def require_current(loaded: ModuleType, checkout: Path) -> None:
    """Refuses a binary that was built from other sources than a checkout's. A wheel has none."""
    if not (checkout / "csrc/common/backend.h").exists():
        return
    digest = source_digest(checkout / "csrc", "cuda" in loaded.backends)
    if getattr(loaded, "source_digest", None) != digest:
        in_place = Path(str(loaded.__file__)).parent == checkout / "oslo_ext"
        command = "python setup.py build_ext --inplace" if in_place else "pip install ."
        raise ImportError(
            f"{loaded.__file__} was built from other sources: run `{command}` in {checkout}"
        )


def _load() -> ModuleType:
    # In a checkout the source folder shadows the installed package, so look in that one too.
    folders = [Path(__file__).parents[1], *(Path(entry, "oslo_ext") for entry in sys.path)]
    spec = importlib.machinery.PathFinder.find_spec("oslo_ext._C", [*map(str, folders)])
    if spec is None or spec.loader is None:
        raise ImportError(
            "oslo_ext's kernels are not built for this Python: run `pip install .` in the checkout"
        )
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    require_current(loaded, folders[0].parent)
    return loaded


module = _load()


def instruction_sets() -> list[str]:
    """The builds of the CPU kernels that this machine can run, widest first."""
    return [name for name in module.backends if name != "cuda"]


def _usable(name: str) -> str:
    if name not in instruction_sets():
        raise ValueError(f"this CPU cannot run {name!r} kernels: use one of {instruction_sets()}")
    return name


cpu_backend = _usable(os.environ.get("OSLO_EXT_ISA") or instruction_sets()[0])


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Runs the CPU kernels built for one of `instruction_sets()`, in every thread."""
    global cpu_backend
    previous, cpu_backend = cpu_backend, _usable(name)
    try:
        yield
    finally:
        cpu_backend = previous


@cache
def _is_gpu(device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    if device.type != "cuda":
        raise RuntimeError(f"oslo_ext has CPU and CUDA kernels: move the tensor off {device}")
    if "cuda" not in module.backends:
        raise RuntimeError(
            "oslo_ext was built without CUDA. Install the CUDA toolkit, 12.0 or later, so that "
            f"nvcc is on PATH, and run `OSLO_EXT_CUDA=1 {REINSTALL}` in the checkout"
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    try:
        module.cuda_conv_kernels(index)  # which loads a kernel
    except RuntimeError as error:
        remedy = advice(
            str(error), torch.cuda.get_device_capability(index), *module.cuda_versions()
        )
        raise RuntimeError(f"oslo_ext cannot use cuda:{index} ({error}). {remedy}") from None
    return True


def backend(device: torch.device) -> str:
    """The name of the back end that serves `device`."""
    return "cuda" if _is_gpu(device) else cpu_backend


def launch(op: str, first: torch.Tensor, *rest: Any) -> None:
    """Runs an op of bindings.cpp on `first`'s device, with torch's stream or thread count."""
    index = first.get_device()
    getattr(module, op)(
        module.backends[cpu_backend if first.is_cpu else backend(first.device)],
        torch.get_num_threads(),
        index,
        current_stream(index) if index >= 0 else 0,
        lambda size: first.new_empty(size, dtype=torch.uint8),
        first,
        *rest,
    )
