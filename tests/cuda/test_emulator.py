"""The CUDA kernels' real source on the host, and proof that the emulator can fail."""

import importlib.util
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import emulation
import pytest

pytestmark = [
    pytest.mark.emulator,
    pytest.mark.skipif(
        not shutil.which("g++") or platform.machine() != "x86_64", reason="needs g++ on x86-64"
    ),
]

# The file to edit, the edit, the source that uses the file, and the kernel to test.
MUTANTS = {
    "a barrier removed": (
        *("conv/mma.cu", "__syncthreads();  // this slice has landed", "//"),
        *("conv/mma.cu", "mma"),
    ),
    "a wait for copies removed": (
        *("conv/weight_grad_mma.cu", "ptx::wait_for_copies<0>();", ""),
        *("conv/weight_grad_mma.cu", "mma"),
    ),
    "a fragment index shifted": (
        *("conv/mma.cu", "column_of(lane / 4)", "column_of((lane + 1) % 32 / 4)"),
        *("conv/mma.cu", "mma"),
    ),
    "a halo read before it has landed": (
        *("conv/hopper.cu", "halos.wait_until_full();", ""),
        *("conv/hopper.cu", "hopper"),
    ),
    "a wait for a stage removed": (
        *("conv/weight_grad_hopper.cu", "ring.wait_until_full();", ""),
        *("conv/weight_grad_hopper.cu", "hopper"),
    ),
    "a proxy fence removed": (
        *("conv/weight_grad_hopper.cu", "ptx::fence_async_proxy();", ""),
        *("conv/weight_grad_hopper.cu", "hopper"),
    ),
}


@pytest.fixture(scope="module")
def module():
    return emulation.build()


def side_by_side(function, items):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, items))


def test_every_kernel_under_the_emulator(module):
    halves = "emulated-hopper or emulated-general", "not emulated-hopper and not emulated-general"
    for run in side_by_side(
        lambda half: emulation.run_tests(module, "-k", half, capture_output=True, text=True), halves
    ):
        assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-3000:]


def test_the_emulator_catches_planted_faults(module, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("mutant") for name in MUTANTS}

    def is_caught(name):
        *edit, kernel = MUTANTS[name]
        test = "tests/kernels/test_conv.py::test_dtypes_and_channel_counts"
        case = f"{test}[emulated-{kernel}-64-64-torch.bfloat16]"
        run = emulation.run_tests(
            emulation.build_mutant(folders[name], *edit), case, capture_output=True, text=True
        )
        return "Tensor-likes are not close" in run.stdout or "emulator: " in run.stderr

    assert dict(zip(MUTANTS, side_by_side(is_caught, MUTANTS), strict=True)) == dict.fromkeys(
        MUTANTS, True
    )


def test_layouts_agree_with_cute(tmp_path):
    cutlass = importlib.util.find_spec("cutlass_library")
    if cutlass is None or not shutil.which("nvcc"):
        pytest.skip("needs nvcc, and `pip install --no-deps nvidia-cutlass==4.2.0.0`")
    headers = Path(cutlass.origin).parent / "source/include"
    source, program = emulation.ROOT / "tests/emulator/check_layouts.cu", tmp_path / "check"
    command = [
        "nvcc",
        "-std=c++17",
        "-w",
        "--expt-relaxed-constexpr",
        f"-I{headers}",
        source,
        "-o",
        program,
    ]
    subprocess.run(command, check=True)
    run = subprocess.run([program], capture_output=True, text=True, check=False)
    assert run.stdout.endswith(" compared, 0 wrong\n"), run.stdout
