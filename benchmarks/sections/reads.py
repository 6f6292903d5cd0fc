"""What a read costs beyond its copy: the page faults of a large batch, and a disk's extra bytes."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import page_cache
from benchmarks.harness.results import Check, Row, number
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure, repeated
from benchmarks.workloads import ours
from benchmarks.workloads.items import Workload
from shmreplay import Server, Transitions, storage

DRQ = Workload(
    "drq", {"observation": ((3, 84, 84), "uint8"), "action": ((6,), "float32")}, 100_000, 256
)
DRQ_EPISODE = 500
# The rows, and the target for the bytes read over the bytes wanted.
ON_DISK = (
    (Workload("1 KB rows", {"data": ((1024,), "uint8")}, 500_000, 256), 6),
    (Workload("28 KB rows", {"data": ((4, 84, 84), "uint8")}, 20_000, 256), 1.5),
)
# Not the temporary folder, which may be in memory.
DISK_FOLDER = Path(__file__).resolve().parents[2] / "build"


def rows(settings: Settings) -> Iterator[Row]:
    name = f"sample {DRQ.batch}, {DRQ.name}"
    if settings.wants(name):
        yield _large_batches(settings, name, settings.scaled(DRQ))
    for workload, at_most in ON_DISK:
        name = f"cold sample {workload.batch}, {workload.name}"
        if settings.wants(name):
            yield _cold_samples(settings, name, settings.scaled(workload), at_most)


def _large_batches(settings: Settings, name: str, workload: Workload) -> Row:
    frames, actions = workload.items(DRQ_EPISODE).values()
    with Server([workload.table(items=Transitions(n_step=3, frame_stack=3))]) as server:
        replay = server.attach("replay")
        with replay.stream() as stream:
            for _ in range(workload.capacity // DRQ_EPISODE):
                stream.start(frames[0])
                for frame, action in zip(frames, actions, strict=True):
                    stream.step(action, 0.0, frame, False, False)
                stream.end_episode()
        ours.settle(replay)
        out = replay.sample(workload.batch).data
        held = None

        def sample() -> None:
            nonlocal held  # as in a training loop, a batch lives until the next one has come
            held = replay.sample(workload.batch)

        turns = {
            "`sample`": repeated(sample, 0.05),
            "`sample(out=)`": repeated(lambda: replay.sample(workload.batch, out=out), 0.05),
        }
        return settings.times("large batches", name, turns, 21).with_ratio(*turns, at_most=1.1)


def _cold_samples(settings: Settings, name: str, workload: Workload, at_most: float) -> Row:
    DISK_FOLDER.mkdir(exist_ok=True)
    excess, milliseconds = [], []
    with (
        tempfile.TemporaryDirectory(dir=DISK_FOLDER) as folder,
        Server([workload.table(storage=storage.Memmap(folder))]) as server,
    ):
        replay = server.attach("replay")
        ours.fill(replay, workload)
        for _ in range(settings.rounds(11)):
            page_cache.evict(folder)
            read_before, began = page_cache.bytes_read(), time.perf_counter()
            keys = replay.sample(workload.batch).info.key
            milliseconds.append(1e3 * (time.perf_counter() - began))
            wanted = len(np.unique(keys)) * workload.item_bytes
            excess.append((page_cache.bytes_read() - read_before) / wanted)
    figure = Figure.of(excess)
    # Below 1, the cache was not cold, and the figure means nothing.
    checks = [
        Check("read / wanted", figure.median, at_most=at_most),
        Check("the same, which shows a cold cache", figure.median, at_least=1),
    ]
    notes = {"ms": number(Figure.of(milliseconds).median)}
    return Row("cold reads", name, "times", {"Bytes read over bytes wanted": figure}, notes, checks)
