"""Builds csrc/ with ninja into one pybind11 module, oslo_ext._C, which does not link torch.

OSLO_EXT_CUDA          1: fail without nvcc; 0: CPU kernels alone; unset: CUDA if nvcc is found
TORCH_CUDA_ARCH_LIST   such as "8.0;9.0+PTX"; else the visible GPUs; else DEFAULT_ARCHITECTURES
OSLO_EXT_WERROR        1: warnings are errors, and from CUDA 13 on so are register spills
CXX, CUDAHOSTCXX       the C++ compiler, and the one that nvcc calls
MAX_JOBS               compilers run at once
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
CXX = os.environ.get("CXX") or "c++"
OLDEST_CUDA, OLDEST_GPU = (12, 0), 75
DEFAULT_ARCHITECTURES = "7.5;8.0+PTX;9.0;10.0;12.0"
FAMILIES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}
AVX2 = "-mavx2 -mfma -mf16c"
# Narrowest first: the linker keeps the first copy of an inline function, and any CPU must run it.
INSTRUCTION_SETS = {
    "x86_64": {
        "portable": "",
        "avx2": AVX2,
        "avx512": f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512",
    },
    "aarch64": {"neon": ""},
}

# Each compute capability to build, such as 80, and whether its PTX is embedded too.
Architectures = dict[int, bool]


class Cuda(NamedTuple):
    nvcc: str
    release: tuple[int, ...]
    architectures: Architectures


def output_of(*command: str) -> str:
    return subprocess.check_output(command, text=True)


def find_cuda(notes: list[str]) -> Cuda | None:
    """`notes` gains what was left out, and why."""
    wanted = os.environ.get("OSLO_EXT_CUDA")
    if wanted == "0":
        notes.append("no CUDA kernels: OSLO_EXT_CUDA was 0")
        return None
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc"] * bool(home) + ["nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, places)), None)
    fault = "nvcc was not found"
    if nvcc:
        printed = re.findall(r"release (\d+\.\d+)", output_of(nvcc, "--version"))[0]
        if (release := tuple(map(int, printed.split(".")))) >= OLDEST_CUDA:
            known = {int(n) for n in re.findall(r"_(\d+)", output_of(nvcc, "--list-gpu-arch"))}
            return Cuda(nvcc, release, choose_architectures(known, notes))
        fault = f"{nvcc} is CUDA {printed}"
    fault += ". Set CUDA_HOME to CUDA {}.{} or later".format(*OLDEST_CUDA)
    if wanted == "1":
        raise SystemExit(f"OSLO_EXT_CUDA=1, but {fault}")
    notes.append(f"no CUDA kernels: {fault}")
    return None


def visible_gpus() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    printed = subprocess.run(query, capture_output=True, text=True).stdout
    return ";".join(re.findall(r"^\d+\.\d$", printed, re.MULTILINE))


def buildable(listed: str, known: set[int], notes: list[str]) -> Architectures:
    """Those of a list in torch's syntax that the kernels and the toolkit both support."""
    listed = re.sub(r"[A-Z][a-z]+", lambda word: FAMILIES.get(word[0], word[0]), listed)
    architectures: Architectures = {}
    for entry in dict.fromkeys(re.findall(r"[^;,\s]+", listed)):
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)*", entry)
        number = int(match[1] + match[2]) if match else 0
        if not match:
            notes.append(f"left out {entry!r}: write a GPU as a number, such as 8.6+PTX")
        elif number < OLDEST_GPU:
            notes.append(f"left out sm_{number}: the kernels need sm_{OLDEST_GPU} or later")
        elif number not in known:
            notes.append(f"sm_{number} is unknown to this nvcc, so its driver will compile PTX")
            architectures[80] = True
        else:
            architectures[number] = architectures.get(number, False) or bool(match[3])
    return architectures


def choose_architectures(known: set[int], notes: list[str]) -> Architectures:
    """`known` are those that nvcc can compile for."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    chosen = buildable(listed.replace("native", ""), known, notes)
    if not chosen or "native" in listed:
        visible = buildable(visible_gpus(), known, notes)
        if visible:  # the build may later run on newer GPUs, whose tensor cores need sm_80's PTX
            visible[max(80, *visible)] = True
        chosen |= {number: ptx or chosen.get(number, False) for number, ptx in visible.items()}
    return dict(sorted((chosen or buildable(DEFAULT_ARCHITECTURES, known, [])).items()))


def cuda_commands(cuda: Cuda, shared: str, host: str, strict: bool) -> dict[Path, str]:
    hopper = 90 in cuda.architectures
    nvcc = f"{shlex.quote(cuda.nvcc)} {shared} -Xcompiler={host.replace(' ', ',')}"
    nvcc += f" --expt-relaxed-constexpr -DOSLO_WITH_HOPPER={int(hopper)}"
    nvcc += " -Werror=all-warnings -Xptxas=-Werror" * strict
    # CUDA 12 spills a few words in other kernels than the tensor cores', which a test reads.
    nvcc += " -Xptxas=-warn-spills" * (strict and cuda.release >= (13,))
    if compiler := os.environ.get("CUDAHOSTCXX"):
        nvcc += f" -ccbin={shlex.quote(compiler)}"
    targets = []
    for number, ptx in cuda.architectures.items():
        # Only these two have code of their own. Making PTX is the slow step, so the rest share it.
        virtual = f"compute_{number if number in (75, 90) else 80}"
        codes = [f"sm_{number}"] + [virtual] * ptx
        targets += [f"-gencode=arch={virtual},code={code}" for code in codes]
    commands = {}
    for source in sorted(CSRC.glob("cuda/**/*.cu")):
        if not source.stem.endswith("hopper"):
            commands[source] = " ".join([nvcc, *dict.fromkeys(targets)])
        elif hopper:
            commands[source] = f"{nvcc} -gencode=arch=compute_90a,code=sm_90a"
    return commands


def compile_commands(cuda: Cuda | None, facts: Path) -> dict[str, tuple[Path, str]]:
    """Each object's source and compiler command, in the order to link them."""
    strict = os.environ.get("OSLO_EXT_WERROR") == "1"
    shared = f"-std=c++17 -O3 -I{shlex.quote(str(CSRC))}"
    host = "-fPIC -fvisibility=hidden -Wall -Wextra" + " -Werror" * strict
    cxx = f"{CXX} {shared} {host} -fopenmp -ffp-contract=fast"
    processor = output_of(*shlex.split(CXX), "-dumpmachine").partition("-")[0]
    instruction_sets = INSTRUCTION_SETS.get(processor, {"portable": ""})

    headers = [pybind11.get_include(), sysconfig.get_path("include")]
    bindings = f"{cxx} -O1 " + " ".join(f"-isystem {shlex.quote(path)}" for path in headers)
    widest_first = ",".join(f"Backend::{name}" for name in reversed(instruction_sets))
    bindings += f" -DOSLO_WITH_CUDA={int(bool(cuda))} -DOSLO_INSTRUCTION_SETS={widest_first}"
    objects = {"bindings.o": (CSRC / "bindings.cpp", bindings), "facts.o": (facts, cxx)}
    for name, flags in instruction_sets.items():
        for source in sorted(CSRC.glob("cpu/**/*.cpp")):
            command = f"{cxx} -fno-math-errno -fno-trapping-math {flags} -DOSLO_ISA={name}"
            objects[f"{source.stem}.{name}.o"] = (source, command)
    for source, command in (cuda_commands(cuda, shared, host, strict) if cuda else {}).items():
        objects[f"{source.stem}.cuda.o"] = (source, command)
    return objects


def cuda_libraries(nvcc: str) -> str:
    """Asks nvcc where they are, since the one on PATH may be a wrapper far from its toolkit."""
    plan = subprocess.run([nvcc, "--dryrun", "any.cu"], capture_output=True, text=True, check=True)
    folders = re.findall(r"^#\$ LIBRARIES=(.*)$", plan.stderr, re.MULTILINE)
    return " ".join(folders) + " -lcudart_static -ldl -lrt -lpthread"


def write_facts(path: Path, cuda: Cuda | None, notes: list[str]) -> None:
    """Defines backend.h's kBuild. pip hides what a build prints, so the notes go in too."""
    source_digest = runpy.run_path(str(ROOT / "oslo_ext/ops/sources.py"))["source_digest"]
    architectures = cuda.architectures if cuda else {}
    names = ",".join(f"sm_{number}" + "+PTX" * ptx for number, ptx in architectures.items())
    facts = ", ".join(map(json.dumps, [source_digest(CSRC, bool(cuda)), names, "\n".join(notes)]))
    path.write_text(
        f'#include "common/backend.h"\nconst oslo::BuildFacts oslo::kBuild{{{facts}}};\n'
    )


def ninja_path(path: Path) -> str:
    return re.sub(r"([$ :])", r"$\1", str(path))


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        notes: list[str] = []
        cuda = find_cuda(notes)
        for note in notes:
            print(f"oslo_ext: {note}")
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        write_facts(folder / "facts.cpp", cuda, notes)
        objects = compile_commands(cuda, folder / "facts.cpp")
        libraries = cuda_libraries(cuda.nvcc) if cuda else ""
        lines = [
            "rule compile",
            "  command = $compiler -MD -MF $out.d -c $in -o $out",
            "  description = compiling $out",
            "  depfile = $out.d",
            "  deps = gcc",
            "rule link",
            f"  command = {CXX} -shared $in -o $out -fopenmp {libraries}",
            "  description = linking",
            f"build module.so: link {' '.join(objects)}",
        ]
        for name, (source, command) in objects.items():
            lines += [f"build {name}: compile {ninja_path(source)}"]
            lines += [f"  compiler = {command.replace('$', '$$')}"]
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        program = shutil.which("ninja") or str(Path(ninja.BIN_DIR) / "ninja")
        if subprocess.run([program, "-C", str(folder), "-j", jobs]).returncode:
            raise SystemExit(
                "oslo_ext: the compiler's error is above. CXX, CUDAHOSTCXX and CUDA_HOME choose "
                "other compilers, and OSLO_EXT_CUDA=0 builds for the CPU alone"
            )
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "module.so", target)


if __name__ == "__main__":
    setup(ext_modules=[Extension("oslo_ext._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
