"""What the core's tests share."""

import collections
import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import subprocess
import threading

import numpy as np
from support import python_command, stop_child, wait_until

from shmreplay import Spec

# Rows above 8 KB are copied outside the lock, by another path.
WIDTHS = {"short": 16, "long": 1200}
FORK = multiprocessing.get_context("fork")
# In seconds. A waiter that does not run for about this long drops out of the line until it does.
BOOKING_LIFE = 0.39
_blocked_calls = collections.defaultdict(set)  # the futures of those that have not ended, by table


def stamped_signature(length):
    return {"id": Spec((), "int64"), "fill": Spec((WIDTHS[length],), "int64")}


def stamped(length, ids):
    """An item, or a batch of them, in which every element holds the item's id."""
    ids = np.asarray(ids, np.int64)
    return {"id": ids, "fill": np.repeat(ids[..., None], WIDTHS[length], axis=-1)}


def whole_ids(data):
    """The ids of a stamped item or batch, having checked that no row is torn."""
    assert (data["fill"] == data["id"][..., None]).all(), "a row is torn"
    return data["id"].tolist()


def waiters(handle):
    return handle._attached().core.waiters()


def in_thread(call, *arguments, **options):
    """A future of the call. Its thread cannot keep a failed run from ending."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(call(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def blocked(handle, call, *arguments, **options):
    """A future of the call, once it waits in the table's line."""
    futures = _blocked_calls[handle._attached().stem]
    # An earlier call whose booking has lapsed comes back, and must not be taken for this one.
    before = max(len(waiters(handle)), sum(not one.done() for one in list(futures)))
    future = in_thread(call, *arguments, **options)
    futures.add(future)
    future.add_done_callback(futures.discard)
    wait_until(lambda: len(waiters(handle)) > before or future.done())
    assert not future.done(), future.result()
    return future


@contextlib.contextmanager
def forked(call, *arguments):
    """A child that makes the call. It is killed when the block ends."""
    process = FORK.Process(target=call, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def in_fork(call, *arguments):
    """What the call returns in a forked child, where it must not raise."""
    receiver, sender = FORK.Pipe(duplex=False)
    with receiver, forked(lambda: sender.send(call(*arguments))):
        sender.close()
        return receiver.recv()


@contextlib.contextmanager
def running(code, *arguments, **options):
    """A new interpreter, with pipes of text. It is killed when the block ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(python_command(code, *arguments), **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def stop_while_it_holds_the_lock(handle, process):
    """Stops and continues a busy child until it is caught in the critical section."""
    core = handle._attached().core

    def caught():
        stop_child(process.pid)
        if core.lock_holder() == process.pid:
            return True
        os.kill(process.pid, signal.SIGCONT)
        return False

    wait_until(caught)


def state(handle):
    """All that a refused call must leave as it was."""
    found = handle.get(handle.keys())
    return handle.info, repr(found)
