"""Builds csrc/ with ninja into one pybind11 module, oslo_ext._C, which does not link torch.

OSLO_EXT_CUDA          1: fail without nvcc; 0: CPU kernels alone; unset: CUDA if nvcc is found
TORCH_CUDA_ARCH_LIST   such as "8.0;9.0+PTX"; else the visible GPUs; else DEFAULT_ARCHITECTURES
OSLO_EXT_WERROR        1: warnings and register spills are errors
MAX_JOBS               compilers run at once
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
DEFAULT_ARCHITECTURES = "7.5;8.0+PTX;9.0"
MAY_SPILL = "mma.cu"  # a few words, which tests/cuda/test_cuda_binary.py bounds
# Narrowest first: the linker keeps the first copy of an inline function, and any CPU must run it.
INSTRUCTION_SETS = {"portable": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma -mf16c"
    INSTRUCTION_SETS["avx512"] = (
        "-mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"
    )


def find_nvcc() -> str | None:
    wanted = os.environ.get("OSLO_EXT_CUDA")
    if wanted == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, places)), None)
    if nvcc is None and wanted == "1":
        raise SystemExit("OSLO_EXT_CUDA=1, but nvcc was not found: put it on PATH or set CUDA_HOME")
    if nvcc is None:
        print("oslo_ext: nvcc was not found, so only the CPU kernels are built")
    return nvcc


def visible_gpus(nvcc: str) -> str:
    """Those from sm_75 on. One that is newer than nvcc gets PTX, which its driver compiles."""
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    found = re.findall(
        r"^(\d+)\.(\d)$", subprocess.run(query, capture_output=True, text=True).stdout, re.M
    )
    known = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True).split()
    return ";".join(
        f"{major}.{minor}" if f"compute_{major}{minor}" in known else "8.0+PTX"
        for major, minor in found
        if int(major + minor) >= 75
    )


def cuda_architectures(nvcc: str) -> dict[int, bool]:
    """Each compute capability to build, such as 80, and whether its PTX is embedded too."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or visible_gpus(nvcc) or DEFAULT_ARCHITECTURES
    architectures: dict[int, bool] = {}
    for entry in re.findall(r"[^;,\s]+", listed):
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST: write {entry!r} as a number, such as 8.6+PTX")
        number = int(match[1] + match[2])
        architectures[number] = architectures.get(number, False) or bool(match[3])
    return dict(sorted(architectures.items()))


def compile_commands(nvcc: str | None) -> tuple[dict[str, tuple[Path, str]], str]:
    """Each object's source and compiler command, and the libraries that they need."""
    strict = os.environ.get("OSLO_EXT_WERROR") == "1"
    shared = f"-std=c++17 -O3 -I{shlex.quote(str(CSRC))}"
    host = "-fPIC -fvisibility=hidden -Wall -Wextra" + " -Werror" * strict
    cxx = f"{os.environ.get('CXX', 'c++')} {shared} {host} -fopenmp -ffp-contract=fast"
    headers = [pybind11.get_include(), sysconfig.get_path("include")]
    bindings = f"{cxx} -O1 " + " ".join(f"-isystem {shlex.quote(path)}" for path in headers)
    objects: dict[str, tuple[Path, str]] = {}
    libraries = "-fopenmp"
    for name, flags in INSTRUCTION_SETS.items():
        for source in sorted(CSRC.glob("cpu/**/*.cpp")):
            command = f"{cxx} -fno-math-errno -fno-trapping-math {flags} -DOSLO_ISA={name}"
            objects[f"{source.stem}.{name}.o"] = (source, command)
    if nvcc:
        architectures = cuda_architectures(nvcc)
        hopper = 90 in architectures
        cuda = f"{shlex.quote(nvcc)} {shared} -Xcompiler={host.replace(' ', ',')}"
        cuda += f" --expt-relaxed-constexpr -DOSLO_WITH_HOPPER={int(hopper)}"
        cuda += " -Werror=all-warnings -Xptxas=-Werror" * strict
        targets = " ".join(
            f"-gencode=arch=compute_{number},code={kind}_{number}"
            for number, ptx in architectures.items()
            for kind in ["sm", "compute"][: 1 + ptx]
        )
        for source in sorted(CSRC.glob("cuda/**/*.cu")):
            command = cuda + " -Xptxas=-warn-spills" * (strict and source.name != MAY_SPILL)
            if not source.stem.endswith("hopper"):
                objects[f"{source.stem}.cuda.o"] = (source, f"{command} {targets}")
            elif hopper:
                command += " -gencode=arch=compute_90a,code=sm_90a"
                objects[f"{source.stem}.cuda.o"] = (source, command)
        names = ",".join(f"sm_{n}" + "+PTX" * ptx for n, ptx in architectures.items())
        bindings += " " + shlex.quote(f'-DOSLO_CUDA_ARCHITECTURES="{names}"')
        libraries += f" {cuda_library_folders(nvcc)} -lcudart_static -ldl -lrt -lpthread"
    return {"bindings.o": (CSRC / "bindings.cpp", bindings), **objects}, libraries


def cuda_library_folders(nvcc: str) -> str:
    """Asks nvcc, since the one on PATH may be a wrapper far from its toolkit."""
    plan = subprocess.run([nvcc, "--dryrun", "any.cu"], capture_output=True, text=True, check=True)
    return " ".join(re.findall(r"^#\$ LIBRARIES=(.*)$", plan.stderr, re.MULTILINE))


def ninja_path(path: Path) -> str:
    return re.sub(r"([$ :])", r"$\1", str(path))


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        objects, libraries = compile_commands(find_nvcc())
        lines = [
            "rule compile",
            "  command = $compiler -MD -MF $out.d -c $in -o $out",
            "  description = compiling $out",
            "  depfile = $out.d",
            "  deps = gcc",
            "rule link",
            f"  command = {os.environ.get('CXX', 'c++')} -shared $in -o $out {libraries}",
            "  description = linking",
            f"build module.so: link {' '.join(objects)}",
        ]
        for name, (source, command) in objects.items():
            lines += [f"build {name}: compile {ninja_path(source)}"]
            lines += [f"  compiler = {command.replace('$', '$$')}"]
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        program = shutil.which("ninja") or str(Path(ninja.BIN_DIR) / "ninja")
        subprocess.run([program, "-C", str(folder), "-j", jobs], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "module.so", target)


setup(ext_modules=[Extension("oslo_ext._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
