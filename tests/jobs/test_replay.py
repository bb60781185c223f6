"""The depth job's CUDA graphs own their plans. Torch's streams and graphs are stood in for."""

import gc
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from oslo_ext import clear_plan_cache
from oslo_ext.jobs.depth.replay import _Graph
from oslo_ext.ops import tables


@pytest.fixture
def work(monkeypatch):
    """Reads one plan. `work.plan()` is that plan's table, or None once it is freed."""
    cuda = mock.MagicMock(**{"is_current_stream_capturing.return_value": False})

    @contextmanager
    def capture(*_, **__):
        with mock.patch.object(cuda, "is_current_stream_capturing", return_value=True):
            yield

    def build():
        table = torch.zeros(1)
        work.plan = weakref.ref(table)
        return table, [table]

    def work():
        return tables.cached("a plan", torch.device("cuda", 0), build) + 1

    cuda.graph = capture
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(tables, "built", lambda build, _: build())
    monkeypatch.setattr(tables, "current_stream", lambda _: 0)
    return work


def test_a_plan_lives_as_long_as_its_graph(work):
    graph = _Graph(work, [])
    clear_plan_cache()
    assert work.plan() is not None
    del graph
    gc.collect()
    assert work.plan() is None


def test_a_plan_in_a_users_own_graph_is_never_freed(work):
    work()
    with torch.cuda.graph():
        work()
    clear_plan_cache()
    gc.collect()
    assert work.plan() is not None
