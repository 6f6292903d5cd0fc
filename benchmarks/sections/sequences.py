"""What transitions and long windows cost, beside our own simplest case."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.harness.results import Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import repeated
from benchmarks.workloads import ours
from benchmarks.workloads.items import VECTOR, Workload
from shmreplay import Server, Windows

SHORT_WINDOW, LONG_WINDOW = 8, 4_096
AT_MOST = 2


def rows(settings: Settings) -> Iterator[Row]:
    yield from _sampling_transitions(settings)
    yield from _writing_windows(settings)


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


def _writing_windows(settings: Settings) -> Iterator[Row]:
    workload = settings.scaled(VECTOR.resized(100_000))
    writes = {
        "append one step": ("append", workload.item()),
        "extend an episode by 256 steps": ("extend", workload.items(256)),
    }
    if not settings.wants(*writes):
        return
    with _stream(workload, LONG_WINDOW) as long, _stream(workload, SHORT_WINDOW) as short:
        for name in filter(settings.wants, writes):
            method, steps = writes[name]
            turns = {
                f"Windows of {LONG_WINDOW:,}": repeated(partial(getattr(long, method), steps)),
                f"Windows of {SHORT_WINDOW}": repeated(partial(getattr(short, method), steps)),
            }
            yield settings.times("long windows", name, turns).with_ratio(*turns, AT_MOST)


@contextlib.contextmanager
def _stream(workload: Workload, length: int) -> Iterator[Any]:
    """Gives a stream in one long episode, so that each step adds a window to a full table."""
    with Server([workload.table(items=Windows(length))]) as server:
        replay = server.attach("replay")
        with replay.stream() as stream:
            stream.extend(workload.items(workload.capacity + length))
            ours.settle(replay)
            yield stream
