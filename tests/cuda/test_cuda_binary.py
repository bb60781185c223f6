"""The machine code in the built module: the right instructions, no spills, nothing serialised."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path

import pytest

from oslo_ext.ops import native


@pytest.fixture(scope="module")
def binary(request):
    """Its path, and the architectures that it says it was built for."""
    module = request.config.getoption("--binary") or native.module.__file__
    script = "import _C; print(_C.cuda_architectures)"
    named = subprocess.check_output([sys.executable, "-c", script], cwd=Path(module).parent)
    if not (architectures := set(re.findall(r"\d+", named.decode()))):
        pytest.skip("needs a CUDA build")
    return Path(module), architectures


@pytest.fixture(scope="module")
def kernels(binary):
    """For each architecture, the SASS of each kernel that is meant for tensor cores."""
    wheels = Path(sysconfig.get_path("platlib"), "nvidia").glob("*/bin")
    path = os.pathsep.join([os.environ["PATH"], *map(str, wheels)])
    if not (tool := shutil.which("cuobjdump", path=path)):
        pytest.skip("needs `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`")
    # Disassembling the other kernels too would take several times as long.
    names = re.findall(rb"\0(_Z\w+(?:mma|hopper)_kernel\w+)(?=\0)", binary[0].read_bytes())
    command = [tool, "-sass", "-fun", b",".join(set(names)), binary[0]]
    dump = subprocess.run(command, capture_output=True, text=True, env={"PATH": path}).stdout
    found = defaultdict(dict)
    for section in dump.split("arch = sm_")[1:]:
        for function in section.split("Function : ")[1:]:
            found[section.split()[0]][function.split()[0]] = function
    return found


def test_each_architecture_that_was_asked_for_is_there(binary, kernels):
    assert set(kernels) == binary[1] | ({"90a"} if "90" in binary[1] else set())


def test_tensor_core_kernels_use_tensor_cores_and_do_not_spill(kernels):
    for architecture in kernels.keys() - {"75"}:
        for name, code in kernels[architecture].items():
            assert ("HGMMA" if architecture == "90a" else "HMMA") in code, name
            assert not re.search(r"\b(STL|LDL)\b", code), (architecture, name)


def test_wgmma_is_not_serialised(kernels):
    if "90a" not in kernels:
        pytest.skip("not built for Hopper")
    for name, code in kernels["90a"].items():
        # Where ptxas serialises, every product ends a group, which it marks with gsb0.
        assert any("gsb0" not in product for product in re.findall(r"HGMMA.*;", code)), name
