"""Claims among threads and processes, and through a table's life. The model tests the rest."""

import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from core_support import BOOKING_LIFE, FORK, blocked, forked, in_fork, in_thread, state, waiters
from interrupts import each_place
from support import NUMBER, audit, make_table, retry_if_stalled, stop_child, usage, wait_until

from shmreplay import (
    DeadlineExceededError,
    Episodes,
    Server,
    ServerStoppedError,
    Spec,
    Table,
    TableFinishedError,
    Transitions,
    Windows,
    rate_limiters,
)

TABLES = [
    Table.queue("queue", 4, signature=NUMBER),
    Table.queue("long", 5000, signature=NUMBER),
    Table.queue("described", 4),
    Table.queue("ragged", 4, signature=Spec((None,), "int64")),
    Table.queue("objects", 4, signature=Spec((), object)),
    Table.queue("windows", 4, signature=NUMBER, items=Windows(2)),
    Table.queue("episodes", 4, signature=NUMBER, items=Episodes()),
    Table.queue(
        "transitions", 4, signature={"observation": NUMBER, "action": NUMBER}, items=Transitions()
    ),
    make_table("ring"),
    make_table("latest", max_size=4, max_times_sampled=1),
    make_table(
        "ratio", max_times_sampled=1, rate_limiter=rate_limiters.SampleToInsertRatio(1, 6, 2)
    ),
]


@pytest.fixture
def queue(empty):
    handle = empty("queue")
    handle.extend([1, 2, 3, 4])
    return handle


def claim_elsewhere(handle, count):
    return in_thread(handle.claim, count).result(30)


def holders(handle):
    clients = handle._attached().core.clients()
    return {pid: held["claiming"] for pid, _, held in clients if "claiming" in held}


def test_a_block_commits_and_an_exception_abandons(queue):
    with pytest.raises(KeyError), queue.claim(3) as claim:
        raise KeyError
    assert (claim.commit(), len(queue), queue.info.num_sampled) == (0, 4, 0)
    with queue.claim(4) as claim:
        assert (claim.data.tolist(), claim.deliveries.tolist()) == ([1, 2, 3, 4], [2, 2, 2, 1])
        queue.delete(claim.info.key[:1])
        assert holders(queue) == {os.getpid(): 3}
    info = queue.info
    assert (len(queue), info.num_sampled, info.num_consumed, info.num_abandoned) == (0, 3, 3, 3)
    assert len(queue.extend([5, 6, 7, 8], timeout=0)) == 4


def write_two(handle):
    items = handle._attached().config.items
    if items is None:
        return handle.extend([np.arange(2), np.arange(3)])
    with handle.stream() as stream:
        if items.kind == "transitions":
            stream.start(0)
            return [stream.step(number, 1.0, number, False, False) for number in (1, 2)]
        for first in (0, 2):
            stream.extend([first, first + 1])
            stream.end_episode()


@pytest.mark.parametrize("name", ["described", "ragged", "windows", "episodes", "transitions"])
def test_a_claim_gives_what_a_sample_does_and_its_commit_frees_the_rows(empty, name):
    handle = empty(name)
    write_two(handle)
    claim = handle.claim(2)
    claim.abandon()
    assert repr(handle.sample(2)) == repr(type(handle.get([]))(claim.info, claim.data))
    write_two(handle)
    assert handle.claim(2).commit() == 2
    assert (usage(handle)["rows_in_use"], usage(handle)["arena_live_bytes"]) == (0, 0)


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_claim_whose_data_cannot_be_read_is_abandoned(empty):
    handle = empty("objects")
    handle.insert(Unreadable())
    with pytest.raises(ValueError, match="not a number") as error:
        handle.claim(1)
    assert error.traceback and (handle.info.current_claimed, len(handle)) == (0, 1)


def test_the_items_of_a_killed_process_wake_a_waiter_and_a_stopped_one_keeps_them(queue):
    has_claimed = FORK.Event()  # the claim shows a little before its call lets go of the lock

    def hold():
        with queue.claim(4):
            has_claimed.set()
            signal.pause()

    with forked(hold) as child:
        assert has_claimed.wait(30)
        stop_child(child.pid)
        assert holders(queue) == {child.pid: 4}
        with pytest.raises(DeadlineExceededError, match="4 items claimed"):
            queue.claim(1, timeout=0.15)
        waiter = blocked(queue, queue.claim, 2)
    claim = waiter.result(30)
    assert (claim.data.tolist(), claim.deliveries.tolist()) == ([1, 2], [2, 2])
    assert queue.info.num_abandoned == 4


def test_ctrl_c_at_any_place_commits_all_or_puts_all_back(empty):
    handle, sizes = empty("described"), set()

    def work():
        with handle.claim(2):
            pass

    for interrupt in each_place():
        handle.reset()
        handle.extend([1, 2])
        interrupt(work)
        assert handle.info.current_claimed == 0
        sizes.add(len(handle))
    assert sizes == {0, 2}


def test_a_forked_copy_neither_commits_nor_abandons(queue):
    claims = [queue.claim(1) for _ in range(3)]

    def end_all():
        claims[1].abandon()
        del claims[2]
        return claims[0].commit(), queue.claim(1).commit()

    assert in_fork(end_all) == (0, 1)
    assert [claim.commit() for claim in claims] == [1, 1, 1]
    with pytest.raises(TypeError, match="belongs to the process"):
        pickle.dumps(claims[0])


def test_a_commit_wakes_a_writer_and_dropping_a_claim_wakes_a_reader(queue):
    first, second = claim_elsewhere(queue, 2), claim_elsewhere(queue, 2)
    writer, reader = blocked(queue, queue.insert, 5), blocked(queue, queue.sample, 2)
    del first
    assert reader.result(30).data.tolist() == [1, 2]
    writer.result(30)
    queue.insert(6)
    writer = blocked(queue, queue.extend, [7, 8])
    second.commit()
    assert len(writer.result(30)) == 2


def test_a_draw_that_only_its_own_claims_block_is_refused(queue):
    claim = queue.claim(3)
    before = state(queue)
    for draw in (queue.claim, queue.sample, queue.borrow):
        with pytest.raises(ValueError, match="this thread has claimed 3 items"):
            draw(2)
    assert state(queue) == before
    last, batches = queue.claim(1), queue.batches(2)
    with pytest.raises(ValueError, match="commit or abandon"):
        next(batches)
    claim.abandon()
    assert (next(batches).data.tolist(), last.commit()) == ([1, 2], 1)


def test_claims_that_leave_too_few_free_items_under_a_ratio_are_waited_for_unless_own(empty):
    handle = empty("ratio")
    handle.extend(np.arange(8))
    own = handle.claim(3)
    with pytest.raises(ValueError, match="this thread"):
        handle.claim(1)
    waiter = blocked(handle, handle.claim, 1)
    own.abandon()
    assert waiter.result(30).commit() == 1


def test_a_holder_does_not_wait_behind_a_batch_that_waits_for_its_claim(empty):
    handle = empty("latest")
    handle.extend([1, 2, 3, 4])
    first = handle.claim(3)
    waiter = blocked(handle, handle.sample, 2)
    assert handle.claim(1, timeout=0).commit() == 1
    first.abandon()
    assert len(waiter.result(30).data) == 2


@pytest.mark.parametrize("finished", [False, True])
def test_of_two_holders_that_would_wait_for_each_other_the_later_gives_way(empty, finished):
    refusal = TableFinishedError if finished else ValueError

    def claim_more(queue, held):
        try:
            return queue.claim(1).data.tolist()
        except refusal:
            held.abandon()
            return "gave way"

    def attempt():
        queue = empty("queue")
        queue.extend([1, 2, 3, 4])
        with ThreadPoolExecutor(1) as other:
            own, others = queue.claim(2), other.submit(queue.claim, 2).result(30)
            if finished:
                queue.finish()
            earlier = other.submit(claim_more, queue, others)
            wait_until(lambda: waiters(queue))
            later = claim_more(queue, own)
        assert (later, earlier.result(), others.commit()) == ("gave way", [1], 2)

    retry_if_stalled(attempt, BOOKING_LIFE)


@pytest.mark.parametrize("way", ["claim", "sample", "batches"])
def test_readers_of_a_finished_table_end_only_after_the_claims_of_others(queue, way):
    def drain():
        if way == "batches":
            return [value for batch in queue.batches(2) for value in batch.data.tolist()]
        values = []
        with pytest.raises(TableFinishedError):
            while True:
                drawn = queue.sample(1) if way == "sample" else queue.claim(2)
                values += drawn.data.tolist()
                assert way == "sample" or drawn.commit()
        return values

    first, second = queue.claim(3), queue.claim(1)
    queue.finish()
    with pytest.raises(TableFinishedError):
        queue.claim(1)
    reader = blocked(queue, drain)
    core = queue._attached().core
    began = time.monotonic()
    core.time_lock(True)
    time.sleep(0.05)
    holds = core.time_lock(False)[0]
    assert holds < 400 * (time.monotonic() - began)  # it sleeps, and does not spin
    first.abandon()
    wait_until(lambda: len(queue) == 1 and waiters(queue))
    second.commit()
    assert reader.result(30) == [1, 2, 3]


def test_workers_that_fail_now_and_then_get_each_item_done_once(empty):
    queue, done = empty("queue"), FORK.SimpleQueue()

    def work():
        with pytest.raises(TableFinishedError):
            while True:
                claim = queue.claim(3)
                if (claim.deliveries > claim.data % 3).all():
                    done.put(claim.data[: claim.commit()].tolist())
                del claim
        done.put(None)

    with forked(work), forked(work):
        queue.extend(np.arange(200))
        queue.finish()
        batches = [*iter(done.get, None), *iter(done.get, None)]
    assert sorted(np.concatenate(batches)) == list(range(200))


@pytest.mark.parametrize("ending", ["commit", "abandon"])
def test_a_claim_of_thousands_ends_in_pieces(empty, ending):
    handle = empty("long")
    keys = handle.extend(np.arange(5000))
    handle.delete(keys[1::2])
    claim = handle.claim(2400)
    assert claim.data.tolist() == list(range(0, 4800, 2))
    getattr(claim, ending)()
    assert (len(handle), handle.info.current_claimed) == (100 if ending == "commit" else 2500, 0)


def test_a_checkpoint_saves_claimed_items_as_free_and_a_load_voids_claims(queue, tmp_path):
    queue.claim(1).abandon()
    claim = queue.claim(3)
    queue.save(tmp_path)
    queue.load(tmp_path)
    assert (claim.commit(), queue.info.current_claimed, queue.info.num_sampled) == (0, 0, 0)
    claim = queue.claim(4)
    assert (claim.data.tolist(), claim.deliveries.tolist()) == ([1, 2, 3, 4], [1, 1, 1, 1])


def test_a_resume_voids_the_claims_of_living_processes(server_name):
    tables = [Table.queue("queue", 4, signature=NUMBER)]
    first = Server(tables, name=server_name)
    old = first.attach("queue")
    old.extend([1, 2, 3])
    void, dropped = old.claim(2), old.claim(1)
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    wait_until(lambda: not old._attached().core.server_runs())
    with pytest.raises(ServerStoppedError):
        time.sleep(0.3)  # a client looks for its server four times a second
        void.commit()
    with Server(tables, name=server_name, resume=True) as second:
        queue = second.attach("queue")
        claim = queue.claim(3, timeout=0)
        assert void.commit() == 0
        del dropped
        assert (claim.data.tolist(), queue.info.current_claimed) == ([1, 2, 3], 3)
        assert audit(queue) == []
    claim.abandon()  # which never raises


def test_bad_claims_are_refused_and_change_nothing(empty, queue):
    with pytest.raises(ValueError, match=r"max_times_sampled=0; use Table\.queue"):
        empty("ring").claim(1)
    before = state(queue)
    for size, error in [(0, ValueError), (5, ValueError), (1.5, TypeError), (None, TypeError)]:
        with pytest.raises(error):
            queue.claim(size)
    with pytest.raises(ValueError, match="timeout"):
        queue.claim(1, timeout=-1)
    assert state(queue) == before


def test_closing_the_handle_ends_a_wait_and_leaves_its_claims_open(empty, shared_server):
    handle = empty("queue")
    handle.insert(1)
    claim = handle.claim(1)
    waiter = blocked(handle, handle.claim, 1)
    handle.close()
    with pytest.raises(ValueError, match="closed"):
        waiter.result(30)
    assert claim.commit() == 1
