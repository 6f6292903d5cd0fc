"""The upload path on a stand-in for two GPUs, which notes where CUDA would make a context."""

import contextlib
import threading
from unittest import mock

import numpy as np
import pytest
from support import NUMBER, wait_until

torch = pytest.importorskip("torch")

from shmreplay import Spec, Table  # noqa: E402
from shmreplay.integrations.torch import ReplayDataset  # noqa: E402


@pytest.fixture
def contexts(monkeypatch):
    """The GPUs in use. Pinning and a change of stream use the thread's own, which begins as 0."""
    used, thread, empty = set(), threading.local(), torch.empty

    def use_current():
        used.add(getattr(thread, "index", 0))

    @contextlib.contextmanager
    def device(wanted):
        before, thread.index = getattr(thread, "index", 0), wanted.index
        try:
            yield
        finally:
            thread.index = before

    def stream(own):
        use_current()
        return device(own.device)

    def pinned(*shape, pin_memory=False, **options):
        if pin_memory:
            use_current()
        return empty(*shape, **options)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "stream", stream)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: mock.Mock(device=device))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: mock.Mock())
    monkeypatch.setattr(torch, "empty", pinned)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: use_current() or self)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device, non_blocking: self.clone())
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: None)
    return used


@pytest.fixture
def queue(serve):
    handle = serve(Table.queue("queue", 20, signature=NUMBER)).attach("queue")
    handle.extend(np.arange(10))
    return handle


@pytest.mark.parametrize("prefetch", [0, 2])
def test_only_the_dataset_s_own_gpu_is_used(queue, contexts, prefetch):
    queue.finish()
    batches = ReplayDataset(queue, 4, device="cuda:1", prefetch=prefetch)
    assert [batch.data.tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert contexts == {1}


def test_what_would_fail_after_a_draw_is_refused_before_it(serve, contexts):
    queue = serve(Table.queue("runs", 5, signature=Spec((None,), "uint8"))).attach("runs")
    for options, error, message in [
        ({"device": "cuda:2"}, ValueError, "finds 2 CUDA"),
        ({"device": "xla"}, RuntimeError, "(?i)xla"),
        ({"fill": -100}, ValueError, "-100"),
        ({"drop_last": "no"}, TypeError, "drop_last must be True or False"),
    ]:
        with pytest.raises(error, match=message):
            ReplayDataset(queue, 2, **options)
    with pytest.raises(AttributeError, match="would have no effect"):
        ReplayDataset(queue, 2).batch_size = 4


def test_uploads_never_wait_for_their_consumer_s_own_claim(queue, contexts):
    queue.finish()
    with queue.claim(8):
        batches = ReplayDataset(queue, 1, device="cuda:0", timeout=30)
        assert [batch.data.tolist() for batch in batches] == [[8], [9]]


def test_uploads_that_were_never_used_go_back_to_their_queue(queue, contexts):
    for batch in ReplayDataset(queue, 2, device="cuda:0", timeout=30):
        assert batch.data.tolist() == [0, 1]
        wait_until(lambda: queue.info.current_claimed == 4)
        break
    assert queue.sample(8, timeout=0).data.tolist() == list(range(2, 10))
