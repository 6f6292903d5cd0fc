"""What a table costs in memory, and how its speed holds up as it grows."""

from __future__ import annotations

import contextlib
import multiprocessing
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.results import Row, measured
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure, Turn
from benchmarks.workloads import ours
from benchmarks.workloads.items import ATARI, VECTOR, WINDOWS, Workload, nested
from shmreplay import Server, Spec, TableHandle, Transitions

SIZES = {"10 M items": 10_000_000, "100,000 items": 100_000}
FRAME = (84, 84)
FRAMES, EPISODE = 100_000, 1_000


def rows(settings: Settings) -> Iterator[Row]:
    cases = {
        "memory beyond a vector item's data, uniform": partial(index_memory, prioritized=False),
        "memory beyond a vector item's data, prioritized": partial(index_memory, prioritized=True),
        "memory for a frame of 7,056 B, as a 3-step transition of 4-stacks": frame_memory,
        "a sample between inserts, uniform": partial(sample_time, kind="uniform"),
        "a sample between inserts, prioritized": partial(sample_time, kind="prioritized"),
        "a sample between inserts, windows": partial(sample_time, kind="windows"),
        "an atari insert by a new actor": first_lap,
    }
    for name, measure in cases.items():
        if settings.wants(name):
            yield measure(settings, name)


def index_memory(settings: Settings, name: str, prioritized: bool) -> Row:
    workload = settings.scaled(VECTOR)
    with ours.full_table(workload, prioritized) as replay:
        replay.sample(workload.batch)
        extra = replay.info.allocated_bytes / workload.capacity - workload.item_bytes
    return measured("memory", name, "B an item", Figure.of([extra]), at_most=96)


def frame_memory(settings: Settings, name: str) -> Row:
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
        size = replay.info.allocated_bytes / len(replay)
    return measured("memory", name, "B an item", Figure.of([size]), at_most=1.1 * frame.nbytes)


def sample_time(settings: Settings, name: str, kind: str) -> Row:
    """Times only the samples. One item goes in before each."""
    item = nested(VECTOR.item())
    turns = {}
    with contextlib.ExitStack() as tables:
        for label, size in SIZES.items():
            workload = settings.scaled(VECTOR.resized(size))
            if kind == "windows":
                replay = tables.enter_context(ours.full_windows(workload))
                write, batch_size = tables.enter_context(replay.stream()).append, WINDOWS
            else:
                replay = tables.enter_context(ours.full_table(workload, kind == "prioritized"))
                write, batch_size = replay.insert, workload.batch
            turns[label] = _sampling_between_writes(replay, batch_size, write, item)
        return settings.times("growth", name, turns).with_ratio(*turns, at_most=3)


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


def first_lap(settings: Settings, name: str) -> Row:
    workload = settings.scaled(ATARI)
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    laps = []
    with ours.full_table(workload) as replay:
        for _ in range(settings.rounds(3)):
            arguments = (replay, nested(workload.item()), workload.capacity, results)
            actor = context.Process(target=_laps, args=arguments)
            actor.start()
            laps.append([results.get(timeout=120) for _ in range(3)])
            actor.join()
    first, _, third = np.transpose(laps).tolist()
    seconds = {"First lap of the ring": Figure.of(first), "Third lap": Figure.of(third)}
    return Row.of_times("first lap", name, seconds).with_ratio(*seconds, at_most=2)
