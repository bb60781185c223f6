"""Lets a job or a network reuse the memory of large CPU signals.

The allocator hands such memory back to the system, which clears it again for the next signal. That
takes a narrow layer about a fifth of its time.
"""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

SMALLEST_BYTES = 4 << 20
_MOST_SLACK = 8  # a block serves signals down to this fraction of its size


@dataclass
class _Block:
    memory: Tensor
    loan: "weakref.ref[np.ndarray]"  # dies with the last tensor that shares the memory


class _Pool(threading.local):
    blocks: list[_Block] | None = None


pool = _Pool()


@contextmanager
def recycled_signals() -> Iterator[None]:
    """Inside, this thread's ops write to the memory of dead signals, which is freed on leaving
    the outermost such block."""
    outer = pool.blocks
    pool.blocks = [] if outer is None else outer
    try:
        yield
    finally:
        pool.blocks = outer


def recycled(like: Tensor, shape: tuple[int, ...]) -> torch.UntypedStorage | None:
    """Uninitialised memory for `like`'s dtype, or None where torch should allocate it."""
    blocks = pool.blocks
    if blocks is None or not like.is_cpu or type(like) is not Tensor:
        return None
    size = math.prod(shape) * like.element_size()
    if size < SMALLEST_BYTES:
        return None
    fitting = [b for b in blocks if b.loan() is None and 1 <= len(b.memory) / size <= _MOST_SLACK]
    if fitting:
        taken = min(fitting, key=lambda block: len(block.memory))
        memory = taken.memory
        blocks[:] = [block for block in blocks if block is not taken]
    else:
        blocks[:] = [b for b in blocks if b.loan() is not None or len(b.memory) > size]
        memory = like.new_empty(size, dtype=torch.uint8)
    loan = memory[:size].numpy()
    blocks.append(_Block(memory, weakref.ref(loan)))
    return torch.from_numpy(loan).untyped_storage()
