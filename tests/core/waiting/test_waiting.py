"""Blocking, timeouts, fairness and signals."""

import concurrent.futures
import functools
import os
import signal
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
from core_support import (
    BOOKING_LIFE,
    blocked,
    forked,
    in_thread,
    running,
    state,
    stop_while_it_holds_the_lock,
    waiters,
)
from support import NUMBER, make_table, retry_if_stalled, wait_until

from shmreplay import DeadlineExceededError, Table, TableFinishedError
from shmreplay.rate_limiters import MinSize, SampleToInsertRatio

TABLES = [
    make_table("plain"),
    make_table("ten", rate_limiter=MinSize(10)),
    make_table("whole ratio", rate_limiter=SampleToInsertRatio(2, 5, 6)),
    make_table("fractional ratio", rate_limiter=SampleToInsertRatio(2.5, 5, 6)),
    make_table("thrice", max_times_sampled=3),
    Table.queue("queue", 10, signature=NUMBER),
    Table.stack("stack", 3, signature=NUMBER),
]


def reserve(table, timeout=None):
    with table.reserve(timeout=timeout) as item:
        item[...] = 1


READS = {
    "sample": lambda table, timeout=None: table.sample(1, timeout=timeout),
    "out": lambda table, timeout=None: table.sample(1, out=np.zeros(1, int), timeout=timeout),
    "borrow": lambda table, timeout=None: table.borrow(1, timeout=timeout),
    "batches": lambda table, timeout=None: next(table.batches(1, timeout=timeout)),
    "prefetch": lambda table, timeout=None: next(table.batches(1, prefetch=1, timeout=timeout)),
}
WRITES = {
    "insert": lambda table, timeout=None: table.insert(1, timeout=timeout),
    "extend": lambda table, timeout=None: table.extend([1], timeout=timeout),
    "reserve": reserve,
}


def full_queue(empty):
    queue = empty("queue")
    queue.extend(np.arange(10))
    return queue


@pytest.mark.parametrize("timeout", [0, 0.02])
@pytest.mark.parametrize("call", READS)
def test_a_read_that_times_out_says_how_many_items_are_missing(empty, call, timeout):
    table = empty("ten")
    table.extend([1, 2, 3])
    before, began = state(table), time.monotonic()
    with pytest.raises(DeadlineExceededError, match=f"after {timeout} s.*'ten': 7 more items need"):
        READS[call](table, timeout)
    assert time.monotonic() - began >= timeout
    assert state(table) == before


@pytest.mark.parametrize("timeout", [0, 0.02])
@pytest.mark.parametrize("call", WRITES)
def test_a_write_that_times_out_says_how_many_samples_are_missing(empty, call, timeout):
    queue = full_queue(empty)
    before, began = state(queue), time.monotonic()
    with pytest.raises(DeadlineExceededError, match="'queue': 1 more sample needed"):
        WRITES[call](queue, timeout)
    assert time.monotonic() - began >= timeout
    assert state(queue) == before


@pytest.mark.parametrize("call", READS)
def test_a_blocked_read_goes_on_when_its_item_comes(empty, call):
    table = empty("queue")
    reading = blocked(table, READS[call], table)
    assert wait_until(lambda: waiters(table)) == [(os.getpid(), "sample", 1, "1 more item needed")]
    table.insert(7)
    reading.result(30)
    assert table.info.num_consumed == 1


@pytest.mark.parametrize("call", WRITES)
def test_a_blocked_write_goes_on_when_there_is_room(empty, call):
    queue = full_queue(empty)
    writing = blocked(queue, WRITES[call], queue)
    queue.sample(1)
    writing.result(30)
    assert queue.sample(10).data.tolist() == [*range(1, 10), 1]


def test_a_blocked_process_sleeps(empty):
    table = empty("queue")
    with forked(table.sample, 1) as child:
        wait_until(lambda: waiters(table))
        process = psutil.Process(child.pid)
        began = time.monotonic()
        before = sum(process.cpu_times()[:2]), process.num_ctx_switches().voluntary
        time.sleep(0.3)
        assert sum(process.cpu_times()[:2]) - before[0] < 0.05
        assert process.num_ctx_switches().voluntary - before[1] < 30 * (time.monotonic() - began)


def test_a_sample_takes_the_whole_batch_or_nothing(empty):
    queue = empty("queue")
    queue.extend([0, 1, 2])
    with pytest.raises(DeadlineExceededError, match="2 more items needed"):
        queue.sample(5, timeout=0.01)
    assert queue.sample(3, timeout=0).data.tolist() == [0, 1, 2]


def test_an_extend_that_times_out_gives_the_keys_that_went_in(empty):
    queue = empty("queue")
    with pytest.raises(DeadlineExceededError) as caught:
        queue.extend(np.arange(25), timeout=0.01)
    assert caught.value.keys.tolist() == queue.keys().tolist()
    assert queue.get(caught.value.keys).data.tolist() == list(range(10))


def test_an_extend_larger_than_a_queue_flows_through_it(empty):
    queue = empty("queue")
    writing = in_thread(queue.extend, np.arange(1_000))
    batches = [queue.sample(10) for _ in range(100)]
    assert np.concatenate([batch.data for batch in batches]).tolist() == list(range(1_000))
    assert (np.concatenate([batch.info.key for batch in batches]) == writing.result(30)).all()


def test_a_writer_to_a_queue_with_no_reader_keeps_no_backlog(empty):
    queue = full_queue(empty)
    items = np.arange(100_000)
    before = psutil.Process().memory_info().rss
    for _ in range(500):  # 400 MB, if it were kept
        with pytest.raises(DeadlineExceededError):
            queue.extend(items, timeout=0)
    assert psutil.Process().memory_info().rss - before < 40e6
    assert queue.sample(10).data.tolist() == list(range(10))
    assert len(queue) == 0


@pytest.mark.parametrize(
    ("name", "largest"), [("whole ratio", 11), ("fractional ratio", 9), ("queue", 10)]
)
def test_a_batch_that_could_deadlock_is_refused_and_the_largest_never_does(empty, name, largest):
    table = empty(name)
    with pytest.raises(ValueError, match=f"largest batch .* is {largest};"):
        table.sample(largest + 1)
    writing = in_thread(table.extend, np.arange(10_000))
    for _ in range(100):
        table.sample(largest, timeout=30)
    table.finish()
    assert isinstance(writing.exception(30), TableFinishedError)


def test_a_batch_waits_until_every_possible_draw_would_complete_it(empty):
    table = empty("thrice")
    table.extend([0, 1])
    reading = blocked(table, table.sample, 7)
    assert table.info.num_sampled == 0
    table.insert(2)
    assert np.bincount(reading.result(30).data).max() == 3


def test_a_stack_gives_the_newest_first_and_blocks_when_full(empty):
    stack = empty("stack")
    stack.extend([0, 1, 2])
    writing = blocked(stack, stack.insert, 3)
    assert stack.sample(1).data == 2
    writing.result(30)
    assert stack.sample(3).data.tolist() == [3, 1, 0]


@pytest.mark.parametrize(("name", "size"), [("queue", 10), ("stack", 3)])
def test_deleting_an_unsampled_item_makes_room_for_a_blocked_writer(empty, name, size):
    table = empty(name)
    keys = table.extend(np.arange(size))
    writing = blocked(table, table.insert, 99)
    table.delete(keys[1])
    writing.result(30)
    assert 99 in table.sample(size, timeout=0).data


@pytest.mark.parametrize("prefetch", [0, 1])
def test_small_batches_do_not_starve_an_older_large_one(empty, prefetch):
    def attempt():
        queue = empty("queue")
        large = blocked(queue, lambda: next(queue.batches(8, prefetch=prefetch)))
        small = [blocked(queue, queue.sample, 1) for _ in range(2)]
        try:
            for number in range(7):
                queue.insert(number)
                with pytest.raises(DeadlineExceededError, match="older waiters have first claim"):
                    queue.sample(1, timeout=0.01)
            queue.insert(7)
            wait_until(lambda: large.done() or any(waiter.done() for waiter in small))
            assert large.result(0).data.tolist() == list(range(8))
            queue.extend([8, 9])
            assert sorted(waiter.result(30).data[0] for waiter in small) == [8, 9]
        finally:
            queue.finish()  # which leaves no waiter to the next attempt
            concurrent.futures.wait([large, *small], 30)

    retry_if_stalled(attempt, BOOKING_LIFE)


def test_more_waiters_than_there_are_semaphores_are_all_served(empty):
    queue = empty("queue")
    readers = [blocked(queue, queue.sample, 1) for _ in range(20)]
    queue.extend(np.arange(20))
    assert sorted(reader.result(30).data[0] for reader in readers) == list(range(20))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_the_claim_of_a_killed_or_stopped_waiter_lapses(empty, fate):
    queue = empty("queue")
    with forked(queue.sample, 8) as child:
        wait_until(lambda: waiters(queue))
        os.kill(child.pid, fate)
        wait_until(lambda: psutil.Process(child.pid).status() in ("stopped", "zombie"))
        if queue._attached().core.lock_holder():  # it was renewing its claim
            child.kill()
        queue.insert(7)
        assert queue.sample(1, timeout=30).data == 7


@pytest.fixture
def signal_soon():
    """`signal_soon(table, handler)` has the handler run once this thread waits on the table."""
    previous = signal.getsignal(signal.SIGUSR1)

    def arrange(table, handler):
        signal.signal(signal.SIGUSR1, handler)
        send = functools.partial(signal.pthread_kill, threading.get_ident(), signal.SIGUSR1)
        in_thread(lambda: wait_until(lambda: waiters(table)) and send())

    yield arrange
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("call", READS | WRITES)
def test_what_a_signal_handler_raises_ends_any_wait(empty, signal_soon, call, error):
    queue = full_queue(empty) if call in WRITES else empty("queue")
    before = state(queue)

    def handler(*_):
        raise error

    signal_soon(queue, handler)
    with pytest.raises(error):
        (READS | WRITES)[call](queue)
    assert state(queue) == before
    wait_until(lambda: not waiters(queue))


def test_a_signal_handler_may_use_the_table_and_the_wait_goes_on(empty, signal_soon):
    queue = empty("queue")
    signal_soon(queue, lambda *_: queue.insert(7))
    assert queue.sample(1, timeout=30).data == 7


def test_an_interrupted_extend_gives_the_keys_that_went_in(empty, signal_soon):
    queue = empty("queue")
    signal_soon(queue, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as caught:
        queue.extend(np.arange(25))
    assert caught.value.keys.tolist() == queue.keys().tolist()


def test_ctrl_c_ends_a_program_whose_threads_all_wait(empty, shared_server):
    queue = empty("queue")
    program = """
        import signal, sys, threading, shmreplay
        signal.signal(signal.SIGINT, signal.default_int_handler)
        queue = shmreplay.attach(sys.argv[1])
        threading.Thread(target=queue.sample, args=(1,), daemon=True).start()
        batches = queue.batches(1, prefetch=1)
        queue.sample(1)
    """
    with running(program, f"{shared_server.name}/queue", stderr=subprocess.PIPE) as process:
        wait_until(lambda: len(waiters(queue)) == 3)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1].endswith("\nKeyboardInterrupt\n")
        assert process.returncode == -signal.SIGINT


def update_for_ever(table, keys):
    while True:
        table.update_priorities(keys, np.ones(len(keys)))


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
def test_a_stopped_lock_holder_is_named_and_stops_no_status_call(empty, fate):
    table = empty("plain")
    keys = table.extend(np.arange(100))
    views = table.borrow(2)
    with forked(update_for_ever, table, np.tile(keys, 100)) as holder:
        stop_while_it_holds_the_lock(table, holder)
        patient = in_thread(table.insert, 100)
        began = time.monotonic()
        calls = [*(READS | WRITES).values(), lambda table, timeout: table.keys(timeout=timeout)]
        for hasty in [in_thread(call, table, 0) for call in calls]:
            with pytest.raises(DeadlineExceededError, match=f"process {holder.pid} holds"):
                hasty.result(30)
        assert time.monotonic() - began >= 1
        del views
        assert len(table) == table.info.current_size == 100
        assert not patient.done()
        os.kill(holder.pid, fate)
        assert table.get([patient.result(30)]).data == 100


def test_finish_refuses_inserts_and_samples_that_could_never_be_served(empty):
    queue = empty("queue")
    queue.extend([0, 1, 2])
    reading = blocked(queue, queue.sample, 4)
    queue.finish()
    assert isinstance(reading.exception(30), TableFinishedError)
    for call in WRITES.values():
        with pytest.raises(TableFinishedError, match=r"reset\(\) reopens it"):
            call(queue)
    assert queue.sample(2).data.tolist() == [0, 1]
    with pytest.raises(TableFinishedError, match="1 sample left"):
        queue.sample(2)
    assert queue.info.finished


@pytest.mark.parametrize("call", WRITES)
def test_finish_releases_a_blocked_writer(empty, call):
    queue = full_queue(empty)
    writing = blocked(queue, WRITES[call], queue)
    queue.finish()
    assert isinstance(writing.exception(30), TableFinishedError)


def test_reset_reopens_a_table_and_never_reuses_a_key(empty):
    queue = empty("queue")
    pristine = queue.info
    old = queue.extend(np.arange(10))
    queue.sample(3)
    queue.finish()
    queue.reset()
    assert queue.info == pristine
    assert set(queue.extend(np.arange(10), timeout=0)).isdisjoint(old)
    assert queue.delete(old) == 0


def test_a_blocked_insert_lands_in_the_table_that_reset_emptied(empty):
    queue = full_queue(empty)
    writing = blocked(queue, queue.insert, 99)
    queue.reset()
    assert [writing.result(30)] == queue.keys().tolist()
