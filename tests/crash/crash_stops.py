"""Walks in which someone is still there: the victim, which is only stopped, or a waiter."""

import bisect
import itertools
import os
import signal
import time

import numpy as np
import pytest
from crash_scenarios import LONG, MOVE, SHORT, VARIABLE, item, items, small_table
from crash_walk import (
    assert_nothing_leaked,
    fork,
    fresh_table,
    handle_of,
    was_killed,
)
from scenarios_of_memory import LARGE_TABLES, MEBIBYTE
from support import NUMBER, wait_until

from shmreplay import ServerStoppedError, Table, Transitions, Windows, _core


def assert_whole(values):
    for value in values:
        assert (np.ravel(value) == item(np.ravel(value)[0] // 10_000, value.size)).all()


def write_and_read_rows(handle, number):
    length = handle.signature.shape[0] or 2000
    handle.insert(item(number, length))
    assert_whole(handle.sample(2).data)
    borrowed = handle.borrow(1)
    key = borrowed[0].info.key
    handle.delete([key])
    assert_whole([borrowed[0].data])
    handle.insert(item(number + 1, length))


def write_and_read_windows(handle, number):
    with handle.stream() as writer:
        writer.extend(items(number, 2))
    for window in handle.sample(2).data:
        assert (window == items(window[0, 0] // 10_000, 2)).all()


def write_and_read_futures(handle, number):
    with handle.stream() as writer:
        writer.start(item(number))
        for step in (1, 2):
            writer.step(number + step - 1, 1.0, item(number + step), step == 2, False)
    data = handle.sample(2).data
    for action, offset, future in zip(
        data["action"], data["future_offset"], data["future_observation"], strict=True
    ):
        assert (future == item(action + offset)).all()


STOPS = {
    "long_rows": (small_table(LONG, 2), write_and_read_rows),
    "blobs": (small_table(VARIABLE, 2), write_and_read_rows),
    "windows": (small_table(SHORT, 2, items=Windows(2)), write_and_read_windows),
    "futures": (small_table(MOVE, 2, items=Transitions(future="")), write_and_read_futures),
}


def stop_at_each_point(name):
    """Returns how many stops came with the lock held, and how many without."""
    table, work = STOPS[name]
    attachment = fresh_table(table)
    core, handle = attachment.core, handle_of(attachment)
    work(handle, 1)
    holding = 0

    def victim():
        core.enter()
        _core.signal_at_point(point, signal.SIGSTOP)
        work(handle_of(attachment), 1000 * point)

    for point in itertools.count(1):
        borrowed = handle.borrow(1)
        pid = fork(victim)
        status = os.waitpid(pid, os.WUNTRACED)[1]
        if not os.WIFSTOPPED(status):
            assert status == 0
            return holding, point - 1 - holding
        try:
            del borrowed
            core.reap()
            assert_can_look(handle, pid)
            if core.lock_holder() == pid:
                holding += 1
            else:  # reuses every row that the victim has not pinned
                for lap in range(1, 4):
                    work(handle, 1000 * point + 10 * lap)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert not was_killed(pid)
        core.reap()
        assert_nothing_leaked(core)


def assert_can_look(handle, stopped):
    core, info = handle._attached().core, handle.info
    gone = info.num_consumed + info.num_evicted + info.num_deleted
    assert len(handle) == info.current_size == info.num_inserted - gone <= info.max_size
    assert (stopped, True) in [(pid, lives) for pid, lives, _ in core.clients()]
    assert core.waiters() == []
    assert core.usage()["rows_in_use"] > 0
    written_at_once = 2 if handle.signature == MOVE else 1  # and not yet made room for
    assert len(core.survey(10)[0]) <= info.max_size + written_at_once


def kill_the_waker_at_each_point():
    """A sampler waits, and the insert that should wake it dies. Returns the number of kills."""
    attachment = fresh_table(Table.queue("queue", 4, signature=SHORT))
    core, handle = attachment.core, handle_of(attachment)

    def waiter():
        assert (handle.sample(1).data == items(point, 1)).all()

    def waker():
        _core.signal_at_point(point, signal.SIGKILL)
        handle.insert(item(point))

    for point in itertools.count(1):
        waiting = fork(waiter)
        wait_until(core.waiters)
        killed = was_killed(fork(waker))
        # Counted without the lock: taking it would do the waiter's repair, and ring its bell.
        if handle.info.num_inserted < point:
            handle.insert(item(point))
        assert not was_killed(waiting)
        core.reap()
        assert_nothing_leaked(core)
        if not killed:
            return point - 1


def kill_the_dismantler_at_each_point(name):
    """A stopped server frees all but a borrowed item. Returns the number of kills."""
    for point in itertools.count(1):
        attachment = fresh_table(LARGE_TABLES[name])
        core, handle = attachment.core, handle_of(attachment)
        keys = handle.extend(list(items(1, 5, MEBIBYTE)))
        handle.update_priorities(keys[2:3], [2.0])
        [borrowed] = handle.borrow(1)

        def dismantler(core=core, point=point):
            core.enter()
            core.stop()
            _core.signal_at_point(point, signal.SIGKILL)
            core.dismantle()

        killed = was_killed(fork(dismantler))
        assert (borrowed.data == item(3, MEBIBYTE)).all()
        with pytest.raises(ServerStoppedError):
            handle.sample(1)
        if not killed:
            usage = core.usage()
            assert usage["rows_bytes"] + usage["arena_bytes"] <= 2 << 20
            return point - 1


def kill_an_expiry_between_its_pieces():
    """Returns the table's size after the kill, and after the coordinator has looked at it."""

    def kill_at(point):
        attachment = fresh_table(small_table(NUMBER, 800, version=""))
        handle = handle_of(attachment)
        handle.extend(np.arange(800))

        def victim():
            _core.signal_at_point(point, signal.SIGKILL)
            handle.expire(790)

        was_killed(fork(victim))
        return attachment.core

    first_commit = bisect.bisect(range(1 << 14), False, key=lambda at: kill_at(at).size() < 800)
    cores = map(kill_at, itertools.count(first_commit))
    core = next(core for core in cores if not core.lock_holder())
    size = core.size()
    core.reap()
    assert_nothing_leaked(core)
    return size, core.size()


def list_runs(core):
    return [np.ravel(each).tolist() for each in _core.list_runs(core, 1000, None)]


def list_links(core):
    return _core.Snapshot(core, None).steps()["next"].tolist()


def stopped_at(point, core, work):
    """Returns the id of a process that has stopped at that point of `work`, or None."""

    def process():
        core.enter()
        _core.signal_at_point(point, signal.SIGSTOP)
        work()

    status = os.waitpid(pid := fork(process), os.WUNTRACED)[1]
    assert os.WIFSTOPPED(status) or status == 0
    return pid if os.WIFSTOPPED(status) else None


def read_links_beside_each_point_of_repair(read):
    """`read` takes the lock once, and then follows links. Returns how many repairs it outlasted."""
    attachment = fresh_table(small_table(NUMBER, 20, items=Windows(2, 2)))
    core, handle = attachment.core, handle_of(attachment)
    with handle.stream() as writer:
        writer.extend(np.arange(40))
    expected = read(core)

    def compare():
        assert read(core) == expected

    def reader_past_the_lock():
        for point in itertools.count(1):
            pid = stopped_at(point, core, compare)
            if core.lock_holder() != pid:
                return pid
            os.kill(pid, signal.SIGCONT)
            assert not was_killed(pid)

    for point in itertools.count(1):
        reader = reader_past_the_lock()
        os.kill(victim := stopped_at(1, core, lambda: handle.sample(1)), signal.SIGKILL)
        assert was_killed(victim)
        repairer = stopped_at(point, core, core.reap)
        try:
            os.kill(reader, signal.SIGCONT)
            assert not was_killed(reader)
        finally:
            if repairer:
                os.kill(repairer, signal.SIGCONT)
        if not repairer:
            return point - 1
        assert not was_killed(repairer)


def time_out_behind_a_stopped_holder():
    """Returns the holder's process id, the error, and the seconds that it took to come."""
    attachment = fresh_table(small_table())
    handle = handle_of(attachment)

    def victim():
        _core.signal_at_point(1, signal.SIGSTOP)
        handle.insert(item(1))

    os.waitpid(pid := fork(victim), os.WUNTRACED)
    began, message = time.monotonic(), None
    try:
        handle.insert(item(2), timeout=0)
    except TimeoutError as error:
        message = str(error)
    finally:
        waited = time.monotonic() - began
        os.kill(pid, signal.SIGKILL)
    assert was_killed(pid)
    handle.insert(item(2), timeout=0)
    assert len(handle) == 1
    return pid, message, waited
