"""What an incremental save writes and takes beside a whole one, on the disk that holds $TMPDIR."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.results import Check, Row, factor, number
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure
from benchmarks.workloads import atari_recordings
from benchmarks.workloads.items import ATARI, VECTOR, Workload, episode_ends, nested, priorities
from shmreplay import Server, Spec, TableHandle, Transitions, checkpoint, selectors

WHOLE, INCREMENTAL = "Whole", "Incremental"
ENVS = 64
GAME = "Seaquest"
# The target: this share of the item data, and so many bytes an item.
MOST_SHARE, MOST_BYTES_AN_ITEM = 0.02, 24

Add = Callable[[int], None]
"""Writes that many more items or steps."""


def rows(settings: Settings) -> Iterator[Row]:
    vector = {"observation": Spec(*VECTOR.fields["obs"]), "action": Spec(*VECTOR.fields["action"])}
    stacks = {"observation": Spec(*ATARI.fields["obs"]), "action": Spec((), "int64")}
    stacked = Transitions(3, frame_stack=atari_recordings.STACK, stack_axis=0)
    # The name, the items, how they are written, and how the table differs from the usual one.
    cases: list[tuple[str, Workload, Any, dict[str, Any]]] = [
        ("vector items", VECTOR, _items, {}),
        (
            "vector items, Uniform remover",
            VECTOR.resized(200_000),
            _items,
            {"remover": selectors.Uniform()},
        ),
        (
            "3-step vector transitions",
            VECTOR,
            _steps,
            {"items": Transitions(3), "signature": vector},
        ),
        ("atari items", ATARI.resized(10_000), _items, {}),
    ]
    if not settings.quick:  # a first run has to record the game
        changes = {"items": stacked, "signature": stacks, "compress": True}
        cases.append((f"compressed {GAME} steps", ATARI.resized(18_000), _game_steps, changes))
    for kind, whole, writing, changes in cases:
        workload = settings.scaled(whole)
        name = f"{workload.capacity:,} {kind}"
        if not settings.wants(name):
            continue
        table = workload.table(prioritized=True, **changes)
        with Server([table]) as server, tempfile.TemporaryDirectory() as folder:
            replay = server.attach("replay")
            with writing(replay, workload) as add:
                yield _measure(name, replay, add, Path(folder), settings.rounds(3))


@contextlib.contextmanager
def _items(replay: TableHandle, workload: Workload) -> Iterator[Add]:
    """Gives a call that adds items."""
    seeds = itertools.count()
    at_once = (32 << 20) // workload.item_bytes

    def add(count: int) -> None:
        for first in range(0, count, at_once):
            replay.extend(nested(workload.items(min(at_once, count - first), next(seeds))))

    yield add


@contextlib.contextmanager
def _steps(replay: TableHandle, workload: Workload) -> Iterator[Add]:
    """Gives a call that adds steps of many environments."""
    random, ends = np.random.default_rng(0), episode_ends(ENVS)

    def values(field: str) -> Any:
        return random.random((ENVS, *workload.fields[field][0]), np.float32)

    def add(count: int) -> None:
        for _ in range(max(1, count // ENVS)):
            stream.step(values("action"), values("reward"), values("obs"), *next(ends))

    with replay.stream(ENVS, autoreset="next_step") as stream:
        stream.start(values("obs"))
        yield add


@contextlib.contextmanager
def _game_steps(replay: TableHandle, _: Workload) -> Iterator[Add]:
    """Gives a call that adds the next steps of a real game."""
    steps = atari_recordings.recording(GAME).steps()

    def add(count: int) -> None:
        for step in itertools.islice(steps, count):
            if step.is_first:
                stream.start(step.observation)
            ends = (step.terminated, step.truncated)
            stream.step(step.action, step.reward, step.next_observation, *ends)

    with replay.stream() as stream:
        yield add


def _sizes(folder: Path) -> dict[tuple[int, int], int]:
    """Gives the size of each file, by its inode and its time, which a hard link keeps."""
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return {(file.st_ino, file.st_mtime_ns): file.st_size for file in files}


def _save(replay: TableHandle, path: Path, *, incremental: bool) -> tuple[float, int]:
    """Returns the seconds that a save takes, and the bytes that it writes."""
    before = _sizes(path)
    began = time.perf_counter()
    replay.save(path, incremental=incremental)
    seconds = time.perf_counter() - began
    return seconds, sum(size for file, size in _sizes(path).items() if file not in before)


def _measure(name: str, replay: TableHandle, add: Add, folder: Path, rounds: int) -> Row:
    capacity = replay.info.max_size
    add(capacity + capacity // 20)
    replay.save(folder / INCREMENTAL, incremental=True)
    saves: dict[str, list[tuple[float, int]]] = {WHOLE: [], INCREMENTAL: []}
    for turn in range(rounds):
        add(capacity // 100)
        for _ in range(capacity // 1000):
            replay.sample(100)
        replay.update_priorities(replay.keys(), priorities(len(replay), turn))
        for side, results in saves.items():
            results.append(_save(replay, folder / side, incremental=side == INCREMENTAL))
    seconds = {side: Figure.of([taken for taken, _ in found]) for side, found in saves.items()}
    written = {side: max(size for _, size in found) for side, found in saves.items()}
    item_data = checkpoint.Checkpoint(folder / WHOLE).table().nbytes
    allowed = MOST_SHARE * item_data + MOST_BYTES_AN_ITEM * len(replay)
    row = Row("incremental", name, "s", seconds)
    row.notes["Ratio"] = factor(row.ratio(WHOLE, INCREMENTAL))
    for side, size in written.items():
        row.notes[f"{side}, MB written"] = number(size / 1e6)
    share_of_allowed = written[INCREMENTAL] / allowed
    row.checks.append(Check("bytes written / allowed", share_of_allowed, at_most=1))
    row.checks.append(Check("whole / incremental", row.ratio(WHOLE, INCREMENTAL), at_least=3))
    return row
