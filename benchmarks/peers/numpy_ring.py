"""The buffer that most RL code writes for itself: a NumPy array for each field, as a ring."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.workloads.items import (
    EPISODE,
    WINDOW,
    WINDOWS,
    Call,
    Fields,
    Workload,
    episode_ends,
)


class Ring:
    def __init__(self, workload: Workload) -> None:
        self.capacity = workload.capacity
        self.arrays = {
            name: np.empty((self.capacity, *shape), dtype)
            for name, (shape, dtype) in workload.fields.items()
        }
        self.columns = tuple(self.arrays.values())
        self.position = 0
        self.random = np.random.default_rng(0)

    def add(self, item: Fields) -> None:
        position = self.position
        for name, array in self.arrays.items():
            array[position] = item[name]
        self.position = (position + 1) % self.capacity

    def add_transition(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        """Does what `add` does, with no dict and no loop."""
        position = self.position
        observations, actions, rewards, next_observations, dones = self.columns
        observations[position] = obs
        actions[position] = action
        rewards[position] = reward
        next_observations[position] = next_obs
        dones[position] = done
        self.position = (position + 1) % self.capacity

    def extend(self, *columns: Any) -> None:
        """Writes a batch, which is given as an array for each field."""
        start, count = self.position, len(columns[0])
        if start + count <= self.capacity:
            rows = slice(start, start + count)
            for array, values in zip(self.columns, columns):  # noqa: B905 (strict costs time)
                array[rows] = values
        else:
            fitting = self.capacity - start
            for array, values in zip(self.columns, columns, strict=True):
                array[start:] = values[:fitting]
                array[: count - fitting] = values[fitting:]
        self.position = (start + count) % self.capacity

    def draw(self, limit: int, count: int) -> Any:
        """Draws indexes below a limit. For a batch, this takes half the time of `integers`."""
        return (self.random.random(count) * limit).astype(np.intp)

    def take(self, rows: Any) -> Fields:
        return {name: array.take(rows, 0) for name, array in self.arrays.items()}

    def sample(self, count: int) -> Fields:
        """Samples from a full ring."""
        return self.take(self.draw(self.capacity, count))


def full_ring(workload: Workload) -> Ring:
    ring = Ring(workload)
    for chunk in workload.chunks():
        ring.extend(*chunk.values())
    return ring


def insert(workload: Workload) -> Call:
    ring = full_ring(workload)
    if "next_obs" not in workload.fields:
        item = workload.item()
        return lambda: ring.add(item)
    obs, action, reward, next_obs, done = workload.transition()
    return lambda: ring.add_transition(obs, action, reward, next_obs, done)


def extend(workload: Workload, count: int) -> Call:
    ring = full_ring(workload)
    columns = tuple(workload.items(count).values())
    return lambda: ring.extend(*columns)


def step(workload: Workload, num_envs: int) -> Call:
    """Keeps the rows of the resets too. A real loop would pay to mask them out."""
    ring = full_ring(workload)
    obs, action, reward, next_obs, _ = workload.items(num_envs).values()
    ends = episode_ends(num_envs)

    def call() -> None:
        terminated, _ = next(ends)
        ring.extend(obs, action, reward, next_obs, terminated)

    return call


def sample(workload: Workload) -> Call:
    ring = full_ring(workload)
    count = workload.batch
    return lambda: ring.sample(count)


def windows(workload: Workload) -> Call:
    """Draws from a list of the steps at which a window can start, as a writer would keep it."""
    ring = full_ring(workload)
    steps = np.arange(workload.capacity - workload.capacity % EPISODE)
    starts = steps[steps % EPISODE <= EPISODE - WINDOW, np.newaxis]
    offsets = np.arange(WINDOW)

    def call() -> Fields:
        chosen = starts.take(ring.draw(len(starts), WINDOWS), 0)
        return ring.take(chosen + offsets)

    return call
