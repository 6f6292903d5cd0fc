"""Large items in one process, beside the peers and a bare copy loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from benchmarks.harness.results import COPY_LOOP, OURS, Check, Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import repeated
from benchmarks.peers.copy_loop import CopyLoop
from benchmarks.peers.turns import peer_turns
from benchmarks.workloads import ours
from benchmarks.workloads.items import ATARI, IMAGE, Workload
from benchmarks.workloads.work import INSERT, SAMPLE, Work, extend_by

# These store only transitions that have two observations, which these workloads do not.
UNSUITED_PEERS = ("Numba", "rlox", "SB3")
# The work, its items, and the target for our time over the copy loop's.
CASES = (
    (SAMPLE, IMAGE, 1.15),
    (extend_by(400), IMAGE, 1.15),
    (SAMPLE, ATARI, 1.15),
    (INSERT, ATARI, None),
)


def rows(settings: Settings) -> Iterator[Row]:
    for work, workload, at_most in CASES:
        name = f"{work.name}, {workload.name}"
        if not settings.wants(name):
            continue
        row = _compare(settings, name, work, settings.scaled(workload)).against_fastest_peer()
        if at_most:
            ratio = row.ratio(OURS, COPY_LOOP)
            row.checks.append(Check("ours / copy loop", ratio, at_most=at_most))
        yield row
    name = f"borrow {ATARI.batch} items"
    if settings.wants(name):
        yield _borrowing(settings, name)


def _compare(settings: Settings, name: str, work: Work, workload: Workload) -> Row:
    suited = [peer for peer in settings.peers if peer not in UNSUITED_PEERS]
    sizes = [work.count] if work.count else []
    with (
        work.full_table(workload) as replay,
        contextlib.closing(CopyLoop(workload)) as loop,
        peer_turns(suited, work.kind, workload, *sizes) as theirs,
    ):
        if work is SAMPLE:
            call = ours.sample(replay, workload.batch)
            copy = loop.turn("read", workload.batch)
        elif work is INSERT:
            item = workload.item()
            call = lambda: replay.insert(item)  # noqa: E731
            copy = loop.turn("write", 1)
        else:
            call = ours.extend(replay, workload, work.count)
            copy = loop.turn("write", work.count)
        turns = {OURS: repeated(call), **theirs, COPY_LOOP: copy}
        return settings.times("large items", name, turns)


def _borrowing(settings: Settings, name: str) -> Row:
    small_fields = ATARI.fields | {"obs": ((4, 7, 7), "uint8")}
    small = Workload("small", small_fields, ATARI.capacity, ATARI.batch)
    with (
        ours.full_table(settings.scaled(ATARI)) as replay,
        ours.full_table(settings.scaled(small)) as small_replay,
    ):
        turns = {
            "Of 28 KB": repeated(lambda: replay.borrow(ATARI.batch)),
            "Of 209 B": repeated(lambda: small_replay.borrow(ATARI.batch)),
            "`sample`, of 28 KB": repeated(lambda: replay.sample(ATARI.batch)),
        }
        row = settings.times("borrowing", name, turns)
    large, small_side, copied = turns
    row.checks.append(Check("sample / borrow", row.ratio(copied, large), at_least=2))
    row.checks.append(Check("28 KB / 209 B", row.ratio(large, small_side), at_most=1.25))
    return row
