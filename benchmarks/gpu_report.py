"""Proves the CUDA kernels on a GPU, then times them beside the baselines. Needs no network.

    python benchmarks/gpu_report.py [-o gpu_report.json] [--only checks forward ...]
    python benchmarks/gpu_report.py --only checks --train panoramas/ flat/ maps/
    python benchmarks/gpu_report.py --device cpu      # a rehearsal at small sizes

Every check and every section has its own process and time limit, so one fault hides nothing else.
While the checks run, the sections start and compile; they are then timed one at a time.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path
from typing import Any

import gpu_speed
import torch
from timing import READY, TAKES_TURNS

from oslo_ext.atomic import atomic_path
from oslo_ext.models.stored import SHIPPED
from oslo_ext.ops import native
from oslo_ext.ops.conv.kernel_choice import CUDA_KERNELS

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rf", "-p", "no:cacheprovider"]
# Files with a test for the GPU. The others may need packages that an offline machine lacks.
GPU_TESTS = [
    str(path)
    for path in sorted(ROOT.glob("tests/*/test_*.py"))
    if re.search(r"def test_\w+\([^)]*device|cuda\.is_available", path.read_text())
]
SHARDS = 4  # processes that share the tests of all but the convolution
LARGE_CASES = "31_elements"  # which need a third of an H100's memory, and so run alone
SMALL_CONV_CASES = (
    "(dtypes_and and 75) or fused_residual or (strides and nested and 3-2) or filled_corners"
)
SMALL_OTHER_CASES = [
    "against_the_reference or matches_the_reference or values_and_gradients or windows_in",
    "each_tuned_window or overlapping_windows or indices_and or every_layout_and_dtype",
]


def checks(device: str) -> dict[str, list[str]]:
    if device == "cpu":
        return {"tests": [*PYTEST, "tests/kernels/test_hierarchy.py", "-k", native.cpu_backend]}
    unwanted = ["avx", "portable", LARGE_CASES, *(f"cuda-{kernel}" for kernel in CUDA_KERNELS)]
    other = " and not ".join(["(cuda or captured or replayed or gpu)", *unwanted])
    tests = {kernel: (GPU_TESTS, f"cuda-{kernel}") for kernel in CUDA_KERNELS}
    tests |= {f"other {n + 1}": (GPU_TESTS[n::SHARDS], other) for n in range(SHARDS)}
    small = {kernel: f"cuda-{kernel} and ({SMALL_CONV_CASES})" for kernel in CUDA_KERNELS}
    small |= {f"other {n + 1}": f"{other} and ({k})" for n, k in enumerate(SMALL_OTHER_CASES)}
    commands = {f"tests: {name}": [*PYTEST, *files, "-k", k] for name, (files, k) in tests.items()}
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    for tool, (name, selected) in product(("memcheck", "racecheck"), small.items()):
        commands[f"{tool}: {name}"] = [
            *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"),  # so that each tensor has true bounds
            *(sanitizer, f"--tool={tool}", "--error-exitcode=9", "--kernel-name=kns=oslo"),
            *(*PYTEST, *GPU_TESTS, "-k", selected),
        ]
    return commands


def trainings(args: argparse.Namespace) -> dict[str, list[str]]:
    """Each goes on from the shipped weights, in a folder beside the report that it can resume."""
    panoramas, flat, maps = (str(folder.resolve()) for folder in args.train)
    tiny = ["--batch", "3", "--patch", "16"] * (args.device == "cpu")
    photos = [panoramas, "--flat", flat, "--preset", "large", "--start", "large"]
    photos += ["--nside", "32", "--pool", "2"] * bool(tiny)
    depth = [maps, "--start-from", str(SHIPPED / "pcnn_for_sensors.safetensors")]
    return {
        f"training: {job}": [
            *(sys.executable, "-m", "oslo_ext", "train", job, *options, *tiny),
            *("--device", args.device, "--seconds", str(share * args.train_seconds)),
            *("-o", str(Path(args.output).resolve().with_name(f"{job}_run"))),
        ]
        for job, options, share in (("panorama", photos, 0.85), ("depth", depth, 0.15))
    }


class Part:
    """A process that starts at once, and is killed on leaving the block."""

    def __init__(self, command: list[str], threads: int | None = None) -> None:
        self._output = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        limited = {} if threads is None else {"OMP_NUM_THREADS": str(threads)}
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {TAKES_TURNS: "1"} | limited,
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self) -> "Part":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _printed(self) -> str:
        return Path(self._output.name).read_text(errors="replace")

    def is_ready(self) -> bool:
        return self._process.poll() is not None or READY in self._printed()

    def finish(self, limit: float) -> dict[str, Any]:
        """Gives it its turn, and waits for its end."""
        start = time.perf_counter()
        with self:
            try:
                self._process.communicate(b"\n", timeout=max(limit, 0.1))
                verdict = "passed" if self._process.returncode == 0 else "FAILED"
            except subprocess.TimeoutExpired:
                verdict = "TIMED OUT"
        seconds = round(time.perf_counter() - start)
        return {"verdict": verdict, "seconds": seconds, "output": self._printed()}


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
    parser.add_argument(
        "--limit", type=float, default=600, help="seconds for the checks, and for each section"
    )
    parser.add_argument(
        "--train",
        nargs=3,
        type=Path,
        metavar=("PANORAMAS", "FLAT", "MAPS"),
        help="at the end, train the large denoiser and the sensors' depth networks further",
    )
    parser.add_argument("--train-seconds", type=float, default=600, help="for the two together")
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

    sizes = ["--device", args.device] + (["--shrink", str(args.shrink)] if args.shrink else [])
    with ExitStack() as running:
        commands = checks(args.device) if "checks" in args.only else {}
        started = {name: running.enter_context(Part(one, 2)) for name, one in commands.items()}
        sections = {
            name: running.enter_context(Part([sys.executable, gpu_speed.__file__, name, *sizes]))
            for name in args.only
            if name != "checks"
        }
        deadline = time.monotonic() + args.limit
        for name, part in started.items():
            record(name, part.finish(deadline - time.monotonic()))
        if commands and on_gpu:
            large = Part([*PYTEST, "tests/cuda/test_cuda.py", "-k", LARGE_CASES])
            record("tests: large", large.finish(args.limit))
        # A section that still compiles would disturb the others' timings: all wait, or it is ended.
        deadline = time.monotonic() + args.limit
        while time.monotonic() < deadline and not all(map(Part.is_ready, sections.values())):
            time.sleep(0.2)
        for name in [name for name, part in sections.items() if not part.is_ready()]:
            record(name, sections.pop(name).finish(0))
        for name, part in sections.items():
            record(name, part.finish(args.limit))
    for name, command in (trainings(args) if args.train else {}).items():
        record(name, Part(command).finish(args.train_seconds + args.limit))
    return int(any(part["verdict"] != "passed" for part in report["parts"].values()))


if __name__ == "__main__":
    sys.exit(main())
