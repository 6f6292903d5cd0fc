"""The replay for DreamerV3, beside its own. $DREAMERV3 names a checkout of DreamerV3."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness.results import OURS, Row, factor
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure, repeated
from benchmarks.workloads import atari_recordings, ours
from shmreplay.integrations.dreamer import Replay

PEER = "DreamerV3"
COMPRESSED = "shmreplay, compressed"
BATCH, LENGTH, WORKERS = 16, 65, 16
LATENTS = {"dyn/deter": (8192,), "dyn/stoch": (32, 64)}  # of its default model: 40 KB
GAME = "Seaquest"
# Each row, and the least that the peer's time over ours should be.
TARGETS = {"add a step": 5.0, f"sample {BATCH} sequences of {LENGTH}": 1.3, "update them": 0.8}
MEMORY = "memory a step"


def rows(settings: Settings) -> Iterator[Row]:
    if not settings.wants(*TARGETS, MEMORY):
        return
    capacity = 2000 if settings.quick else 32_000
    replays = {OURS: Replay(LENGTH, capacity), COMPRESSED: Replay(LENGTH, capacity, compress=True)}
    if "DREAMERV3" in os.environ:
        replays[PEER] = _own_replay_class(os.environ["DREAMERV3"])(LENGTH, capacity)
    frames = atari_recordings.recording(GAME).frames
    calls = {side: _calls(replay, frames, capacity) for side, replay in replays.items()}

    for place, (name, at_least) in enumerate(TARGETS.items()):
        turns = {side: repeated(own[place], 0.1) for side, own in calls.items()}
        yield _with_lead(settings.times("dreamer", name, turns)).expect_lead(PEER, at_least)
    steps = capacity + WORKERS * (LENGTH - 1)
    sizes = {side: replay.stats()["ram_gb"] * 2**30 / steps for side, replay in replays.items()}
    figures = {side: Figure.of([size]) for side, size in sizes.items()}
    yield _with_lead(Row("dreamer", MEMORY, "B", figures))


def _with_lead(row: Row) -> Row:
    if PEER in row.figures:
        row.notes["Gain"] = factor(row.ratio(PEER))
    return row


def _own_replay_class(checkout: str) -> Any:
    """Imports that one module, without the package around it, which needs JAX."""
    spec = importlib.machinery.ModuleSpec("dreamer_core", None, is_package=True)
    spec.submodule_search_locations = [os.path.join(checkout, "embodied", "core")]
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module("dreamer_core.replay").Replay


def _calls(replay: Any, frames: np.ndarray, capacity: int) -> list[Callable[[], object]]:
    """Fills a replay, and returns its add, its sample and its update."""
    random = np.random.default_rng(0)
    latents = {key: random.random(shape, np.float32) for key, shape in LATENTS.items()}
    flags = {key: np.array(False) for key in ("is_first", "is_last", "is_terminal")}
    common = {"action": np.array(0, np.int32), "reward": np.array(0, np.float32)} | flags | latents
    # Each worker plays its own stretch of the recording.
    stretches = frames.reshape(WORKERS, -1, *frames.shape[1:], 1)
    steps = itertools.cycle(
        (common | {"image": stretches[worker, time]}, worker)
        for time in range(stretches.shape[1])
        for worker in range(WORKERS)
    )

    def add() -> None:
        replay.add(*next(steps))

    for _ in range(capacity + WORKERS * LENGTH):
        add()
    if isinstance(replay, Replay):
        assert replay._table is not None
        ours.settle(replay._table)

    shape = (BATCH, LENGTH - 1)
    new_latents = {key: random.random((*shape, *own), np.float32) for key, own in LATENTS.items()}
    step_ids: list[np.ndarray] = []

    def sample() -> None:
        step_ids.append(replay.sample(BATCH)["stepid"][:, 1:])

    # No step is added between the two rows, so each update finds all of its steps.
    batches = itertools.count()

    def update() -> None:
        replay.update({"stepid": step_ids[next(batches) % len(step_ids)]} | new_latents)

    return [add, sample, update]
