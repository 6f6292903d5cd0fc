"""What a table costs in memory, and how its speed holds up as it grows."""

from __future__ import annotations

import contextlib
import multiprocessing
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import ours
from benchmarks.results import OURS, Check, Row
from benchmarks.settings import Settings
from benchmarks.timing import Figure, Turn
from benchmarks.workloads import ATARI, VECTOR, Workload, nested
from shmreplay import Server, Spec, TableHandle, Transitions

SIZES = {"100 k": 100_000, "10 M": 10_000_000}
FRAME = (84, 84)
FRAMES, EPISODE = 100_000, 1_000


def rows(settings: Settings) -> Iterator[Row]:
    yield index_memory(settings)
    yield frame_memory(settings)
    for kind in ("uniform", "prioritized", "windows"):
        yield sample_time(settings, kind)
    yield first_lap(settings)


def bytes_taken(replay: TableHandle) -> int:
    usage = replay._attached().core.usage()
    return usage["index_bytes"] + usage["rows_bytes"] + usage["arena_bytes"]


def index_memory(settings: Settings) -> Row:
    workload = settings.scaled(VECTOR)
    row = Row("memory beyond the payload, vector", "B an item", {})
    for side, prioritized in (("uniform", False), ("prioritized", True)):
        with ours.full_table(workload, prioritized) as replay:
            replay.sample(workload.batch)
            extra = bytes_taken(replay) / workload.capacity - workload.item_bytes
        row.figures[side] = Figure.of([extra])
        row.checks.append(Check(side, extra, at_most=96))
    return row


def frame_memory(settings: Settings) -> Row:
    workload = settings.scaled(Workload("frames", {"frame": (FRAME, "uint8")}, FRAMES, 32))
    signature = {"observation": Spec(FRAME, "uint8"), "action": Spec((), "int64")}
    table = workload.table(signature=signature, items=Transitions(n_step=3, frame_stack=4))
    frame = workload.item()["frame"]
    with Server([table]) as server:
        replay = server.attach("replay")
        with replay.stream() as stream:
            for step in range(2 * workload.capacity):
                if step % EPISODE == 0:
                    stream.start(frame)
                stream.step(0, 1.0, frame, (step + 1) % EPISODE == 0, False)
        ours.settle(replay)
        sizes = {OURS: bytes_taken(replay) / len(replay), "raw frame": frame.nbytes}
    figures = {side: Figure.of([size]) for side, size in sizes.items()}
    return Row("84x84 frames as 3-step 4-stacks", "B an item", figures).within(
        OURS, "raw frame", 1.1
    )


def sample_time(settings: Settings, kind: str) -> Row:
    """Only the samples are timed, and one item goes in before each."""
    item = nested(VECTOR.item())
    turns = {}
    with contextlib.ExitStack() as tables:
        for label, size in SIZES.items():
            workload = settings.scaled(VECTOR.resized(size))
            if kind == "windows":
                replay = tables.enter_context(ours.full_windows(workload))
                write, batch_size = tables.enter_context(replay.stream()).append, ours.WINDOWS
            else:
                replay = tables.enter_context(ours.full_table(workload, kind == "prioritized"))
                write, batch_size = replay.insert, workload.batch
            turns[label] = _sampling_between_writes(replay, batch_size, write, item)
        return settings.times(f"sample time by size, {kind}", turns).within("10 M", "100 k", 3)


def _sampling_between_writes(replay: TableHandle, batch_size: int, write: Any, item: Any) -> Turn:
    def turn(calls: int = 2000) -> float:
        seconds = 0.0
        for _ in range(calls):
            write(item)
            began = time.perf_counter()
            replay.sample(batch_size)
            seconds += time.perf_counter() - began
        return seconds / calls

    return turn


def _laps(replay: TableHandle, item: Any, capacity: int, results: Any) -> None:
    for _ in range(3):
        began = time.perf_counter()
        for _ in range(capacity):
            replay.insert(item)
        results.put((time.perf_counter() - began) / capacity)


def first_lap(settings: Settings) -> Row:
    workload = settings.scaled(ATARI)
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    laps = []
    with ours.full_table(workload) as replay:
        for _ in range(settings.rounds(5)):
            arguments = (replay, nested(workload.item()), workload.capacity, results)
            actor = context.Process(target=_laps, args=arguments)
            actor.start()
            laps.append([results.get(timeout=120) for _ in range(3)])
            actor.join()
    first, _, third = np.transpose(laps).tolist()
    row = Row.of_times(
        "insert by a new actor, atari",
        {"first lap": Figure.of(first), "third lap": Figure.of(third)},
    )
    return row.within("first lap", "third lap", 2)
