"""How long a full table is out of service after the holder of its lock is killed.

The time runs from the SIGKILL to the end of another process's next sample. That process is new, so
it also pays for mapping the index as it repairs it.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.timing import interleave
from shmreplay import Server, Spec, Table, TableHandle, Windows, rate_limiters, selectors

TARGET_MS = 100
FORK = multiprocessing.get_context("fork")
CASES = {
    "Uniform, Fifo": (selectors.Uniform(), selectors.Fifo(), None),
    "Prioritized, Fifo": (selectors.Prioritized(0.6), selectors.Fifo(), None),
    "Prioritized, MinHeap": (selectors.Prioritized(0.6), selectors.MinHeap(), None),
    "Prioritized, Prioritized": (selectors.Prioritized(0.6), selectors.Prioritized(-0.6), None),
    "WithoutReplacement, Uniform": (selectors.WithoutReplacement(), selectors.Uniform(), None),
    "Prioritized, Fifo, Windows(32)": (selectors.Prioritized(0.6), selectors.Fifo(), Windows(32)),
}


def fill_twice(handle: TableHandle, size: int, sequenced: bool) -> None:
    """The second lap lets the remover scatter the items over the slots."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--quick", action="store_true", help="50,000 items; not for the target")
    options = parser.parse_args()
    size, rounds = (50_000, 3) if options.quick else (1_000_000, 11)
    signature, limiter = Spec((4,), "float32"), rate_limiters.MinSize(1)
    tables = [
        Table(name, sampler, remover, size, limiter, signature=signature, items=items)
        for name, (sampler, remover, items) in CASES.items()
    ]
    with Server(tables) as server:
        handles = {name: server.attach(name) for name in CASES}
        for name, handle in handles.items():
            fill_twice(handle, size, sequenced=CASES[name][2] is not None)
        turns = {name: lambda handle=handle: recover(handle) for name, handle in handles.items()}
        figures = interleave(turns, rounds, warm_up=0)
        for handle in handles.values():
            assert len(handle) == size and handle._attached().core.audit(None) == []

    print(f"Recovery with {size:,} items, in ms: median (quartiles); target under {TARGET_MS}")
    for name, figure in figures.items():
        verdict = "" if options.quick else "met" if figure.median < TARGET_MS else "MISSED"
        print(f"  {name:32}{figure.median:7.1f} ({figure.low:.1f} to {figure.high:.1f}) {verdict}")
    if options.json:
        results = {name: dataclasses.asdict(figure) for name, figure in figures.items()}
        report = {"items": size, "target_ms": TARGET_MS, "recovery_ms": results}
        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
