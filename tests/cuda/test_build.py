"""What setup.py chooses to build, and what happens where a binary does not fit."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from oslo_ext.jobs.devices import pick_device
from oslo_ext.ops import native
from oslo_ext.ops.sources import source_digest

ROOT = Path(__file__).parents[2]
CUDA_12_0 = {50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90}
CUDA_12_8 = CUDA_12_0 | {100, 101, 120}


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Writes shell scripts into a folder that is all of PATH, and of CUDA_HOME."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    def write(name, printed):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\necho '{printed}'\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return write


@pytest.fixture(scope="module")
def build():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "setup.py")))


@pytest.mark.parametrize(
    "listed, gpus, known, expected, remarks",
    [
        ("", "", CUDA_12_8, "75 80+ 90 100 120", []),
        ("", "", CUDA_12_0, "75 80+ 90", []),
        ("", "8.6\n8.6", CUDA_12_8, "86+", []),
        ("", "9.0\n8.0", CUDA_12_8, "80 90+", []),
        ("", "7.5", CUDA_12_8, "75 80+", []),
        ("", "12.0", CUDA_12_0, "80+", ["sm_120"]),
        ("", "6.1", CUDA_12_0, "75 80+ 90", ["sm_61"]),
        ("", "No devices were found", CUDA_12_0, "75 80+ 90", []),
        ("5.2 6.0 7.0 8.6 9.0+PTX", "", CUDA_12_8, "86 90+", ["sm_52", "sm_60", "sm_70"]),
        ("9.0a;10.0;12.0+PTX", "8.9", CUDA_12_0, "80+ 90", ["sm_100", "sm_120"]),
        ("native", "8.9", CUDA_12_8, "89+", []),
        ("7.0", "8.9", CUDA_12_8, "89+", ["sm_70"]),
        ("Volta;Ampere;Hopper+PTX", "", CUDA_12_8, "80 86+ 90+", ["Volta"]),
    ],
)
def test_architectures(build, programs, monkeypatch, listed, gpus, known, expected, remarks):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    programs("nvidia-smi", gpus)
    notes = []
    chosen = build.choose_architectures(known, notes)
    assert " ".join(f"{number}" + "+" * ptx for number, ptx in chosen.items()) == expected
    assert all(remark in note for remark, note in zip(remarks, notes, strict=True))


def test_a_toolkit_that_is_too_old_is_named(build, programs, monkeypatch):
    programs("nvcc", "Cuda compilation tools, release 11.8, V11.8.89")
    monkeypatch.delenv("OSLO_EXT_CUDA", raising=False)
    notes = []
    assert build.find_cuda(notes) is None
    assert "is CUDA 11.8. Set CUDA_HOME to CUDA 12.0 or later" in notes[0]
    monkeypatch.setenv("OSLO_EXT_CUDA", "1")
    with pytest.raises(SystemExit, match=r"is CUDA 11\.8"):
        build.find_cuda([])


@pytest.mark.parametrize(
    "backends, edited, stale",
    [
        (["avx2"], "cpu/simd.h", True),
        (["avx2"], "cpu/new.cpp", True),
        (["avx2"], "cuda/device.cu", False),
        (["avx2", "cuda"], "cuda/device.cu", True),
        (["avx2"], "cpu/.#simd.h", False),
    ],
)
def test_a_binary_from_other_sources_is_refused(tmp_path, backends, edited, stale):
    csrc = shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    module = SimpleNamespace(
        __file__=tmp_path / "oslo_ext/_C.so",
        backends=backends,
        source_digest=source_digest(ROOT / "csrc", "cuda" in backends),
    )
    native.require_current(module, tmp_path)
    with open(csrc / edited, "a") as file:
        file.write("\n")
    if stale:
        with pytest.raises(ImportError, match=r"other sources: run .*build_ext --inplace"):
            native.require_current(module, tmp_path)
    else:
        native.require_current(module, tmp_path)
    shutil.rmtree(csrc / "common")  # as when some other package has installed a csrc of its own
    native.require_current(module, tmp_path)


@pytest.fixture
def gpus(monkeypatch):
    """Pretends that torch sees GPUs, each with a capability and the error that it gives, if any."""

    def pretend(*cards, driver=13000):
        def load_a_kernel(index):
            if error := cards[index][1]:
                raise RuntimeError(error)
            return ["general"]

        changes = {
            "backends": native.module.backends | {"cuda": -1},
            "cuda_conv_kernels": load_a_kernel,
            "cuda_versions": lambda: (13000, driver),
        }
        for name, value in changes.items():
            monkeypatch.setattr(native.module, name, value, raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: cards[index][0])
        properties = SimpleNamespace(name="a card", major=0, minor=0, total_memory=0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
        monkeypatch.setattr(torch, "ones", lambda *size, device: None)

    native._is_gpu.cache_clear()
    yield pretend
    native._is_gpu.cache_clear()


@pytest.mark.parametrize(
    "capability, error, driver, remedy",
    [
        ((6, 1), "cudaErrorNoKernelImageForDevice", 13000, "need compute capability 7.5"),
        ((6, 1), "cudaErrorInsufficientDriver", 12020, "need compute capability 7.5"),
        ((8, 0), "cudaErrorNoKernelImageForDevice", 13000, "TORCH_CUDA_ARCH_LIST=8.0 pip"),
        ((8, 0), "cudaErrorInsufficientDriver", 12040, "CUDA 13.0, and the driver runs 12.4"),
        ((12, 0), "cudaErrorUnsupportedPtxVersion", 12080, "update the driver"),
        ((9, 0), "cudaErrorMemoryAllocation", 13000, "whether it is full"),
    ],
)
def test_an_unusable_gpu_gives_way_to_the_cpu(gpus, run, capability, error, driver, remedy):
    gpus((capability, error), driver=driver)
    with pytest.warns(UserWarning, match=f"running on cpu.*{error}.*{remedy}"):
        assert pick_device() == torch.device("cpu")
    with pytest.raises(ValueError, match=remedy):
        pick_device("cuda")
    info = run("info").out
    assert remedy in info and "default device          cpu" in info


def test_a_usable_gpu_is_found_behind_an_old_one(gpus, monkeypatch):
    gpus(((6, 1), "cudaErrorNoKernelImageForDevice"), ((8, 6), None))
    with pytest.warns(UserWarning, match="running on cuda:1"):
        assert pick_device() == torch.device("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert pick_device() == torch.device("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        pick_device()


def test_a_gpu_that_torch_has_no_code_for_is_passed_over(gpus, monkeypatch):
    def refuse(*size, device):
        raise RuntimeError("CUDA error: no kernel image is available\nand much more")

    gpus(((12, 0), None))
    monkeypatch.setattr(torch, "ones", refuse)
    with pytest.warns(UserWarning, match="torch .* cannot use cuda:0: CUDA error: no kernel image"):
        assert pick_device() == torch.device("cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cudas_errors_carry_the_names_that_the_advice_looks_for():
    if "cuda" not in native.module.backends:
        pytest.skip("needs a CUDA build")
    with pytest.raises(RuntimeError, match=r"^cudaError(InsufficientDriver|NoDevice): "):
        native.module.cuda_conv_kernels(0)
    assert native.module.cuda_versions()[0] >= 12000
