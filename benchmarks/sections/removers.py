"""Writing to a full table whose remover scatters the free rows, beside one that is a ring."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from benchmarks.harness.results import Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import repeated
from benchmarks.workloads import ours
from benchmarks.workloads.items import VECTOR, Call, Workload, nested, priorities
from shmreplay import Server, TableHandle, selectors

REMOVERS = (selectors.Fifo, selectors.Uniform, selectors.MinHeap)
BATCH = 1024


def rows(settings: Settings) -> Iterator[Row]:
    works = {"insert one": _insert, f"extend by {BATCH:,}": _extend}
    if not settings.wants(*works):
        return
    workload = settings.scaled(VECTOR)
    with contextlib.ExitStack() as stack:
        tables = {}
        for remover in REMOVERS:
            server = stack.enter_context(Server([workload.table(remover=remover())]))
            replay = server.attach("replay")
            extend = _extend(replay, workload, rising := _rising_priorities(workload))
            for _ in range(2 * workload.capacity // BATCH):  # the second lap scatters the items
                extend()
            ours.settle(replay)
            tables[f"`{remover.__name__}`"] = (replay, workload, rising)
        for name in filter(settings.wants, works):
            turns = {side: repeated(works[name](*table)) for side, table in tables.items()}
            yield settings.times("removers", name, turns)


def _rising_priorities(workload: Workload) -> Iterator[float]:
    """Yields a base for each batch's priorities, which rises by 1 as the table turns over.

    Without it a heap would soon evict nothing but the items that had just come.
    """
    return itertools.count(0.0, BATCH / workload.capacity)


def _extend(replay: TableHandle, workload: Workload, bases: Iterator[float]) -> Call:
    items, spread = nested(workload.items(BATCH)), priorities(BATCH)
    return lambda: replay.extend(items, spread + next(bases))


def _insert(replay: TableHandle, workload: Workload, bases: Iterator[float]) -> Call:
    item, spread = nested(workload.item()), priorities(BATCH)
    each = itertools.chain.from_iterable((spread + base).tolist() for base in bases)
    return lambda: replay.insert(item, next(each))
