"""`batches`, with and without a prefetching thread, and `out=`."""

import threading

import numpy as np
import pytest
from core_support import blocked, in_fork, in_thread, state, waiters
from support import NUMBER, make_table, wait_until

from shmreplay import DeadlineExceededError, ServerStoppedError, SignatureError, Spec, Table
from shmreplay.rate_limiters import MinSize, SampleToInsertRatio

SIGNATURE = {"x": Spec((3,), "float32"), "pair": (Spec((), "int64"), Spec((), "int64"))}
TABLES = [
    make_table("plain"),
    make_table("nested", SIGNATURE),
    make_table("narrow", SIGNATURE, rate_limiter=SampleToInsertRatio(1.5, 2, 1.5)),
    make_table("once", max_size=4, max_times_sampled=1),
    make_table("ten", rate_limiter=MinSize(10)),
    Table.queue("queue", 4, signature=NUMBER),
    Table.queue("long queue", 100, signature=NUMBER),
]


@pytest.fixture(params=[0, 2], ids=["plain", "prefetched"])
def prefetch(request):
    yield request.param
    wait_until(lambda: not any(t.name == "shmreplay prefetch" for t in threading.enumerate()))


def nested(ids):
    ids = np.array(ids)
    return {"x": np.repeat(ids[:, None], 3, axis=1).astype("float32"), "pair": (ids, -ids)}


def assert_holds(data, ids):
    np.testing.assert_equal(data, nested(ids))


def feed(table, items):
    table.extend(items)
    table.finish()


@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_larger_than_a_queue_drain_it_and_end(empty, prefetch, drop_last):
    queue = empty("queue")
    feeding = in_thread(feed, queue, np.arange(25))
    batches = queue.batches(10, prefetch=prefetch, drop_last=drop_last)
    expected = [list(range(10)), list(range(10, 20)), list(range(20, 25))]
    assert [batch.data.tolist() for batch in batches] == expected[: 3 - drop_last]
    assert list(batches) == []
    feeding.result(30)


def test_pieces_join_into_one_batch_under_the_narrowest_limiter(empty, prefetch):
    table = empty("narrow")
    feeding = in_thread(feed, table, nested(range(100)))
    batches = list(table.batches(32, prefetch=prefetch))
    feeding.result(30)
    assert [len(batch.info.key) for batch in batches] == [32, 32, 32, 32, 20]
    for info, data in batches:
        assert_holds(data, np.searchsorted(table.keys(), info.key))
        assert [field.shape for field in info] == [info.key.shape] * 5
        assert data["x"].flags.c_contiguous


def test_a_batch_can_be_larger_than_a_table_that_consumes_its_items(empty, prefetch):
    table = empty("once")
    batch = blocked(table, lambda: next(table.batches(6, prefetch=prefetch)))
    table.extend([0, 1, 2])
    wait_until(lambda: len(table) == 0)
    table.extend([3, 4, 5])
    assert sorted(batch.result(30).data) == list(range(6))


def test_a_finished_table_below_its_minimum_size_gives_no_batch(empty, prefetch):
    table = empty("ten")
    feed(table, [1, 2, 3])
    assert list(table.batches(2, prefetch=prefetch)) == []


def test_a_timeout_keeps_the_pieces_and_leaves_the_iterator_usable(empty, prefetch):
    queue = empty("queue")
    batches = queue.batches(6, prefetch=prefetch, timeout=0.02)
    queue.extend([0, 1, 2, 3])

    def attempt():
        try:
            return next(batches).data.tolist()
        except DeadlineExceededError as error:
            return str(error)

    wait_until(lambda: attempt().endswith("2 more items needed") and len(queue) == 0)
    queue.extend([4, 5, 6])
    wait_until(lambda: attempt() == [0, 1, 2, 3, 4, 5])


def test_no_array_is_yielded_twice(empty, prefetch):
    queue = empty("long queue")
    feed(queue, np.arange(100))
    batches = list(queue.batches(5, prefetch=prefetch))
    assert np.concatenate([batch.data for batch in batches]).tolist() == list(range(100))
    assert len(set(np.concatenate([batch.info.key for batch in batches]))) == 100


def test_threads_can_share_an_iterator(empty, prefetch):
    queue = empty("queue")
    batches = queue.batches(6, prefetch=prefetch)
    readers = [in_thread(list, batches) for _ in range(3)]
    feed(queue, np.arange(600))
    drawn = sorted(batch.data.tolist() for reader in readers for batch in reader.result(30))
    assert drawn == np.arange(600).reshape(-1, 6).tolist()


def test_only_what_was_asked_for_counts_as_sampled(empty, prefetch):
    table = empty("plain")
    table.insert(1)
    batches = table.batches(2, prefetch=prefetch)
    next(batches)
    wait_until(lambda: table.info.num_sampled == 2 * (1 + prefetch))
    batches.close()
    assert table.info.rate_limiter_info.sample_stats.completed == 2 * (1 + prefetch)
    assert list(batches) == []


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_an_iterator_that_has_ended_takes_no_more_items(empty, ending):
    queue = empty("queue")
    batches = queue.batches(1, prefetch=1)
    wait_until(lambda: waiters(queue))
    if ending == "closed":
        batches.close()
    del batches
    queue.insert(7)
    wait_until(lambda: not waiters(queue))
    assert len(queue) == 1


def test_closing_an_iterator_releases_a_thread_that_waits_on_it(empty, prefetch):
    queue = empty("queue")
    queue.extend([1, 2])
    batches = queue.batches(6, prefetch=prefetch)
    reading = in_thread(list, batches)
    wait_until(lambda: waiters(queue))
    batches.close()
    assert reading.result(30) == []


def test_a_forked_child_cannot_use_an_iterator_or_end_it(empty, prefetch):
    queue = empty("queue")
    batches = queue.batches(1, prefetch=prefetch)

    def child():
        with pytest.raises(RuntimeError, match="belongs to the process that made it"):
            next(batches)
        batches.close()

    in_fork(child)
    queue.insert(7)
    assert next(batches).data == 7


def test_an_iterator_outlives_its_handle_but_not_its_server(serve, prefetch):
    server = serve(Table.queue("queue", 4, signature=NUMBER))
    with server.attach("queue") as queue:
        queue.insert(7)
        batches = queue.batches(1, prefetch=prefetch)
    assert next(batches).data == 7
    server.stop()
    for _ in range(2):
        with pytest.raises(ServerStoppedError):
            next(batches)


def blank(count):
    return nested(np.full(count, -1))


def sliced_out():
    x, pairs = np.zeros((9, 6), "float32"), np.zeros((4, 2), "int64")
    return {"pair": (pairs[:, 0], pairs[::-1, 1]), "x": x[1::2, 3:]}


def leading_slices():
    large = blank(10)
    return {"x": large["x"][3:7], "pair": tuple(column[:4] for column in large["pair"])}


@pytest.mark.parametrize("make_out", [lambda: blank(4), leading_slices, sliced_out])
def test_out_is_filled_in_place(empty, make_out):
    table = empty("nested")
    unused = empty("nested")  # a handle's first call takes a slower path
    keys = table.extend(nested(range(100)))
    for handle in (table, unused):
        out = make_out()
        batch = handle.sample(4, out=out)
        assert batch.data is out
        assert_holds(out, np.searchsorted(keys, batch.info.key))


def test_filling_a_slice_leaves_the_rest_of_its_array_alone(empty):
    table = empty("plain")
    table.insert(7)
    array = np.zeros(8, "int64")
    table.sample(2, out=array[1:3])
    table.sample(2, out=array[4::2])
    assert array.tolist() == [0, 7, 7, 0, 7, 0, 7, 0]


def test_items_and_out_can_hold_tensors(empty):
    torch = pytest.importorskip("torch")
    table = empty("nested")
    x = torch.full((3,), 5.0, requires_grad=True)
    table.insert({"x": x, "pair": (torch.tensor(5), torch.tensor(-5))})
    pairs = torch.zeros(2, 2, dtype=torch.int64)
    out = {"x": torch.zeros(2, 3), "pair": (pairs[:, 0], pairs[:, 1])}
    table.sample(2, out=out)
    assert (out["x"].tolist(), pairs.tolist()) == ([[5] * 3] * 2, [[5, -5]] * 2)
    with pytest.raises(ValueError, match="negative view"):
        table.sample(2, out=out | {"x": torch.zeros(2, 3, dtype=torch.cfloat).conj().imag})


def read_only(array):
    array.setflags(write=False)
    return array


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros((5, 3), "float32")}, SignatureError, r"x.*shape \(4, 3\), not"),
        ({"x": np.zeros((4, 3))}, SignatureError, "x.*must be float32"),
        ({"x": np.zeros((4, 3), ">f4")}, SignatureError, "x.*must be float32"),
        ({"x": [[0.0] * 3] * 4}, TypeError, "x.*an array or a tensor, not list"),
        ({"x": read_only(np.zeros((4, 3), "float32"))}, ValueError, "x.*read-only"),
        ({"y": np.zeros(4)}, SignatureError, "out must be shaped like the data.*y"),
        ({"pair": (np.zeros(4, "int64"),)}, SignatureError, "out must be shaped like the data"),
        ({"pair": (np.zeros(4, "int64"),) * 2}, ValueError, "overlaps"),
    ],
)
def test_an_out_that_cannot_be_filled_raises_before_sampling(empty, change, error, message):
    table = empty("nested")
    table.extend(nested([1]))
    before = state(table)
    with pytest.raises(error, match=message):
        table.sample(4, out=blank(4) | change)
    assert state(table) == before
