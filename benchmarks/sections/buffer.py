"""`ReplayBuffer`, beside a stream and a handle of a declared table, and beside the NumPy ring."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from benchmarks.harness.results import RING, Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import repeated
from benchmarks.peers import numpy_ring
from benchmarks.workloads import ours
from benchmarks.workloads.items import VECTOR, Call, Workload, episode_ends
from shmreplay import ReplayBuffer, Spec

TABLE = "replay buffer"
BUFFER, STREAM = "`ReplayBuffer`", "Stream and handle"
MANY = 1024
ADD_ONE, ADD_MANY, SAMPLE = "add one step", f"add a step of {MANY:,} environments", "sample 256"
# The buffer alone is given each observation twice, and compares the two.
AT_MOST = {ADD_ONE: 1.2, ADD_MANY: 1.4, SAMPLE: 1.1}


def rows(settings: Settings) -> Iterator[Row]:
    workload = settings.scaled(VECTOR)
    for num_envs, names in ((None, [ADD_ONE]), (MANY, [ADD_MANY, SAMPLE])):
        if not settings.wants(*names):
            continue
        with _sides(workload, num_envs) as (adds, samples):
            for name in filter(settings.wants, names):
                calls = samples if name == SAMPLE else adds
                turns = {side: repeated(call) for side, call in calls.items()}
                if RING not in settings.peers:
                    del turns[RING]
                yield settings.times(TABLE, name, turns).with_ratio(BUFFER, STREAM, AT_MOST[name])


@contextlib.contextmanager
def _sides(workload: Workload, num_envs: int | None) -> Iterator[list[dict[str, Call]]]:
    """Gives each side's call that adds a step, and then each side's that samples. All are full."""
    ring = numpy_ring.full_ring(workload)
    with (
        ReplayBuffer(workload.capacity, _environment(workload, num_envs)) as replay,
        ours.full_transitions(workload) as table,
        table.stream(num_envs, autoreset="next_step") as stream,
    ):
        ours.fill_by_steps(replay, workload)
        first, action, reward, second, _ = (
            workload.items(num_envs).values() if num_envs else workload.transition()
        )
        write = ring.extend if num_envs else ring.add_transition
        buffer_steps, stream_steps, ring_steps = (_steps(first, second, num_envs) for _ in range(3))
        stream.start(first)

        def add() -> None:
            before, after, terminated, truncated = next(buffer_steps)
            replay.add(before, action, reward, after, terminated, truncated)

        def step() -> None:
            _, after, terminated, truncated = next(stream_steps)
            stream.step(action, reward, after, terminated, truncated)

        def add_to_ring() -> None:
            before, after, terminated, _ = next(ring_steps)
            write(before, action, reward, after, terminated)

        count = workload.batch
        samples = {BUFFER: ours.sample(replay, count), STREAM: ours.sample(table, count)}
        samples[RING] = lambda: ring.sample(count)
        yield [{BUFFER: add, STREAM: step, RING: add_to_ring}, samples]


def _environment(workload: Workload, num_envs: int | None) -> Any:
    """Makes what a buffer reads of a vector environment, or None for a single one."""
    return num_envs and SimpleNamespace(
        single_observation_space=Spec(*workload.fields["obs"]),
        single_action_space=Spec(*workload.fields["action"]),
        num_envs=num_envs,
        metadata={"autoreset_mode": "next_step"},
    )


def _steps(first: Any, second: Any, num_envs: int | None) -> Iterator[tuple[Any, ...]]:
    """Yields both observations and both flags of steps that each follow the one before."""
    ends = itertools.islice(episode_ends(num_envs), 3000) if num_envs else [(False, False)] * 2
    pairs = itertools.cycle([(first, second), (second, first)])
    return itertools.cycle([(*next(pairs), *flags) for flags in ends])
