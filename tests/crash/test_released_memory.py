"""The lock's holder loses its private memory before it exits, and with it any list of its locks."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import memory_release
import numpy as np
import pytest
from support import audit, make_table, stop_child, wait_until

from shmreplay import Spec
from shmreplay.checkpointers import DefaultCheckpointer

pytestmark = pytest.mark.skipif(not memory_release.is_supported(), reason="needs process_mrelease")

TABLE = {"signature": Spec((2,), "int64"), "max_size": 1000}
BATCH = np.arange(500).repeat(2).reshape(500, 2)


class Writer:
    """A child that loops on `extend`, on this thread's core, and is stopped holding the lock."""

    def __init__(self, replay):
        self._core = replay._attached().core
        replay.extend(BATCH)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                signal.alarm(60)
                # It must not take the core from its killer between the two system calls.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                while True:
                    replay.extend(BATCH)
            finally:
                os._exit(1)

    def stop_with_the_lock(self):
        stop_child(self.pid)
        if self._core.lock_holder() == self.pid:
            return True
        os.kill(self.pid, signal.SIGCONT)
        return False

    def kill(self):
        time.sleep(0.001)  # so that this thread's turn on the core has just begun
        released = memory_release.kill_and_release(self.pid)
        os.waitpid(self.pid, 0)
        self.pid = None
        return released


@pytest.fixture
def holders():
    """`holders(replay)` gives a stopped holder of the table's lock."""
    cores, writers = os.sched_getaffinity(0), []

    def start(replay):
        memory_release.keep_to_one_core()
        writers.append(Writer(replay))
        wait_until(writers[-1].stop_with_the_lock)
        return writers[-1]

    yield start
    for writer in writers:
        if writer.pid:
            writer.kill()
    os.sched_setaffinity(0, cores)


def until_released(attempt):
    """The scheduler may yet let a victim exit first, and that is only an ordinary kill."""
    assert any(attempt() for _ in range(20))


def assert_whole(replay, inserted):
    data = replay.get(replay.keys(timeout=30)).data
    assert (data[:, 0] == data[:, 1]).all()
    assert (len(data), replay.info.num_inserted) == (min(inserted, 1000), inserted)
    assert audit(replay) == []


def test_a_waiter_goes_on_without_the_coordinator(serve, holders):
    server = serve(make_table(**TABLE))
    replay = server.attach("replay")

    def attempt():
        writer, inserted = holders(replay), replay.info.num_inserted
        stop_child(server.pid)
        try:
            with ThreadPoolExecutor() as threads:
                waiter = threads.submit(replay.sample, 4, timeout=30)
                time.sleep(0.02)
                assert not waiter.done()
                released = writer.kill()
                assert len(waiter.result().data) == 4
        finally:
            os.kill(server.pid, signal.SIGCONT)
        assert_whole(replay, inserted)
        return released

    until_released(attempt)


def test_the_coordinator_repairs_a_table_that_nobody_uses(serve, holders):
    replay = serve(make_table(**TABLE)).attach("replay")
    core = replay._attached().core

    def attempt():
        writer, inserted = holders(replay), replay.info.num_inserted
        victim, released = writer.pid, writer.kill()
        wait_until(lambda: victim not in [pid for pid, _, _ in core.clients()])
        assert_whole(replay, inserted)
        return released

    until_released(attempt)


def test_the_last_checkpoint_is_made(serve, holders, tmp_path):
    def start():
        return serve(make_table(**TABLE), checkpointer=DefaultCheckpointer(tmp_path, every=3600))

    def attempt():
        server = start()
        replay = server.attach("replay")
        writer, inserted = holders(replay), replay.info.num_inserted
        released = writer.kill()
        server.stop()
        with start() as restarted:
            assert_whole(restarted.attach("replay"), inserted)
        return released

    until_released(attempt)


def test_a_killed_server_is_resumed(server_name, serve, holders):
    def start():
        return serve(make_table(**TABLE), name=server_name, resume=True)

    def attempt():
        server = start()
        replay = server.attach("replay")
        writer, inserted = holders(replay), replay.info.num_inserted
        os.kill(server.pid, signal.SIGKILL)
        server.wait()
        released = writer.kill()
        with start() as resumed:
            assert resumed.restored_from == "memory"
            assert_whole(resumed.attach("replay"), inserted)
        return released

    until_released(attempt)
