"""The machine code in the built module: the right instructions, no spills, nothing serialised."""

import os
import re
import shutil
import subprocess
import sysconfig
from collections import defaultdict
from pathlib import Path

import pytest

from oslo_ext.ops import native


@pytest.fixture(scope="module")
def kernels():
    """For each architecture, the SASS of each kernel that is meant for tensor cores."""
    wheels = Path(sysconfig.get_path("platlib"), "nvidia").glob("*/bin")
    path = os.pathsep.join([*map(str, wheels), os.environ["PATH"]])
    tool = shutil.which("cuobjdump", path=path)
    if not (tool and native.module.cuda_architectures):
        pytest.skip(
            "needs a CUDA build, and `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`"
        )
    dump = subprocess.check_output(
        [tool, "-sass", native.module.__file__], text=True, env={"PATH": path}
    )
    found = defaultdict(dict)
    for section in dump.split("arch = sm_")[1:]:
        for function in section.split("Function : ")[1:]:
            name = function.split()[0]
            if re.search("(mma|hopper)_kernel", name):
                found[section.split()[0]][name] = function
    return found


def test_each_architecture_that_was_asked_for_is_there(kernels):
    asked = set(re.findall(r"sm_(\d+)", native.module.cuda_architectures))
    assert set(kernels) == asked | ({"90a"} if "90" in asked else set())


def test_tensor_core_kernels_use_tensor_cores_and_do_not_spill(kernels):
    for architecture in kernels.keys() - {"75"}:
        for name, code in kernels[architecture].items():
            assert ("HGMMA" if architecture == "90a" else "HMMA") in code, name
            # The mma kernel for whole windows keeps a few words on the stack, and is faster so.
            allowed = 32 if re.search(r"conv_mma_kernel\w+Lb1E", name) else 0
            assert len(re.findall(r"\b(STL|LDL)\b", code)) <= allowed, name


def test_wgmma_is_not_serialised(kernels):
    if "90a" not in kernels:
        pytest.skip("not built for Hopper")
    for name, code in kernels["90a"].items():
        # Where ptxas serialises, every product ends a group, which it marks with gsb0.
        assert any("gsb0" not in product for product in re.findall(r"HGMMA.*;", code)), name
