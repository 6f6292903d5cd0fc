"""What a claim costs over a sample, and what versions and expiry cost."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator

from benchmarks.harness.results import Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Turn, repeated
from benchmarks.workloads import ours
from benchmarks.workloads.items import VECTOR, Workload, nested
from shmreplay import Server, Table, TableHandle, Windows, rate_limiters, selectors

BATCH = 32
TOKENS = Workload("32 KB", {"tokens": ((8192,), "int32")}, capacity=2048, batch=BATCH)
# Each workload's queue, and the most that a claim may cost over a sample.
QUEUES = [(VECTOR.resized(32_768), 2.0), (TOKENS, 1.1)]
LONG_WINDOW = 4096


def rows(settings: Settings) -> Iterator[Row]:
    yield from _claiming(settings)
    yield from _writing_versions(settings)


def _claiming(settings: Settings) -> Iterator[Row]:
    for workload, at_most in QUEUES:
        name = f"take {BATCH} {workload.name} items from a queue"
        if not settings.wants(name):
            continue
        with Server([_queue(workload)]) as server:
            queue = server.attach("replay")
            turns = {
                "`claim` and commit": _draining(queue, workload, _claim_and_commit),
                "`sample`": _draining(queue, workload, _sample),
            }
            yield settings.times("claims", name, turns, rounds=31).with_ratio(*turns, at_most)


def _queue(workload: Workload) -> Table:
    limiter = rate_limiters.Queue(workload.capacity)
    return workload.table(sampler=selectors.Fifo(), rate_limiter=limiter, max_times_sampled=1)


def _claim_and_commit(queue: TableHandle) -> object:
    with queue.claim(BATCH) as claim:
        return claim.data


def _sample(queue: TableHandle) -> object:
    return queue.sample(BATCH).data


def _draining(
    queue: TableHandle, workload: Workload, take: Callable[[TableHandle], object]
) -> Turn:
    """Makes a turn that fills the queue, and then times the batches that empty it."""
    items = nested(workload.items(workload.capacity))
    batches = workload.capacity // BATCH

    def turn() -> float:
        queue.extend(items)
        began = time.perf_counter()
        for _ in range(batches):
            take(queue)
        return (time.perf_counter() - began) / batches

    return turn


def _writing_versions(settings: Settings) -> Iterator[Row]:
    fields = VECTOR.fields | {"policy": ((), "int64")}
    workload = settings.scaled(Workload("versioned", fields, 100_000, BATCH))
    cases = {
        "extend a full table by 256 items": None,
        f"extend an episode by 256 steps, in windows of {LONG_WINDOW:,}": Windows(LONG_WINDOW),
    }
    for name in filter(settings.wants, cases):
        with (
            _writing(workload, cases[name], "policy") as versioned,
            _writing(workload, cases[name], None) as plain,
        ):
            turns = {"With `version`": repeated(versioned), "Without": repeated(plain)}
            yield settings.times("versions", name, turns).with_ratio(*turns)


@contextlib.contextmanager
def _writing(
    workload: Workload, items: Windows | None, version: str | None
) -> Iterator[Callable[[], object]]:
    """Gives a write into a full table. Each write has a version above that of the last."""
    with Server([workload.table(items=items, version=version)]) as server:
        replay = server.attach("replay")
        with replay.stream() if items else contextlib.nullcontext(replay) as writer:
            writer.extend(workload.items(workload.capacity + LONG_WINDOW))
            ours.settle(replay)
            batch, versions = workload.items(256), itertools.count(256)

            def write() -> object:
                batch["policy"].fill(next(versions))
                return writer.extend(batch)

            yield write
