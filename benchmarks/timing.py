"""Times rivals side by side."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

Work = Callable[[], object]
TAKES_TURNS, READY = "OSLO_EXT_TAKES_TURNS", "ready to be timed"


class Case(NamedTuple):
    name: str
    ours: Work
    theirs: Work


def clock(device: torch.device | str = "cpu") -> float:
    """Seconds of wall time. On one CPU thread it is CPU time, which other programs disturb less."""
    alone = torch.device(device).type == "cpu" and torch.get_num_threads() == 1
    return time.thread_time() if alone else time.perf_counter()


@cache
def wait_for_turn() -> None:
    """gpu_report.py lets its sections start and compile side by side, and times them one by one."""
    if os.environ.get(TAKES_TURNS):
        torch.cuda.empty_cache()
        print(READY, flush=True)
        sys.stdin.readline()


def _milliseconds(work: Work, calls: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = clock(device)
    for _ in range(calls):
        work()
    wait()
    return (clock(device) - start) * 1e3 / calls


def race(
    rivals: dict[str, Work],
    device: torch.device | str,
    rounds: int = 5,
    burst_ms: float = 20,
) -> dict[str, float]:
    """Each rival's median time for a call, in ms, after a warm-up.

    Rivals take turns, so that they meet the same clock speed and neighbours. A turn is as many
    calls as fill about `burst_ms`, or one. Zero is for slow work that has already run: no warm-up.
    """
    wait_for_turn()
    device = torch.device(device)
    calls = dict.fromkeys(rivals, 1)
    for name, work in rivals.items() if burst_ms else ():
        work()
        calls[name] = max(1, int(burst_ms / _milliseconds(work, 1, device)))
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            times[name].append(_milliseconds(work, calls[name], device))
    return {name: statistics.median(values) for name, values in times.items()}
