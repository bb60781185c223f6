"""Proves the CUDA kernels on a GPU, then times them beside the baselines. Needs no network.

    python benchmarks/gpu_report.py [-o gpu_report.json] [--only checks forward ...]
    python benchmarks/gpu_report.py --device cpu      # a rehearsal at small sizes

Every check and every section has its own process and time limit, so one fault hides nothing else.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gpu_speed
import torch

from oslo_ext.atomic import atomic_path
from oslo_ext.ops import native
from oslo_ext.ops.kernel_choice import CUDA_KERNELS

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rf", "-p", "no:cacheprovider"]
# Files with a test for the GPU. The others may need packages that an offline machine lacks.
GPU_TESTS = [
    str(path)
    for path in sorted(ROOT.glob("tests/test_*.py"))
    if re.search(r"def test_\w+\([^)]*device|cuda\.is_available", path.read_text())
]
SMALL_CONV_CASES = "(dtypes_and and 75) or fused_residual or (strides and nested and 3-2)"
SMALL_OTHER_CASES = "against_the_reference or test_resample or values_and_gradients or windows_in"


def checks(device: str) -> dict[str, list[str]]:
    if device == "cpu":
        return {"tests": [*PYTEST, "tests/test_hierarchy.py", "-k", native.cpu_backend]}
    other = "(cuda or captured) and not avx and not portable and not " + " and not ".join(
        f"cuda-{kernel}" for kernel in CUDA_KERNELS
    )
    groups = {kernel: (f"cuda-{kernel}", SMALL_CONV_CASES) for kernel in CUDA_KERNELS}
    groups["other"] = other, SMALL_OTHER_CASES
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    commands = {}
    for name, (selected, small) in groups.items():
        commands[f"tests: {name}"] = [*PYTEST, *GPU_TESTS, "-k", selected]
        for tool in "memcheck", "racecheck":
            commands[f"{tool}: {name}"] = [
                *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"),  # so that each tensor has true bounds
                *(sanitizer, f"--tool={tool}", "--error-exitcode=9", "--kernel-name=kns=oslo"),
                *(*PYTEST, *GPU_TESTS, "-k", f"{selected} and ({small})"),
            ]
    return commands


def run(command: list[str], limit: float) -> dict[str, Any]:
    start = time.perf_counter()
    environment = os.environ | {"OMP_NUM_THREADS": "2"} if "pytest" in command else None
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=limit)[0]
            verdict = "passed" if process.returncode == 0 else "FAILED"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            output, verdict = process.communicate()[0], "TIMED OUT"
    return {"verdict": verdict, "seconds": round(time.perf_counter() - start), "output": output}


def describe(row: dict[str, Any]) -> str:
    (_, first), *others = row["ms"].items()
    rate = "".join(f" ({row[unit]:.3g} {unit})" for unit in ("TFLOP/s", "TB/s") if unit in row)
    rivals = "".join(f" | {name} {ms:.4g} ({ms / first:.2f}x)" for name, ms in others)
    return f"{row['case']}: {first:.4g} ms{rate}{rivals}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    gpu_speed.add_size_arguments(parser)
    parser.add_argument("-o", "--output", default="gpu_report.json")
    parts = ["checks", *gpu_speed.SECTIONS]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--limit", type=float, default=150, help="seconds for each process")
    args = parser.parse_args()
    on_gpu = args.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU; rehearse with --device cpu")
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name(args.device) if on_gpu else "cpu",
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "built for": native.module.cuda_architectures,
        "parts": {},
    }
    print(", ".join(f"{key} {value}" for key, value in report.items() if key != "parts"))

    def record(name: str, result: dict[str, Any]) -> None:
        lines = result["output"].splitlines()
        result["rows"] = [json.loads(line) for line in lines if line.startswith('{"case"')]
        report["parts"][name] = result
        with atomic_path(args.output) as partial:
            partial.write_text(json.dumps(report, indent=1))
        for row in result["rows"]:
            print(describe(row), flush=True)
        if result["verdict"] != "passed" or name not in gpu_speed.SECTIONS:
            ending = " / ".join(line.strip("= ")[:100] for line in lines[-2:])
            print(f"{name}: {result['verdict']} in {result['seconds']} s: {ending}", flush=True)

    if "checks" in args.only:
        commands = checks(args.device)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            results = pool.map(lambda command: run(command, args.limit), commands.values())
            for name, result in zip(commands, results, strict=True):
                record(name, result)
    sizes = ["--device", args.device] + (["--shrink", str(args.shrink)] if args.shrink else [])
    for name in (section for section in gpu_speed.SECTIONS if section in args.only):
        record(name, run([sys.executable, gpu_speed.__file__, name, *sizes], args.limit))
    return int(any(part["verdict"] != "passed" for part in report["parts"].values()))


if __name__ == "__main__":
    sys.exit(main())
