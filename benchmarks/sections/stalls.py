"""The longest that one process waits while another works on the whole of a table."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.harness.processes import FORK, forked
from benchmarks.harness.results import Check, Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure
from benchmarks.workloads import ours
from benchmarks.workloads.items import VECTOR, Call, Workload, priorities
from benchmarks.workloads.work import INSERT, step_of
from shmreplay import DeadlineExceededError, TableHandle

OPERATIONS = {
    "nothing, for half a second": "nothing",
    "`keys`": "keys",
    "`get`": "get",
    "`update_priorities`": "update_priorities",
    "`shmreplay peek`": "peek",
    "`shmreplay peek --highest`": "peek_highest",
    "`save`": "save",
    "`load`": "load",
    "`delete`": "delete",
    "`reset`": "reset",
}


@dataclass(frozen=True)
class Case:
    name: str
    capacity: int
    transitions: bool
    rounds: int
    at_most_ms: float


CASES = (
    Case("1 M items", 1_000_000, transitions=False, rounds=3, at_most_ms=20),
    Case("1 M transitions", 1_000_000, transitions=True, rounds=2, at_most_ms=20),
    Case("10 M items", 10_000_000, transitions=False, rounds=1, at_most_ms=50),
)


def rows(settings: Settings) -> Iterator[Row]:
    found = {name: Row("stalls", name, "ms", {}) for name in OPERATIONS}
    for case in CASES:
        names = [name for name in OPERATIONS if settings.wants(f"{name}, {case.name}")]
        if not names:
            continue
        for name, stall_ms in _longest_stalls(settings, case, names):
            found[name].figures[case.name] = Figure.of([stall_ms])
            found[name].checks.append(Check(case.name, stall_ms, at_most=case.at_most_ms))
    yield from (row for row in found.values() if row.figures)


def _longest_stalls(
    settings: Settings, case: Case, names: list[str]
) -> Iterator[tuple[str, float]]:
    workload = settings.scaled(VECTOR.resized(case.capacity))
    full_table = ours.full_transitions if case.transitions else ours.full_table
    fill = ours.fill_by_steps if case.transitions else ours.fill
    with (
        tempfile.TemporaryDirectory() as folder,
        full_table(workload, prioritized=True) as replay,
        _bystander(replay, workload, case.transitions) as longest_call,
    ):
        for name in names:
            stalls = []
            for _ in range(settings.rounds(case.rounds)):
                if len(replay) < workload.capacity:
                    fill(replay, workload)
                operation = _prepare(OPERATIONS[name], replay, Path(folder, "saved"))
                ours.settle(replay)
                stalls.append(1e3 * longest_call(operation))
            yield name, max(stalls)


def _prepare(operation: str, replay: TableHandle, saved: Path) -> Call:
    """Does what an operation needs first, and returns the operation."""
    match operation:
        case "nothing":
            return lambda: time.sleep(0.5)
        case "keys" | "reset":
            return getattr(replay, operation)
        case "get" | "delete":
            keys = replay.keys()
            return lambda: getattr(replay, operation)(keys)
        case "update_priorities":
            keys = replay.keys()
            new_priorities = priorities(len(keys), 1)
            return lambda: replay.update_priorities(keys, new_priorities)
        case "peek" | "peek_highest":
            table = f"{replay._server}/{replay.info.name}"
            options = ["--highest"] if operation == "peek_highest" else []
            program = "from shmreplay.cli import main; main()"
            command = [sys.executable, "-c", program, "peek", table, *options]
            return lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        case "save":
            shutil.rmtree(saved, ignore_errors=True)
            return lambda: replay.save(saved)
        case "load":
            if not saved.exists():
                replay.save(saved)
            return lambda: replay.load(saved)
    raise ValueError(f"no operation {operation!r}")


@contextlib.contextmanager
def _bystander(
    replay: TableHandle, workload: Workload, transitions: bool
) -> Iterator[Callable[[Call], float]]:
    """Starts a process that writes and samples by turns, but only during an operation.

    Gives a function that runs an operation, and returns the seconds of that process's longest call.
    """
    running = FORK.RawValue("b")

    def sample() -> None:
        # Waiting for an emptied table to be filled again is no stall.
        with contextlib.suppress(DeadlineExceededError):
            replay.sample(workload.batch, timeout=0)

    def serve(pipe: Connection) -> None:
        work = step_of(1) if transitions else INSERT
        with work.call(replay, workload) as write:
            while pipe.recv():
                write()
                sample()
                pipe.send("started")
                longest = 0.0
                while running.value:
                    longest = max(longest, _seconds(write), _seconds(sample))
                pipe.send(longest)

    def longest_call(operation: Call) -> float:
        running.value = True
        pipe.send("start")
        pipe.recv()
        operation()
        running.value = False
        return pipe.recv()

    with forked(serve) as pipe:
        yield longest_call


def _seconds(call: Call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
