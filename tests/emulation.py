"""Builds the CUDA sources for the host, with AddressSanitizer, and runs tests on them.

python tests/emulation.py [pytest arguments]
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "emulator"
COMPILE = [
    *("g++", "-std=c++17", "-O2", "-g1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    *("-fsanitize=address,alignment", "-fno-sanitize-recover=all"),
    "--param=asan-stack=0",  # the sanitizer does not know the fibers' stacks
    *("-Itests/emulator", "-Icsrc", "-DOSLO_WITH_HOPPER=1", "-xc++"),
]
SOURCES = [
    Path("csrc/bindings.cpp"),
    Path("tests/emulator/machine.cpp"),
    *(p.relative_to(ROOT) for p in sorted(ROOT.glob("csrc/cuda/**/*.cu")) if p.name != "device.cu"),
]


def object_of(source):
    return BUILD / f"{source.stem}.o"


def link(objects, module):
    subprocess.run(
        ["g++", "-shared", "-fsanitize=address,alignment", *objects, "-o", module], check=True
    )
    return module


def build():
    """The emulated module, compiled again where the sources have changed."""
    headers = f'-isystem "{pybind11.get_include()}" -isystem "{sysconfig.get_path("include")}"'
    lines = [
        f"builddir = {BUILD.relative_to(ROOT)}",
        "rule compile",
        f"  command = {' '.join(COMPILE)} $flags -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
    ]
    for source in SOURCES:
        lines.append(f"build {object_of(source).relative_to(ROOT)}: compile {source}")
        if source.stem == "bindings":
            lines.append(f"  flags = -O0 {headers} -DOSLO_WITH_CUDA=1 -DOSLO_INSTRUCTION_SETS=")
    BUILD.mkdir(parents=True, exist_ok=True)
    (BUILD / "build.ninja").write_text("\n".join(lines) + "\n")
    program = Path(ninja.BIN_DIR) / "ninja"
    jobs = len(os.sched_getaffinity(0))
    subprocess.run(
        [program, "--quiet", f"-j{jobs}", "-f", BUILD / "build.ninja"], cwd=ROOT, check=True
    )
    return link(map(object_of, SOURCES), BUILD / "_C.so")


def build_mutant(folder, file, old, new, source):
    """As `build`, which must have run, with one edit to a file of csrc/cuda that `source` uses."""
    (folder / "cuda/conv").mkdir(parents=True)
    for name in {file, source}:
        text = (ROOT / "csrc/cuda" / name).read_text()
        assert name != file or text.count(old) == 1, f"{old!r} must stand once in {file}"
        (folder / "cuda" / name).write_text(text.replace(old, new) if name == file else text)
    command = [COMPILE[0], f"-I{folder}", *COMPILE[1:], "-O1", "-c", folder / "cuda" / source]
    subprocess.run([*command, "-o", folder / "mutant.o"], cwd=ROOT, check=True)
    others = [object_of(other) for other in SOURCES if other != Path("csrc/cuda", source)]
    return link([*others, folder / "mutant.o"], folder / "_C.so")


def run_tests(module, *arguments, **options):
    preloaded = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(preloaded),
        # Fresh memory is NaN, so an output that no thread wrote cannot pass.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:"
        "malloc_fill_byte=255:max_malloc_fill_size=1000000000",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-p", "no:cacheprovider"]
    command += [f"--emulator={module}", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, check=False, **options)


if __name__ == "__main__":
    sys.exit(run_tests(build(), *sys.argv[1:]).returncode)
