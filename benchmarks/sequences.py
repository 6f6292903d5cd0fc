"""What transitions and long windows cost, beside our own simplest case."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from benchmarks import ours
from benchmarks.results import Row
from benchmarks.settings import Settings
from benchmarks.timing import repeated
from benchmarks.workloads import VECTOR, Call, Workload
from shmreplay import Server, Windows

SHORT_WINDOW, LONG_WINDOW = 8, 4_096
AT_MOST = 2


def rows(settings: Settings) -> Iterator[Row]:
    yield from _sampling_transitions(settings)
    name = "append a step to a table of windows"
    if settings.wants(name):
        workload = settings.scaled(VECTOR.resized(100_000))
        with _appending(workload, LONG_WINDOW) as long, _appending(workload, SHORT_WINDOW) as short:
            turns = {
                f"Length {LONG_WINDOW:,}": repeated(long),
                f"Length {SHORT_WINDOW}": repeated(short),
            }
            yield settings.times("long windows", name, turns).with_ratio(*turns, AT_MOST)


def _sampling_transitions(settings: Settings) -> Iterator[Row]:
    counts = {f"sample {count:,} transitions": count for count in (256, 32_768)}
    if not settings.wants(*counts):
        return
    workload = settings.scaled(VECTOR)
    with ours.full_transitions(workload, n_step=3) as steps, ours.full_table(workload) as plain:
        for name in filter(settings.wants, counts):
            turns = {
                "3-step `Transitions`": repeated(ours.sample(steps, counts[name])),
                "Plain table": repeated(ours.sample(plain, counts[name])),
            }
            yield settings.times("transitions", name, turns).with_ratio(*turns, AT_MOST)


@contextlib.contextmanager
def _appending(workload: Workload, length: int) -> Iterator[Call]:
    """Gives a call that adds a step to one long episode, and so a window to a full table."""
    step = workload.item()
    with Server([workload.table(items=Windows(length))]) as server:
        replay = server.attach("replay")
        with replay.stream() as stream:
            stream.extend(workload.items(workload.capacity + length))
            ours.settle(replay)
            yield lambda: stream.append(step)
