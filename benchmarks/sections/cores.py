"""Processes in tight loops, one to a core: on one shared table, and on a table each.

The ratio of those two total rates is what sharing costs, whatever the machine's memory can do.
"""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.harness.processes import FORK, run_together
from benchmarks.harness.results import Check, Row, factor
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure
from benchmarks.workloads.items import VECTOR, Call, Workload
from benchmarks.workloads.work import INSERT, LEARN, SAMPLE, Work, extend_by, step_of
from shmreplay import TableHandle

# The targets for the shared rate over the separate one, with two processes, in the worst run.
TARGETS = {extend_by(256): 0.9, step_of(256): 0.9, SAMPLE: 0.9, LEARN: 0.8, INSERT: 0.45}
SHARED, SEPARATE, ALONE = "One shared table", "A table each", "One process alone"
SET_UPS = (SHARED, SEPARATE, ALONE)
RUNS, ROUNDS = 7, 3
TURN_SECONDS, MARGIN_SECONDS = 0.06, 0.005

Rates = dict[str, float]
"""The total calls a second of one run, by set-up."""


def process_counts(cores: int) -> list[int]:
    """Gives the powers of two from 2 up, and the number of cores itself."""
    powers = [2**power for power in range(1, cores.bit_length())]
    return sorted({*powers, cores} - {1})


def rows(settings: Settings) -> Iterator[Row]:
    cores = sorted(os.sched_getaffinity(0))
    workload = settings.scaled(VECTOR)
    cases = {
        f"{work.name}, {count} processes": (work, count)
        for work in TARGETS
        for count in process_counts(len(cores))
    }
    runs: dict[str, list[Rates]] = {name: [] for name in cases if settings.wants(name)}
    with contextlib.ExitStack() as stack:

        @functools.cache
        def table(work: Work, number: int) -> TableHandle:
            return stack.enter_context(work.full_table(workload))

        # A virtual machine's cores move on its host every few seconds, and share a cache only at
        # times. So each row's runs are spread over the whole section, to meet both cases.
        for _ in range(settings.rounds(RUNS)):
            for name, found in runs.items():
                work, count = cases[name]
                filler = INSERT if work.kind in ("extend", "sample") else work  # the same tables
                shared, *separate = (table(filler, number) for number in range(1 + count))
                found.append(_run(work, workload, shared, separate, cores, settings.rounds(ROUNDS)))
    for name, found in runs.items():
        yield _row(name, *cases[name], found)


def _row(name: str, work: Work, processes: int, runs: list[Rates]) -> Row:
    figures = {set_up: Figure.of([run[set_up] for run in runs]) for set_up in SET_UPS}
    over_separate = sorted(run[SHARED] / run[SEPARATE] for run in runs)
    over_alone = sorted(run[SHARED] / run[ALONE] for run in runs)
    notes = {
        "Shared over a table each": f"{factor(over_separate[0])} to {factor(over_separate[-1])}",
        "Shared over one alone": f"{factor(over_alone[0])} to {factor(over_alone[-1])}",
    }
    row = Row("cores", name, "calls a second", figures, notes)
    if processes == 2:
        row.checks.append(Check("shared / a table each, worst", over_separate[0], TARGETS[work]))
    if work is INSERT:
        row.checks.append(Check("shared / one alone, worst", over_alone[0], at_least=1))
    return row


def _run(
    work: Work,
    workload: Workload,
    shared: TableHandle,
    separate: list[TableHandle],
    cores: list[int],
    rounds: int,
) -> Rates:
    """Starts new processes, and has them take turns at the set-ups."""
    barrier = FORK.Barrier(len(separate))

    def process(number: int) -> dict[str, list[float]]:
        os.sched_setaffinity(0, [cores[number]])
        rates: dict[str, list[float]] = {set_up: [] for set_up in SET_UPS}
        with (
            work.call(shared, workload) as on_shared,
            work.call(separate[number], workload) as on_own,
        ):
            calls = {SHARED: on_shared, SEPARATE: on_own, ALONE: on_own if number == 0 else None}
            # A new process pays to map each page that it touches, so a first round is dropped.
            for _ in range(1 + rounds):
                for set_up, call in calls.items():
                    rates[set_up].append(_turn(call, barrier))
            barrier.wait()  # Closing a stream writes to the table.
        return {set_up: found[1:] for set_up, found in rates.items()}

    results = run_together([functools.partial(process, number) for number in range(len(separate))])
    totals = {}
    for set_up in SET_UPS:
        by_round = zip(*(rates[set_up] for rates in results), strict=True)
        totals[set_up] = statistics.median(map(sum, by_round))
    return totals


def _turn(call: Call | None, barrier: Any) -> float:
    barrier.wait()
    if call is None:
        return 0.0
    # The margins keep every process busy for the whole of the time that the others measure.
    _rate(call, MARGIN_SECONDS)
    rate = _rate(call, TURN_SECONDS)
    _rate(call, MARGIN_SECONDS)
    return rate


def _rate(call: Call, seconds: float, group: int = 16) -> float:
    """Reads the clock once for a group of calls, as time outside the lock would ease contention."""
    calls = 0
    now = began = time.perf_counter()
    while now - began < seconds:
        for _ in range(group):
            call()
        calls += group
        now = time.perf_counter()
    return calls / (now - began)
