"""Small items in one process, beside buffers that only one process can use."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import peers
from benchmarks.results import OURS, Row
from benchmarks.settings import Settings
from benchmarks.timing import repeated
from benchmarks.work import INSERT, LEARN, SAMPLE, SAMPLE_WINDOWS, Work, extend_by, step_of
from benchmarks.workloads import TINY, VECTOR, Workload

# The work, its items, and the targets for the fastest peer's time over ours and for cpprb's.
CASES = (
    (INSERT, VECTOR, 1, 25),
    (INSERT, TINY, None, None),
    (extend_by(1024), VECTOR, 0.7, None),
    (extend_by(1024), TINY, 0.35, None),
    (step_of(1024), VECTOR, 0.5, None),
    (step_of(1024), TINY, 0.2, None),
    (SAMPLE, VECTOR, 3, 5),
    (SAMPLE, TINY, 1.5, None),
    (LEARN, VECTOR, 10, 8),
    (LEARN, TINY, 6, None),
    (SAMPLE_WINDOWS, VECTOR, None, None),
)


def rows(settings: Settings) -> Iterator[Row]:
    for work, workload, over_fastest, over_cpprb in CASES:
        name = f"{work.name}, {workload.name}"
        if not settings.wants(name):
            continue
        row = _compare(settings, name, work, settings.scaled(workload))
        row.against_fastest_peer(over_fastest)
        yield row.expect_lead("cpprb", over_cpprb) if over_cpprb else row


def _compare(settings: Settings, name: str, work: Work, workload: Workload) -> Row:
    sizes = [work.count] if work.count else []
    with (
        work.full_table(workload) as replay,
        work.call(replay, workload) as call,
        peers.turns(settings.peers, work.kind, workload, *sizes) as theirs,
    ):
        return settings.times("small items", name, {OURS: repeated(call)} | theirs)
