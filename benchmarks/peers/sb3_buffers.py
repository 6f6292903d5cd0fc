"""Stable-Baselines3's buffer, with its handling of time limits off, which is its fastest set-up."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks.workloads.items import Call, Workload, episode_ends


def full_buffer(workload: Workload, num_envs: int) -> Any:
    spaces = [Box(0, 1, workload.fields[name][0]) for name in ("obs", "action")]
    buffer = ReplayBuffer(
        workload.capacity, *spaces, "cpu", num_envs, handle_timeout_termination=False
    )
    # Filled in place, since a million calls of `add` take seconds.
    random = np.random.default_rng(0)
    for array in (buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards):
        random.random(dtype=np.float32, out=array)
    buffer.dones.fill(0)
    buffer.timeouts.fill(0)
    buffer.full = True
    return buffer


def insert(workload: Workload) -> Call:
    return extend(workload, 1)


def extend(workload: Workload, count: int) -> Call:
    """Writes a step of `count` environments, which is its only way to write a batch."""
    buffer = full_buffer(workload, count)
    obs, action, reward, next_obs, done = workload.items(count).values()
    return lambda: buffer.add(obs, next_obs, action, reward, done, None)


def step(workload: Workload, num_envs: int) -> Call:
    buffer = full_buffer(workload, num_envs)
    obs, action, reward, next_obs, _ = workload.items(num_envs).values()
    ends = episode_ends(num_envs)

    def call() -> None:
        terminated, _ = next(ends)
        buffer.add(obs, next_obs, action, reward, terminated, None)

    return call


def sample(workload: Workload) -> Call:
    """Leaves the batch in NumPy arrays, as ours is, where SB3 would copy it into tensors."""
    buffer = full_buffer(workload, 1)
    buffer.to_torch = lambda array: array
    count = workload.batch
    return lambda: buffer.sample(count)
