"""How long each call holds its table's lock, which bounds its rate on any number of cores."""

from __future__ import annotations

import time
from collections.abc import Iterator

from benchmarks.harness.results import Check, Row, number
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import interleave, repeated
from benchmarks.workloads.items import VECTOR, Call
from benchmarks.workloads.work import (
    INSERT,
    LEARN,
    SAMPLE,
    SAMPLE_WINDOWS,
    Work,
    extend_by,
    step_of,
)
from shmreplay import TableHandle

WORKS = (
    INSERT,
    extend_by(256),
    extend_by(1024),
    step_of(256),
    step_of(1024),
    SAMPLE,
    LEARN,
    SAMPLE_WINDOWS,
)
HELD, WHOLE = "Holding the lock", "The whole call"


def rows(settings: Settings) -> Iterator[Row]:
    workload = settings.scaled(VECTOR)
    for work in WORKS:
        if settings.wants(work.name):
            with work.full_table(workload) as replay, work.call(replay, workload) as call:
                yield _row(settings, work, replay, call)


def _row(settings: Settings, work: Work, replay: TableHandle, call: Call) -> Row:
    """Times the whole call in turns of its own, since timing the lock slows it."""
    core = replay._attached().core
    holds_a_call, longest_holds = [], []

    def held() -> float:
        calls = 0
        end = time.perf_counter() + 0.03
        core.time_lock(True)
        while time.perf_counter() < end:
            call()
            calls += 1
        holds, total_ns, longest_ns = core.time_lock(False)
        holds_a_call.append(holds / calls)
        longest_holds.append(longest_ns / 1e3)
        return total_ns / 1e9 / calls

    rounds = settings.rounds(11)
    seconds = interleave({HELD: held, WHOLE: repeated(call)}, rounds)
    row = Row.of_times("locks", work.name, seconds)
    held_us = row.figures[HELD].median
    row.notes = {
        "Longest hold": number(max(longest_holds[-rounds:])),
        "Holds a call": f"{holds_a_call[-1]:.2g}",
        "Most calls a second": number(1e6 / held_us) if held_us else "no bound",
    }
    if work.count == 1024:
        row.checks.append(Check("held / whole", row.ratio(HELD, WHOLE), at_most=0.1))
    return row
