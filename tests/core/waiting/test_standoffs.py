"""Calls that could wait for each other go on, or say why they cannot."""

import asyncio
import contextlib
import logging

import numpy as np
import pytest
from core_support import blocked, in_thread, waiters
from support import NUMBER, make_table, wait_until

from shmreplay import DeadlineExceededError, Spec, Table, TableFinishedError, Windows, selectors
from shmreplay.rate_limiters import MinSize, Queue, RateLimiter, SampleToInsertRatio

TABLES = [
    Table.queue("windows", 64, signature=NUMBER, items=Windows(4, 4)),
    make_table(
        "ratio", max_size=999, rate_limiter=SampleToInsertRatio(1, 100, 10), items=Windows(1)
    ),
    make_table(
        "wide", max_size=999, rate_limiter=SampleToInsertRatio(1, 100, 40), items=Windows(1)
    ),
    make_table(
        "epochs",
        max_size=64,
        sampler=selectors.WithoutReplacement(),
        rate_limiter=MinSize(64),
        max_times_sampled=4,
    ),
    Table.queue("queue", 4, signature=NUMBER),
    Table.stack("stack", 4, signature=NUMBER),
    Table.queue("variable", 4, signature=Spec((None,), "int64")),
    Table.queue("untyped", 4),
    Table.queue("inferred", 4, signature="infer"),
    make_table("narrow", rate_limiter=RateLimiter(1, 1, min_diff=0, max_diff=0)),
]


@pytest.fixture(scope="module")
def storage():
    return None  # waiting is the same on each


def write_until_finished(table, timeout):
    """Step t of environment e is 24 t + e."""
    stream, step = table.stream(24), np.arange(24)
    with contextlib.suppress(TableFinishedError):
        while True:
            with contextlib.suppress(DeadlineExceededError):
                stream.append(step, timeout=timeout)
                step += 24


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("timeout", [None, 0.5, 0])
def test_batches_flow_beside_writes_that_do_not_divide_the_queue(empty, timeout, prefetch):
    table = empty("windows")
    writing = in_thread(write_until_finished, table, timeout)
    batches = table.batches(64, prefetch=prefetch, timeout=30)
    try:
        windows = np.concatenate([next(batches).data for _ in range(3)])
    finally:
        table.finish()
        batches.close()
    writing.result(30)
    steps = np.arange(32 * 24).reshape(8, 4, 24)
    assert windows.tolist() == steps.transpose(0, 2, 1).reshape(-1, 4).tolist()


def test_a_whole_batch_that_a_timed_write_can_never_fill_is_refused(empty):
    table = empty("windows")
    writing = in_thread(write_until_finished, table, 0.01)
    try:
        with pytest.raises(ValueError, match=r"largest batch now is 48; use batches\(\)"):
            table.sample(64, timeout=30)
        assert len(table.sample(48, timeout=0).data) == 48
    finally:
        table.finish()
    writing.result(30)


@pytest.mark.parametrize("timeout", [0, 30])
def test_a_timed_write_larger_than_the_limiters_window_is_refused_at_once(empty, timeout):
    table = empty("ratio")
    stream = table.stream(64)
    stream.append(np.arange(64), timeout=timeout)
    with pytest.raises(ValueError, match=r"completes 64 items.* at most 46 at once.*timeout=None"):
        stream.append(np.arange(64), timeout=timeout)
    assert len(table) == 64
    writing = in_thread(stream.append, np.arange(64))
    next(table.batches(18, timeout=30))
    assert len(writing.result(30)) == 64


def test_timed_writes_that_fit_the_window_take_a_table_to_its_minimum_and_on(empty):
    table = empty("wide")
    stream = table.stream(64)
    stream.append(np.arange(64), timeout=0)
    for _ in range(5):
        stream.append(np.arange(64), timeout=0)
        table.sample(64, timeout=0)
    assert len(table) == 6 * 64


@pytest.mark.parametrize("batch_size", [1, 4, 5, 64, 193])
def test_batches_give_all_that_single_draws_would(empty, batch_size):
    table = empty("epochs")
    table.extend(np.arange(64))
    drawn = []
    with pytest.raises(DeadlineExceededError):
        for batch in table.batches(batch_size, timeout=0):
            drawn += batch.data.tolist()
    # Three epochs, and the draw that takes the table below its minimum size.
    assert table.info.num_sampled == 3 * 64 + 1
    assert len(drawn) == 193 - 193 % batch_size


@pytest.mark.parametrize("reservations", [1, 3])
@pytest.mark.parametrize("name", ["queue", "stack"])
def test_a_load_beside_open_reservations_leaves_a_queue_its_size(
    empty, tmp_path, name, reservations
):
    table = empty(name)
    table.extend(np.arange(4))
    table.save(tmp_path)
    table.reset()
    with contextlib.ExitStack() as rows:
        for _ in range(reservations):
            rows.enter_context(table.reserve())[...] = 9
        table.load(tmp_path)
    assert (len(table), table.info.num_evicted) == (4, reservations)
    table.save(tmp_path)
    for _ in range(2):  # the refund is saved too
        table.sample(4, timeout=0)
        table.extend(np.arange(4), timeout=0)
        with pytest.raises(DeadlineExceededError):
            table.insert(5, timeout=0)
        table.load(tmp_path)


def reserve(table):
    with table.reserve():
        pass


READS = {
    "sample": lambda table: table.sample(1),
    "out": lambda table: table.sample(1, out=np.zeros(1, int)),
    "borrow": lambda table: table.borrow(1),
}
WRITES = {
    "insert": lambda table: table.insert(np.array([9]) if table._table == "variable" else 9),
    "extend": lambda table: table.extend([[9]] if table._table == "variable" else [9]),
    "reserve": reserve,
}
OTHERS = ("variable", "untyped", "inferred")


@pytest.mark.parametrize(
    ("name", "call"),
    [("queue", call) for call in READS | WRITES]
    + [(name, call) for name in OTHERS for call in ("sample", "borrow", "insert", "extend")],
)
def test_close_wakes_the_handles_own_blocked_calls_and_no_others(empty, name, call):
    closing, other = empty(name), empty(name)
    for _ in range(4 if call in WRITES else 0):
        WRITES["insert"](closing)
    make, release = (READS | WRITES)[call], READS["sample"] if call in WRITES else WRITES["insert"]
    woken = blocked(other, make, closing)
    spared = blocked(other, make, other)
    closing.close()
    with pytest.raises(ValueError, match="is closed"):
        woken.result(30)
    assert len(wait_until(lambda: waiters(other))) == 1
    release(other)
    spared.result(30)
    assert len(other) == (4 if call in WRITES else 0)


def test_a_cancelled_task_whose_handle_is_closed_takes_no_item(empty):
    queue = empty("queue")

    async def cancel():
        with empty("queue") as own:
            task = asyncio.create_task(asyncio.to_thread(own.sample, 1, timeout=30))
            await asyncio.to_thread(wait_until, lambda: waiters(queue))
            task.cancel()
        queue.insert(7)

    for _ in range(10):
        asyncio.run(cancel())
        assert queue.sample(1, timeout=0).data == 7


def test_the_iterators_and_streams_of_a_closed_handle_live_on(empty):
    table = empty("windows")
    with empty("windows") as closing:
        stream, batches = closing.stream(), closing.batches(1)
        reading = blocked(table, next, batches)
    stream.extend(np.arange(4))
    assert reading.result(30).data.tolist() == [[0, 1, 2, 3]]


def test_a_limiter_that_blocks_both_sides_says_so_and_a_delete_frees_it(empty):
    table = empty("narrow")
    key = table.insert(1)
    table.sample(1)
    reason = "too narrow for either an insert or a sample"
    for call in (table.insert, table.sample, lambda n, timeout: next(table.batches(n, timeout=0))):
        with pytest.raises(DeadlineExceededError, match=reason):
            call(1, timeout=0)
    writing, reading = blocked(table, table.insert, 2), blocked(table, table.sample, 1)
    wait_until(lambda: [reason in missing for *_, missing in waiters(table)] == [True, True])
    table.delete(key)
    assert reading.result(30).info.key == writing.result(30)


@pytest.mark.parametrize(
    ("make", "warns"),
    [
        (lambda: RateLimiter(1, 1, 0, 0), True),
        (lambda: RateLimiter(4, 1, 0, 3), True),
        (lambda: RateLimiter(1, 1, 0.5, 1.75), True),
        (lambda: RateLimiter(0.5, 1, 0, 0.75), True),
        (lambda: RateLimiter(4, 1, 0, 4), False),
        (lambda: RateLimiter(0.5, 1, 0, 1.5), False),
        (lambda: SampleToInsertRatio(0.3, 10, 1), False),
        (lambda: Queue(1), False),
        (lambda: MinSize(1), False),
    ],
)
def test_a_limiter_that_can_block_both_sides_is_warned_of(caplog, make, warns):
    with caplog.at_level(logging.WARNING):
        make()
    assert ("block each other" in caplog.text) == warns
