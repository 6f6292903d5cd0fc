"""Small items in one process, beside buffers that only one process can use."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.harness.results import NUMBA, OURS, RING, Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import repeated
from benchmarks.peers.turns import peer_turns
from benchmarks.workloads.items import TINY, VECTOR, Workload
from benchmarks.workloads.work import (
    INSERT,
    LEARN,
    SAMPLE,
    SAMPLE_WINDOWS,
    Work,
    extend_by,
    step_of,
)

# The work, its items, and the targets for peers' times over ours.
CASES = (
    (INSERT, VECTOR, {"rlox": 1, "cpprb": 25}),
    (INSERT, TINY, {}),
    (extend_by(1024), VECTOR, {RING: 1.5}),
    (extend_by(1024), TINY, {RING: 1}),
    (step_of(1024), VECTOR, {RING: 1.5}),
    (step_of(1024), TINY, {RING: 1}),
    (SAMPLE, VECTOR, {RING: 3, NUMBA: 1.3, "cpprb": 5}),
    (SAMPLE, TINY, {RING: 1.8}),
    (LEARN, VECTOR, {NUMBA: 2, "rlox": 10, "cpprb": 8}),
    (LEARN, TINY, {"rlox": 6}),
    (SAMPLE_WINDOWS, VECTOR, {}),
)


def rows(settings: Settings) -> Iterator[Row]:
    for work, workload, targets in CASES:
        name = f"{work.name}, {workload.name}"
        if not settings.wants(name):
            continue
        row = _compare(settings, name, work, settings.scaled(workload))
        for peer, at_least in targets.items():
            row.expect_lead(peer, at_least)
        yield row.against_fastest_peer()


def _compare(settings: Settings, name: str, work: Work, workload: Workload) -> Row:
    sizes = [work.count] if work.count else []
    with (
        work.full_table(workload) as replay,
        work.call(replay, workload) as call,
        peer_turns(settings.peers, work.kind, workload, *sizes) as theirs,
    ):
        return settings.times("small items", name, {OURS: repeated(call)} | theirs)
