"""Full tables of our own, and the calls that are timed on them.

scripts/compare-benchmarks runs this file on old revisions too, so it imports only public names.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from benchmarks.workloads.items import (
    BETA,
    EPISODE,
    WINDOW,
    Call,
    Workload,
    episode_ends,
    nested,
    priorities,
)
from shmreplay import Server, Spec, TableHandle, Transitions, Windows


def settle(replay: TableHandle) -> None:
    """Waits until the coordinator has turned the table's memory into huge pages, if it can."""
    time.sleep(0.15)
    while replay._attached().core.usage()["huge_pages_due"]:
        time.sleep(0.05)


def fill(replay: TableHandle, workload: Workload) -> None:
    prioritized = replay.info.sampler_options.HasField("prioritized")
    for chunk in workload.chunks():
        count = len(next(iter(chunk.values())))
        replay.extend(nested(chunk), priorities(count) if prioritized else None)
    settle(replay)


def fill_by_steps(replay: TableHandle, workload: Workload, num_envs: int = 1024) -> None:
    """Fills a table of transitions, and goes on until half of them have been replaced."""
    with stepping(replay, workload, num_envs) as step:
        for _ in range(10 + 3 * workload.capacity // (2 * num_envs)):
            step()
    settle(replay)


@contextlib.contextmanager
def full_table(workload: Workload, prioritized: bool = False) -> Iterator[TableHandle]:
    with Server([workload.table(prioritized=prioritized)]) as server:
        replay = server.attach("replay")
        fill(replay, workload)
        yield replay


@contextlib.contextmanager
def full_transitions(
    workload: Workload, prioritized: bool = False, n_step: int = 1, num_envs: int = 1024
) -> Iterator[TableHandle]:
    fields = workload.fields
    signature = {"observation": Spec(*fields["obs"]), "action": Spec(*fields["action"])}
    table = workload.table(prioritized=prioritized, signature=signature, items=Transitions(n_step))
    with Server([table]) as server:
        replay = server.attach("replay")
        fill_by_steps(replay, workload, num_envs)
        yield replay


@contextlib.contextmanager
def full_windows(workload: Workload) -> Iterator[TableHandle]:
    """Gives windows at every step of episodes that have `workload.capacity` steps in all."""
    episodes = workload.capacity // EPISODE
    sized = workload.resized(episodes * (EPISODE - WINDOW + 1))
    with Server([sized.table(items=Windows(WINDOW))]) as server:
        replay = server.attach("replay")
        steps = nested(workload.items(EPISODE))
        with replay.stream() as stream:
            for _ in range(episodes):
                stream.extend(steps)
                stream.end_episode()
        settle(replay)
        yield replay


def insert(replay: TableHandle, workload: Workload) -> Call:
    """Builds the item's dict in each call, as an actor has to: the fastest peers need none."""
    obs, action, reward, next_obs, done = workload.transition()
    return lambda: replay.insert(
        {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "done": done}
    )


def extend(replay: TableHandle, workload: Workload, count: int) -> Call:
    items = nested(workload.items(count))
    return lambda: replay.extend(items)


def sample(replay: TableHandle, count: int) -> Call:
    return lambda: replay.sample(count)


def learn(replay: TableHandle, workload: Workload) -> Call:
    """Samples and updates, with the importance weights that the peers compute as they sample."""
    batch_size = workload.batch
    new_priorities = priorities(batch_size, 1)

    def call() -> None:
        info = replay.sample(batch_size).info
        info.importance_weights(BETA)
        replay.update_priorities(info.key, new_priorities)

    return call


@contextlib.contextmanager
def stepping(replay: TableHandle, workload: Workload, num_envs: int) -> Iterator[Call]:
    """Opens a stream, and gives a call that writes one step of all its environments."""
    obs, action, reward, next_obs, _ = workload.items(num_envs).values()
    ends = episode_ends(num_envs)

    def call() -> None:
        terminated, truncated = next(ends)
        stream.step(action, reward, next_obs, terminated, truncated)

    with replay.stream(num_envs, autoreset="next_step") as stream:
        stream.start(obs)
        yield call
