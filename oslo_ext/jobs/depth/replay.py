"""Replays a stream's repeated work as CUDA graphs. A depth frame takes hundreds of small kernels,
and launching them from Python takes longer than running them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ...ops.tables import captured_tables

Work = Callable[..., Tensor]

_EAGER_CALLS = 2  # a size that comes less often is not worth a capture
_REMEMBERED = 6  # graphs: one frame size needs up to four, and each holds its working memory

_lock = threading.Lock()


class _Graph:
    def __init__(self, work: Work, inputs: Sequence[Tensor]) -> None:
        self._graph, self._inputs = torch.cuda.CUDAGraph(), [one.clone() for one in inputs]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work(*self._inputs)  # plans and workspaces must exist before the capture
        with (
            captured_tables() as self._tables,
            torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"),
        ):
            self._output = work(*self._inputs)
        for table in self._tables.values():  # a replay may still be running when they are freed
            table.record_stream(torch.cuda.current_stream())

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        for captured, tensor in zip(self._inputs, inputs, strict=True):
            captured.copy_(tensor)
        self._graph.replay()
        return self._output.clone()


_recent: OrderedDict[Hashable, int | _Graph] = OrderedDict()  # calls so far, or the graph


def replayed(work: Work, *inputs: Tensor) -> Tensor:
    """`work(*inputs)`, with no gradient. `work` must be the same object each time, depend on
    nothing else that can change, and never wait for the GPU."""
    device = inputs[0].device
    if device.type != "cuda":
        return work(*inputs)
    # A graph's buffers are safe only in the order of one stream.
    stream = torch.cuda.current_stream(device).cuda_stream
    key = (work, device, stream, *((one.shape, one.dtype) for one in inputs))
    # Its buffers also outlive the caller's mode.
    with _lock, torch.cuda.device(device), torch.inference_mode(False), torch.no_grad():
        entry = _recent.pop(key, 0)
        if isinstance(entry, int):
            entry = entry + 1 if entry < _EAGER_CALLS else _Graph(work, inputs)
        _recent[key] = entry
        if len(_recent) > _REMEMBERED:
            _recent.popitem(last=False)
        return work(*inputs) if isinstance(entry, int) else entry(inputs)
