"""Batches as tensors, on the CPU."""

import gc
import threading

import numpy as np
import pytest
from support import make_table, wait_until

torch = pytest.importorskip("torch")

from torch.utils.data import DataLoader  # noqa: E402

from shmreplay import DeadlineExceededError, Episodes, Padded, Spec, Table, Windows, mix  # noqa: E402
from shmreplay.integrations.torch import ReplayDataset, to_tensors  # noqa: E402

NUMBER = Spec((), "int64")
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def test_tensors_share_the_batch_s_memory_and_its_info_still_works(open_table):
    replay = open_table(signature={"obs": (Spec((2, 3), "uint8"), Spec((), bool))})
    replay.insert({"obs": (np.full((2, 3), 9), True)})
    batch = replay.sample(4)
    info, data = to_tensors(batch)
    assert [t.data_ptr() for t in data["obs"]] == [a.ctypes.data for a in batch.data["obs"]]
    assert [tensor.dtype for tensor in data["obs"]] == [torch.uint8, torch.bool]
    assert replay.update_priorities(info.key, torch.ones(4, requires_grad=True)) > 0
    assert info.importance_weights(0.5).tolist() == [1] * 4


def test_converting_leaves_no_cycle_that_would_hold_a_device_s_memory():
    to_tensors(batch := {"x": np.ones(3)}, "meta")
    gc.collect()
    gc.disable()
    try:
        to_tensors(batch, "meta")
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_every_bfloat16_and_float8_bit_pattern_round_trips(open_table):
    item = {
        "half": torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16),
        "tiny": torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn),
        "one": torch.tensor(1.5, dtype=torch.bfloat16),
    }
    replay = open_table(signature="infer", max_size=2)
    replay.insert(item)
    for data in (next(iter(ReplayDataset(replay, 1))).data, to_tensors(replay.borrow(1))[0].data):
        for name, tensor in item.items():
            assert data[name].dtype == tensor.dtype
            assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (data[name], tensor)))


def test_writing_to_the_tensor_of_a_borrowed_view_leaves_the_table_alone(open_table):
    replay = open_table(signature=Spec((3,), "int64"))
    replay.insert([1, 2, 3])
    to_tensors(replay.borrow(1)[0]).data.zero_()
    assert replay.sample(1).data.tolist() == [[1, 2, 3]]


def test_ragged_leaves_are_lists_or_padded_and_text_stays_text(open_table):
    replay = open_table(signature={"tokens": Spec((None,), "int32"), "text": Spec((), str)})
    keys = replay.extend({"tokens": [[1], [2, 3]], "text": ["a", "bc"]})
    data = to_tensors(replay.get(keys)).data
    assert [tensor.tolist() for tensor in data["tokens"]] == [[1], [2, 3]]
    assert data["text"].tolist() == ["a", "bc"]
    tokens, mask = to_tensors(replay.get(keys), fill=-1).data["tokens"]
    assert torch.equal(tokens, torch.tensor([[1, -1], [2, 3]], dtype=torch.int32))
    assert torch.equal(mask, tokens > 0)


def test_each_leaf_takes_its_own_fill(serve):
    run = Spec((None,), "int32")
    member = {"tokens": run, "log_probs": Spec((None,), "float32")}
    signature = {"group": [member] * 2, "pair": (run, run), "prompt": run, "reward": NUMBER}
    server = serve(
        Table.queue("queue", 9, signature=signature),
        make_table("windows", {"run": run}, items=Windows(2, pad=True)),
    )
    queue, runs = server.attach("queue"), [[1], [2, 3]]
    members = [dict.fromkeys(member, runs)] * 2
    queue.extend({"group": members, "pair": (runs, runs), "prompt": runs, "reward": [4, 5]})
    for bad, message in [
        ({"promt": 0}, "fill names 'promt', and the item has the fields"),
        ({"pair": [0]}, "fill lists 1 values for field 'pair'"),
        ({"prompt": {"x": 0}}, "a nest for field 'prompt'"),
        ({"prompt": 0.5}, "which int32 cannot"),
    ]:
        with pytest.raises(ValueError, match=message):
            ReplayDataset(queue, 2, fill=bad)
    fill = {"group": {"tokens": -100, "log_probs": -np.inf}, "pair": (7, 8)}
    info, data = next(iter(ReplayDataset(queue, 2, fill=fill)))
    padded = [*data["group"][1].values(), *data["pair"]]
    assert [leaf.steps[0].tolist() for leaf in padded] == [[1, -100], [1, -np.inf], [1, 7], [1, 8]]
    assert [tensor.tolist() for tensor in data["prompt"]] == runs
    assert torch.is_tensor(data["reward"]) and torch.is_tensor(info.key)

    with server.attach("windows").stream() as stream:
        stream.append({"run": [1]})
    steps, mask = to_tensors(server.attach("windows").sample(1), fill={"run": -1}).data
    assert (steps["run"].steps.tolist(), mask.tolist()) == ([[[1], [-1]]], [[True, False]])


def test_a_dataset_takes_a_mix_whose_keys_from_a_loader_s_workers_work_in_the_parent(serve):
    server = serve(make_table("demos"), Table.queue("online", 9, signature=NUMBER))
    demos, online = server.attach("demos"), server.attach("online")
    key = demos.insert(-1)
    online.extend(np.arange(6))
    online.finish()
    both = mix({demos: 1, online: 1})
    loader = DataLoader(ReplayDataset(both, 4), None, num_workers=2, multiprocessing_context="fork")
    batches = list(loader)
    found = sorted(batch.data.tolist() for batch in batches)
    assert found == [[-1, -1, 0, 1], [-1, -1, 2, 3], [-1, -1, 4, 5]]
    assert both.source(batches[0].info.key).tolist() == [0, 0, 1, 1]
    assert both.update_priorities(batches[0].info.key, torch.full((4,), 5.0)) == 2
    assert demos.get([key]).info.priority == [5]


def test_sequences_and_unsigned_items_move_to_the_device_without_their_info(serve):
    server = serve(
        make_table("windows", items=Windows(3, pad=True)),
        make_table("episodes", items=Episodes()),
        make_table("unsigned", signature=None),
    )
    for name in ("windows", "episodes"):
        with server.attach(name).stream() as stream:
            stream.extend(np.array([5, 6]))
    server.attach("unsigned").insert({"x": np.ones(2), "name": "n"})

    def first(name):
        batch = next(iter(ReplayDataset(server.attach(name), 1, device="meta", prefetch=1)))
        assert batch.info.key.device.type == "cpu"
        return batch.data

    windows, (episode,), (item,) = map(first, ("windows", "episodes", "unsigned"))
    assert isinstance(windows, Padded)
    tensors = [*windows, episode, item["x"]]
    assert [(t.is_meta, *t.shape) for t in tensors] == [(True, 1, 3)] * 2 + [(True, 2)] * 2
    assert item["name"] == "n"


def test_a_timeout_loses_no_item_and_leaves_the_iterator_usable(serve):
    queue = serve(Table.queue("queue", 2, signature=NUMBER)).attach("queue")
    batches = iter(ReplayDataset(queue, 3, timeout=0))
    queue.extend([0, 1])
    with pytest.raises(DeadlineExceededError):
        next(batches)
    queue.insert(2)
    assert next(batches).data.tolist() == [0, 1, 2]


def test_loader_workers_draw_differently_from_each_other_and_in_each_epoch(open_table):
    replay = open_table()
    replay.extend(np.arange(100))
    dataset = ReplayDataset(replay, 16)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork")
    draws = [batch.data for _ in range(2) for _, batch in zip(range(6), loader, strict=False)]
    assert len({tuple(draw.tolist()) for draw in draws}) == 12


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.slow
def test_loader_workers_deliver_each_queued_item_once_and_end_at_finish(serve, start):
    signature = {"id": NUMBER, "half": Spec((), "bfloat16"), "run": Spec((None,), "int8")}
    queue = serve(Table.queue("queue", 16, signature=signature)).attach("queue")
    loader = DataLoader(
        ReplayDataset(queue, 7), batch_size=None, num_workers=2, multiprocessing_context=start
    )
    batches = iter(loader)

    def produce():
        for number in range(100):
            queue.insert({"id": number, "half": number, "run": [1] * number})
        queue.finish()

    (producer := threading.Thread(target=produce)).start()
    seen = []
    for _, data in batches:
        assert data["id"].tolist() == data["half"].tolist() == [len(run) for run in data["run"]]
        seen += data["id"].tolist()
    producer.join()
    assert sorted(seen) == list(range(100))


def test_a_loader_worker_refuses_a_device(open_table):
    dataset = ReplayDataset(open_table(), 1, device="meta")
    with pytest.raises(ValueError, match="pin_memory=True"):
        next(iter(DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")))


def test_a_prefetching_loop_that_is_left_loses_nothing_of_a_queue(serve):
    queue = serve(Table.queue("queue", 10, signature=NUMBER)).attach("queue")
    queue.extend(np.arange(10))
    for _ in ReplayDataset(queue, 2, prefetch=2):
        wait_until(lambda: queue.info.current_claimed == 4)
        break
    assert queue.sample(8, timeout=30).data.tolist() == list(range(2, 10))
