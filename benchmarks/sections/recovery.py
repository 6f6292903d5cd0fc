"""How long a full table is out of service after the holder of its lock is killed.

The time runs from the SIGKILL to the end of another process's next sample. That process is new, so
it also pays for mapping the index as it repairs it.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from benchmarks.harness.processes import FORK
from benchmarks.harness.results import Row, measured
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import interleave
from shmreplay import Server, Spec, Table, TableHandle, Windows, rate_limiters, selectors

TARGET_MS, RING_TARGET_MS = 100, 10
CASES = {
    "Uniform, Fifo": (selectors.Uniform(), selectors.Fifo(), None),
    "Prioritized, Fifo": (selectors.Prioritized(0.6), selectors.Fifo(), None),
    "Prioritized, MinHeap": (selectors.Prioritized(0.6), selectors.MinHeap(), None),
    "Prioritized, Prioritized": (selectors.Prioritized(0.6), selectors.Prioritized(-0.6), None),
    "WithoutReplacement, Uniform": (selectors.WithoutReplacement(), selectors.Uniform(), None),
    "Prioritized, Fifo, Windows(32)": (selectors.Prioritized(0.6), selectors.Fifo(), Windows(32)),
}


def fill_twice(handle: TableHandle, size: int, sequenced: bool) -> None:
    """Fills the table twice, so that the remover scatters the items over the slots."""
    random = np.random.default_rng(0)
    steps = np.zeros((10_000, 4), np.float32)
    write = handle.stream().extend if sequenced else handle.extend
    for _ in range(2 * size // len(steps)):
        keys = write(steps)
        handle.update_priorities(keys, random.random(len(keys)) + 0.01)
    assert len(handle) == size


def hold_the_lock(handle: TableHandle) -> None:
    keys = handle.keys()
    priorities = np.random.default_rng(1).random(len(keys)) + 0.01
    while True:
        handle.update_priorities(keys, priorities)


def kill_and_sample(handle: TableHandle, holder: int) -> float:
    handle._attached().core.enter()
    began = time.perf_counter()
    os.kill(holder, signal.SIGKILL)
    handle.sample(1)
    return 1000 * (time.perf_counter() - began)


def recover(handle: TableHandle) -> float:
    core = handle._attached().core
    victim = FORK.Process(target=hold_the_lock, args=[handle])
    victim.start()
    assert victim.pid
    try:
        while True:
            time.sleep(0.005)
            os.kill(victim.pid, signal.SIGSTOP)
            state = os.waitid(os.P_PID, victim.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            assert state and state.si_code == os.CLD_STOPPED, "the victim ended by itself"
            if core.lock_holder() == victim.pid:
                break
            os.kill(victim.pid, signal.SIGCONT)
        with ProcessPoolExecutor(1, FORK) as survivor:
            return survivor.submit(kill_and_sample, handle, victim.pid).result()
    finally:
        victim.kill()
        victim.join()


def rows(settings: Settings) -> Iterator[Row]:
    size = 50_000 if settings.quick else 1_000_000
    signature, limiter = Spec((4,), "float32"), rate_limiters.MinSize(1)
    for name in filter(settings.wants, CASES):
        sampler, remover, items = CASES[name]
        table = Table("replay", sampler, remover, size, limiter, signature=signature, items=items)
        with Server([table]) as server:
            handle = server.attach("replay")
            fill_twice(handle, size, sequenced=items is not None)
            figures = interleave({name: partial(recover, handle)}, settings.rounds(7), warm_up=0)
            assert len(handle) == size
            assert handle._attached().core.audit(None) == []
        target = RING_TARGET_MS if name == "Uniform, Fifo" else TARGET_MS
        yield measured("recovery", name, "ms", figures[name], target)
