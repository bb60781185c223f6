"""A test that takes `device` runs on every back end: each CPU build, and CUDA if there is a GPU.

With --emulator MODULE it runs the CUDA kernels' source on the host instead; test_emulator.py builds
that module and starts such a run.
"""

import importlib.util
import re
from functools import partial

import pytest
import torch

from oslo_ext.cli import main
from oslo_ext.ops import native
from oslo_ext.ops.conv import kernel_choice


def pytest_addoption(parser):
    parser.addoption("--emulator", help="the emulated CUDA module, to run in place of the real one")
    parser.addoption("--binary", help="another build, whose machine code test_cuda_binary.py reads")


def pytest_configure(config):
    if path := config.getoption("--emulator"):
        spec = importlib.util.spec_from_file_location("emulated._C", path)
        native.module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(native.module)
        native.cpu_backend = "cuda"
        kernel_choice.cuda_kernels = lambda device: native.module.cuda_conv_kernels(0)


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("--emulator"):
        backends = ["emulated"]
        kernels = [f"emulated-{name}" for name in kernel_choice.CUDA_KERNELS]
    else:
        backends = [*native.instruction_sets(), "cuda"]
        kernels = [
            f"{backend}-{name}"
            for backend in backends
            for name in (
                kernel_choice.CUDA_KERNELS if backend == "cuda" else kernel_choice.CPU_KERNELS[1:]
            )
        ]
    parametrize = partial(metafunc.parametrize, indirect=True)
    if "device" in metafunc.fixturenames:
        parametrize("device", backends)
    if "conv_device" in metafunc.fixturenames:
        parametrize("conv_device", kernels)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--emulator"):
        items[:] = [
            item
            for item in items
            if {"device", "conv_device"} & set(item.fixturenames)
            and not item.get_closest_marker("slow_to_emulate")
        ]


def enter_backend(name, monkeypatch):
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")
    if name in native.instruction_sets():
        monkeypatch.setattr(native, "cpu_backend", name)
    return torch.device("cuda" if name == "cuda" else "cpu")


@pytest.fixture
def device(request, monkeypatch):
    return enter_backend(request.param, monkeypatch)


@pytest.fixture
def conv_device(request, monkeypatch):
    """As `device`, and once for each of the back end's convolution kernels."""
    backend, kernel = request.param.split("-")
    device = enter_backend(backend, monkeypatch)
    if backend == "cuda" and kernel not in kernel_choice.cuda_kernels(device):
        pytest.skip(f"this GPU cannot run the {kernel} kernel")
    with kernel_choice.conv_kernel(kernel):
        yield device


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder. A failure must print one line that matches `error`."""
    monkeypatch.chdir(tmp_path)

    def run(command, *more, error=None):
        try:
            status = main([*command.split(), *more])
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        assert bool(status) == bool(error), printed.err
        if error:
            assert re.search(f"^oslo-ext: error: .*{error}.*\n\\Z", printed.err, re.MULTILINE)
            assert all(line.startswith("oslo-ext: ") for line in printed.err.splitlines())
        return printed

    return run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
