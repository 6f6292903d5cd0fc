"""After Ctrl-C at any place, iterators and Reverb's writers go on, from any thread."""

import concurrent.futures
import contextlib
import functools
import itertools
import sys
import threading

import numpy as np
import pytest
from interrupts import each_place, real_interrupts, runs_at
from support import NUMBER, audit, make_table, wait_until

import shmreplay as reverb
from shmreplay import DeadlineExceededError, Server, Table, TableFinishedError


@pytest.fixture(scope="module")
def shared_server():
    queues = [Table.queue("queue", 1000, signature=NUMBER), Table.queue("free", 1000)]
    with Server([make_table(), Table.queue("short", 2, signature=NUMBER), *queues]) as server:
        yield server


def in_another_thread(call):
    """A lock that this thread still held would not stop this thread, if it were reentrant."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(20)


def dataset(server, table, kind=reverb.TrajectoryDataset):
    return kind.from_table_signature(server.name, table, 1)


ITERATORS = {
    "plain": lambda server, table: server.attach(table).batches(4),
    "timed": lambda server, table: server.attach(table).batches(4, timeout=20),
    "prefetched": lambda server, table: server.attach(table).batches(4, prefetch=1),
    "trajectories": lambda server, table: iter(dataset(server, table)),
    "batched": lambda server, table: iter(dataset(server, table).batch(4)),
    "chained": lambda server, table: iter(
        dataset(server, table, reverb.TimestepDataset).take(10**9).map(lambda s: s).batch(4)
    ),
}


@pytest.mark.parametrize("kind", ITERATORS)
def test_an_iterator_goes_on_and_loses_at_most_the_batch_in_hand(shared_server, empty, kind):
    for interrupt in each_place():
        queue = empty("queue")
        queue.extend(np.arange(16))
        queue.finish()
        iterator = ITERATORS[kind](shared_server, "queue")
        found = [next(iterator)]
        interrupt(lambda: found.append(next(iterator)))  # noqa: B023
        found += in_another_thread(lambda: list(iterator))  # noqa: B023
        numbers = np.hstack([sample.data for sample in found]).tolist()
        assert numbers == sorted(set(numbers))
        assert len(numbers) >= 12 and numbers[-1] == 15
    assert audit(queue) == []


def test_the_pieces_drawn_before_an_interrupted_call_are_kept(empty):
    lost = 0
    for interrupt in each_place():
        queue = empty("short")
        batches = queue.batches(4, timeout=0)
        queue.extend([0, 1])
        with pytest.raises(DeadlineExceededError):
            next(batches)
        queue.extend([2, 3])
        found = []
        interrupt(lambda: found.append(next(batches)))  # noqa: B023
        queue.finish()
        found += in_another_thread(lambda: list(batches))  # noqa: B023
        numbers = [batch.data.tolist() for batch in found]
        assert numbers in ([[0, 1, 2, 3]], [[0, 1]], [])
        lost += not numbers
    assert lost <= 1, "only as the whole batch is returned"


@pytest.mark.parametrize("kind", ITERATORS)
def test_real_signals_in_a_hot_loop_leave_the_iterator_usable(shared_server, empty, kind):
    empty("replay").insert(7)
    iterator = ITERATORS[kind](shared_server, "replay")
    with real_interrupts() as interrupt:
        for delay in np.random.default_rng(0).uniform(2e-5, 3e-4, 100):
            interrupt(iterator.__next__, delay)
            assert np.all(in_another_thread(iterator.__next__).data == 7)
    del iterator
    wait_until(lambda: "shmreplay prefetch" not in [one.name for one in threading.enumerate()])


def test_a_pattern_dataset_goes_on():
    pattern = reverb.structured.create_reference_step(0)[-1]
    config = reverb.structured.create_config(pattern, "unused")
    for interrupt in each_place():
        patterns = iter(reverb.PatternDataset(range(5), [config], True, lambda step: step == 1))
        found = [next(patterns)]
        interrupt(lambda: found.append(next(patterns)))  # noqa: B023
        assert [*found, *patterns] in ([0, 1, 2, 3, 4], [0, 2, 3, 4])


@pytest.mark.parametrize("ends_episode", [False, True])
def test_a_writer_has_all_of_a_step_or_none_of_it(shared_server, empty, ends_episode):
    for interrupt in each_place():
        table = empty("free")
        writer = shared_server.localhost_client().trajectory_writer(3)
        writer.append({"a": 0, "b": 0})
        writer.append({"a": 1})
        if ends_episode:
            interrupt(writer.end_episode)
        else:
            interrupt(lambda: writer.append({"a": 2, "b": 2, "c": 2}))  # noqa: B023
        writer.append({"a": 3, "b": 3, "c": 3})
        steps = [
            [None if step is None else int(step.numpy()) for step in writer.history[name]]
            for name in "abc"
        ]
        without = [[0, 1, 3], [0, None, 3], [None, None, 3]]
        whole = [[3]] * 3 if ends_episode else [[None, 1, 2, 3], *[[None, None, 2, 3]] * 2]
        assert steps in (without, whole)
        writer.create_item("free", 1.0, writer.history["b"][-1])
        assert table.sample(1).data == [3]


def write(writer, number):
    writer.append(number)
    writer.create_item("short", 1.0, writer.history[-1])


def read_all(queue, writer):
    """What a writer has queued, and then one more item."""

    def finish():
        write(writer, 9)
        writer.flush()

    reader = concurrent.futures.ThreadPoolExecutor(1)
    numbers = reader.submit(lambda: [int(batch.data[0]) for batch in queue.batches(1)])
    try:
        in_another_thread(finish)
    finally:
        queue.finish()
        reader.shutdown()
    return numbers.result()


@pytest.mark.parametrize("queued", [0, 1])
def test_a_backlog_neither_loses_nor_repeats_an_item(shared_server, empty, queued):
    for interrupt in each_place():
        queue = empty("short")
        writer = shared_server.localhost_client().trajectory_writer(1)
        before = list(range(2 + queued))
        for number in before:
            write(writer, number)
        writer.append(5)

        def create_and_flush(writer=writer):
            writer.create_item("short", 1.0, writer.history[-1])
            with contextlib.suppress(DeadlineExceededError):
                writer.flush(timeout_ms=0)

        interrupt(create_and_flush)
        assert read_all(queue, writer) in ([*before, 9], [*before, 5, 9])


def test_items_that_a_flush_retries_itself_go_in_once(shared_server, empty):
    for interrupt in each_place():
        queue = empty("short")
        writer = shared_server.localhost_client().trajectory_writer(1)
        for number in range(4):
            write(writer, number)
        queue.finish()
        with pytest.raises(TableFinishedError):
            writer.flush()
        queue.reset()
        interrupt(writer.flush)
        assert read_all(queue, writer) == [2, 3, 9]


def test_a_signal_handlers_flush_never_waits_for_the_call_that_it_interrupted(shared_server, empty):
    refusals = []

    def flush_in_handler():
        queue.sample(2)
        try:
            writer.flush(timeout_ms=20_000)
        except RuntimeError as error:
            refusals.append(str(error))

    for place in itertools.count():
        queue = empty("short")
        writer = shared_server.localhost_client().trajectory_writer(1)
        write(writer, 0)
        write(writer, 1)
        was_reached = runs_at(place, flush_in_handler, functools.partial(write, writer, 2))
        assert read_all(queue, writer) == ([2, 9] if was_reached else [0, 1, 2, 9])
        if not was_reached:
            break
    assert all("set a flag" in refusal for refusal in refusals)
    assert len(refusals) <= 2 < place


def test_polling_for_a_large_batch_costs_the_same_at_each_item(empty):
    queue = empty("short")
    batches = queue.batches(1000, timeout=0)

    def calls_for_one_more_pair():
        events = []
        queue.extend([0, 1])
        sys.setprofile(lambda *_: events.append(None))
        try:
            with contextlib.suppress(DeadlineExceededError):
                next(batches)
        finally:
            sys.setprofile(None)
        return len(events)

    calls = [calls_for_one_more_pair() for _ in range(499)]
    assert np.median(calls[-50:]) == np.median(calls[:50])
    queue.extend([0, 1])
    assert next(batches).data.tolist() == [0, 1] * 500
