"""A bounded cache of the index tables that kernels read, for each device."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..geometry.shared import untraced
from ..torch_internals import current_stream

MAX_BYTES = 2 << 30
MAX_ENTRIES = 1024

# Returns the value to cache, and the tensors in it.
Builder = Callable[[], tuple[Any, list[Tensor]]]


@dataclass
class _Entry:
    value: Any
    tensors: list[Tensor]
    on_gpu: bool
    last_use: int
    streams: set[int] = field(default_factory=set)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


_entries: dict[Hashable, _Entry] = {}
_uses = itertools.count()
# The tables that CUDA graphs read, by id. A graph that is not ours may replay at any time, so the
# default is never freed.
_captured: ContextVar[dict[int, Tensor]] = ContextVar("captured", default={})  # noqa: B039
_lock = threading.RLock()


def cached(key: Hashable, device: torch.device, build: Builder) -> Any:
    """The value for `key` on `device`, safe to use on the current stream."""
    entry = _entries.get((key, device))
    if entry is None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("run the network once before capturing it, so that its plans exist")
        value, tensors = built(build, device)  # outside the lock: it may need other tables
        with _lock:
            made = _Entry(value, tensors, device.type == "cuda", next(_uses))
            entry = _entries.setdefault((key, device), made)
            _evict()
    entry.last_use = next(_uses)
    if not entry.on_gpu:
        return entry.value
    if torch.cuda.is_current_stream_capturing():
        _captured.get().update({id(tensor): tensor for tensor in entry.tensors})
    elif (stream := current_stream(device.index)) not in entry.streams:
        for tensor in entry.tensors:
            tensor.record_stream(torch.cuda.current_stream(device))
        entry.streams.add(stream)
    return entry.value


@contextmanager
def captured_tables() -> Iterator[dict[int, Tensor]]:
    """Collects the tables that this thread's CUDA graph captures. Keep them while it lives."""
    token = _captured.set({})
    try:
        yield _captured.get()
    finally:
        _captured.reset(token)


def built(build: Builder, device: torch.device) -> tuple[Any, list[Tensor]]:
    """`build()`, whose tensors any stream of `device` may then read. Nothing is cached."""
    if device.type != "cuda":
        with torch.device("cpu"):  # whatever default the program has set
            return build()
    # While torch.compile warms up a CUDA graph, the caller's allocations go to that graph's pool.
    result = untraced(build)
    torch.cuda.default_stream(device).synchronize()
    return result


def _evict() -> None:
    total = sum(entry.nbytes for entry in _entries.values())
    while len(_entries) > 1 and (total > MAX_BYTES or len(_entries) > MAX_ENTRIES):
        total -= _entries.pop(min(_entries, key=lambda key: _entries[key].last_use)).nbytes


def clear_plan_cache() -> None:
    """Frees the cached tile plans. They are built again when next needed."""
    with _lock:
        _entries.clear()
