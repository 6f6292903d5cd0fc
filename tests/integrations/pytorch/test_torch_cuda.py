"""Batches on a CUDA device. `torch.cuda._sleep` holds a stream back, so that a race would show."""

import gc
import threading

import numpy as np
import pytest
from support import make_table, run_python

torch = pytest.importorskip("torch")

from torch.utils.data import DataLoader  # noqa: E402

from shmreplay import DeadlineExceededError, Spec, Table, Windows, mix  # noqa: E402
from shmreplay.integrations.torch import ReplayDataset, uploads  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

ITEMS, WIDTH, BATCH = 256, 1 << 14, 8
SLOW = 20_000_000  # cycles: about 10 ms


@pytest.fixture
def drained(serve):
    """A finished queue in which item n is n all through."""
    queue = serve(Table.queue("queue", ITEMS, signature=Spec((WIDTH,), "int32"))).attach("queue")
    queue.extend(np.arange(ITEMS, dtype="int32").repeat(WIDTH).reshape(ITEMS, WIDTH))
    queue.finish()
    return queue


def check_sums(sums):
    assert torch.cat(sums).tolist() == [WIDTH * number for number in range(ITEMS)]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_slow_copy_is_waited_for_and_its_buffer_is_not_overwritten(
    drained, monkeypatch, prefetch
):
    upload, sources = uploads.Uploads._upload, set()

    def slow_upload(self, batch):
        assert batch.data.is_pinned()
        sources.add(batch.data.data_ptr())
        torch.cuda._sleep(SLOW)
        return upload(self, batch)

    monkeypatch.setattr(uploads.Uploads, "_upload", slow_upload)
    dataset = ReplayDataset(drained, BATCH, device="cuda", prefetch=prefetch)
    check_sums([batch.data.sum(1) for batch in dataset])
    assert len(sources) == 2


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_slow_learner_s_batch_is_not_reused_under_it(drained, own_stream):
    sums = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in ReplayDataset(drained, BATCH, device="cuda"):
            torch.cuda._sleep(SLOW)
            sums.append(batch.data.sum(1))
        check_sums(sums)


def test_a_batch_s_memory_is_freed_without_the_garbage_collector(drained):
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        held = [torch.cuda.memory_allocated() for _ in ReplayDataset(drained, BATCH, device="cuda")]
    finally:
        gc.enable()
    assert max(held) - before <= 5 * BATCH * WIDTH * 4


def test_pieces_timeouts_and_a_short_last_batch_keep_a_queue_s_order(serve):
    queue = serve(Table.queue("queue", 8, signature="infer")).attach("queue")
    batches = iter(ReplayDataset(queue, 6, device="cuda:0", timeout=0.01))
    queue.extend(np.arange(2))
    with pytest.raises(DeadlineExceededError):
        next(batches)
    producer = threading.Thread(target=lambda: (queue.extend(np.arange(2, 1000)), queue.finish()))
    producer.start()
    seen = []
    while len(seen) < 1000:
        try:
            seen += next(batches).data.tolist()
        except DeadlineExceededError:
            continue
    producer.join()
    assert seen == list(range(1000))


def test_every_kind_of_leaf_arrives(serve):
    mixed = {"tokens": Spec((None,), "int64"), "text": Spec((), str)}
    server = serve(
        make_table("mixed", mixed),
        make_table("windows", Spec((), "bfloat16"), items=Windows(3, pad=True)),
    )
    server.attach("mixed").insert({"tokens": [4, 5], "text": "hi"})
    with server.attach("windows").stream() as stream:
        stream.extend(torch.tensor([1.5, -2.25], dtype=torch.bfloat16))

    def first(name, **options):
        return next(iter(ReplayDataset(server.attach(name), 1, device="cuda", **options)))

    info, (steps, mask) = first("windows")
    assert (steps.tolist(), mask.tolist()) == ([[1.5, -2.25, 0]], [[True, True, False]])
    assert (steps.dtype, steps.is_cuda, info.key.is_cuda) == (torch.bfloat16, True, False)
    data = first("mixed").data
    assert (data["tokens"][0].is_cuda, data["tokens"][0].tolist()) == (True, [4, 5])
    assert data["text"].tolist() == ["hi"]
    padded = first("mixed", fill=0).data["tokens"]
    assert (padded.mask.is_cuda, padded.steps.tolist()) == (True, [[4, 5]])


def test_a_mix_arrives(drained):
    dataset = ReplayDataset(mix({drained: 1}), BATCH, device="cuda")
    check_sums([batch.data.sum(1) for batch in dataset])


def test_a_loader_can_pin_the_batches_itself(drained):
    loader = DataLoader(ReplayDataset(drained, BATCH), None, num_workers=1, pin_memory=True)
    batches = [batch.data for batch in loader]
    assert all(batch.is_pinned() for batch in batches)
    check_sums([batch.sum(1) for batch in batches])


def test_a_program_may_end_while_it_prefetches(serve):
    server = serve(make_table(signature=Spec((WIDTH,), "int32")))
    server.attach("replay").insert(np.zeros(WIDTH, "int32"))
    script = """
        from shmreplay.integrations.torch import ReplayDataset

        batches = iter(ReplayDataset("replay", 1, device="cuda", prefetch=1_000_000))
        next(batches)
    """
    assert run_python(script).stderr == ""


def test_a_collector_s_weights_reach_its_workers_on_the_cpu(open_table):
    gymnasium = pytest.importorskip("gymnasium")
    from shmreplay.integrations.gymnasium import Collector

    class Policy:
        def load_state_dict(self, weights):
            assert not torch.cuda.is_initialized()
            self.action = weights["action"]

        def __call__(self, observation):
            return self.action.cuda()

    replay = open_table(signature="infer")
    options = {"weights": {"action": torch.tensor(1).cuda()}, "lockstep": True}
    with Collector(replay, lambda: gymnasium.make("CartPole-v1"), Policy, **options) as collector:
        collector.collect(3)
    assert replay.get(replay.keys()).data["action"].tolist() == [1] * 3
