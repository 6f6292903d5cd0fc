"""Full tables of our own."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.workloads import Workload, nested, priorities
from shmreplay import Server, TableHandle, Windows

EPISODE, WINDOW, WINDOWS = 123, 32, 8


def settle(replay: TableHandle) -> None:
    """Waits until the coordinator has turned the table's memory into huge pages, if it can."""
    time.sleep(0.15)
    while replay._attached().core.usage()["huge_pages_due"]:
        time.sleep(0.05)


@contextlib.contextmanager
def full_table(workload: Workload, prioritized: bool = False, **changes: Any) -> Iterator[Any]:
    with Server([workload.table(prioritized=prioritized, **changes)]) as server:
        replay = server.attach("replay")
        for chunk in workload.chunks():
            replay.extend(nested(chunk), priorities(len(next(iter(chunk.values())))))
        settle(replay)
        yield replay


@contextlib.contextmanager
def full_windows(
    workload: Workload, length: int = WINDOW, episode: int = EPISODE, **changes: Any
) -> Iterator[Any]:
    """Windows at every step of episodes that have `workload.capacity` steps in all."""
    episodes = workload.capacity // episode
    sized = workload.resized(episodes * (episode - length + 1))
    with Server([sized.table(items=Windows(length), **changes)]) as server:
        replay = server.attach("replay")
        steps = nested(workload.items(episode))
        with replay.stream() as stream:
            for _ in range(episodes):
                stream.extend(steps)
                stream.end_episode()
        settle(replay)
        yield replay


def learner_step(replay: TableHandle, batch_size: int, beta: float) -> Any:
    """With importance weights, because the peers compute them inside their `sample`."""
    new_priorities = np.asarray(priorities(batch_size, 1))

    def step() -> None:
        info = replay.sample(batch_size).info
        info.importance_weights(beta)
        replay.update_priorities(info.key, new_priorities)

    return step
