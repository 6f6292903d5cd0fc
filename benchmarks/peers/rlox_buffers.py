"""rlox's buffers, which hold flat float32 transitions."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import rlox

from benchmarks.workloads.items import ALPHA, BETA, Call, Fields, Workload, episode_ends, priorities


def _sizes(workload: Workload) -> tuple[int, int, int]:
    (obs_size,), _ = workload.fields["obs"]
    (action_size,), _ = workload.fields["action"]
    return workload.capacity, obs_size, action_size


def _flat(items: Fields) -> tuple[Any, ...]:
    """Gives the arguments of `push_batch`. They are made outside the clock, which favours rlox."""
    floats = [items[name].ravel() for name in ("obs", "next_obs", "action", "reward")]
    terminated = items["done"].view(np.uint8)
    return *floats, terminated, np.zeros_like(terminated)


def full_buffer(workload: Workload) -> Any:
    buffer = rlox.ReplayBuffer(*_sizes(workload))
    for chunk in workload.chunks():
        buffer.push_batch(*_flat(chunk))
    return buffer


def insert(workload: Workload) -> Call:
    buffer = full_buffer(workload)
    obs, action, reward, next_obs, done = workload.transition()
    return lambda: buffer.push(obs, action, reward, done, False, next_obs)


def extend(workload: Workload, count: int) -> Call:
    buffer = full_buffer(workload)
    arguments = _flat(workload.items(count))
    return lambda: buffer.push_batch(*arguments)


def step(workload: Workload, num_envs: int) -> Call:
    buffer = full_buffer(workload)
    obs, next_obs, action, reward, _, _ = _flat(workload.items(num_envs))
    ends = episode_ends(num_envs)

    def call() -> None:
        terminated, truncated = next(ends)
        buffer.push_batch(
            obs, next_obs, action, reward, terminated.view(np.uint8), truncated.view(np.uint8)
        )

    return call


def sample(workload: Workload) -> Call:
    buffer = full_buffer(workload)
    count, seeds = workload.batch, itertools.count()
    return lambda: buffer.sample(count, next(seeds))


def learn(workload: Workload) -> Call:
    buffer = rlox.PrioritizedReplayBuffer(*_sizes(workload), ALPHA, BETA)
    obs, action, reward, next_obs, done = workload.transition()
    for priority in priorities(workload.capacity).tolist():
        buffer.push(obs, action, reward, done, False, next_obs, priority)
    count, seeds = workload.batch, itertools.count()
    new_priorities = priorities(count, 1)

    def call() -> None:
        batch = buffer.sample(count, next(seeds))
        buffer.update_priorities(batch["indices"], new_priorities)

    return call
