"""A ring compiled by Numba, tuned for small transitions: the fastest private reader that we know.

An item is one row of floats. A sample asks for all its rows before it copies any, so that their
cache misses overlap. Priorities lie in a sum tree with a cache line of 8 children to a node.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from benchmarks.workloads.items import ALPHA, BETA, Call, Fields, Workload, episode_ends, priorities

FAN_OUT = 8
LINE_BYTES = 64


@intrinsic
def _touch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Has the processor fetch the cache line at so many bytes into an array, without waiting."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.gep(builder.bitcast(data, pointer), [arguments[1]])
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(prefetch, [address, number(0), number(3), number(1)])  # read; keep; data

    return types.void(array, types.int64), generate


@njit(inline="always")
def _uniform(state: Any) -> Any:
    """Draws from [0, 1) with a 64-bit linear congruential generator, by its high bits."""
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return np.int64(state[0] >> np.uint64(11)) * 2.0**-53


@functools.cache
def _compile(observed: int, acted: int) -> tuple[Any, ...]:
    """Compiles the calls for one width of row, so that their loops unroll."""
    action_at, reward_at = 2 * observed, 2 * observed + acted
    width = reward_at + 2

    @njit(inline="always")
    def put(row: Any, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        for i in range(observed):
            row[i] = obs[i]
        for i in range(observed):
            row[observed + i] = next_obs[i]
        for i in range(acted):
            row[action_at + i] = action[i]
        row[reward_at], row[reward_at + 1] = reward, done

    @njit
    def add(rows: Any, at: int, obs: Any, action: Any, reward: Any, after: Any, done: Any) -> int:
        put(rows[at], obs, action, reward, after, done)
        return at + 1 if at + 1 < len(rows) else 0

    @njit
    def extend(
        rows: Any, at: int, obs: Any, action: Any, reward: Any, after: Any, done: Any
    ) -> int:
        for n in range(len(obs)):
            put(rows[at], obs[n], action[n], reward[n], after[n], done[n])
            at = at + 1 if at + 1 < len(rows) else 0
        return at

    @njit
    def gather(
        rows: Any, chosen: Any, obs: Any, action: Any, reward: Any, after: Any, done: Any
    ) -> None:
        for index in chosen:
            first = np.int64(index) * 4 * width
            for offset in range(0, 4 * width, LINE_BYTES):
                _touch(rows, first + offset)
            _touch(rows, first + 4 * width - 1)
        for n, index in enumerate(chosen):
            row = rows[index]
            for i in range(observed):
                obs[n, i] = row[i]
            for i in range(observed):
                after[n, i] = row[observed + i]
            for i in range(acted):
                action[n, i] = row[action_at + i]
            reward[n], done[n] = row[reward_at], row[reward_at + 1] != 0

    @njit
    def sample(
        rows: Any, state: Any, obs: Any, action: Any, reward: Any, after: Any, done: Any
    ) -> None:
        chosen = np.empty(len(obs), np.uint64)
        for n in range(len(obs)):
            chosen[n] = _uniform(state) * len(rows)
        gather(rows, chosen, obs, action, reward, after, done)

    return add, extend, gather, sample


@njit
def _set_priorities(tree: Any, starts: Any, chosen: Any, new: Any) -> None:
    """`tree` has the levels one after another, from the root's children down to the leaves."""
    nodes = chosen.copy()
    leaves = tree[starts[-1] :]
    for n in range(len(nodes)):
        leaves[nodes[n]] = new[n] ** ALPHA
    for level in range(len(starts) - 1, 0, -1):
        children, parents = tree[starts[level] :], tree[starts[level - 1] :]
        for n in range(len(nodes)):
            parent = nodes[n] = nodes[n] // np.uint64(FAN_OUT)
            total = 0.0
            for i in range(FAN_OUT):
                total += children[parent * np.uint64(FAN_OUT) + np.uint64(i)]
            parents[parent] = total


@njit
def _draw(tree: Any, starts: Any, size: int, state: Any, chosen: Any, weights: Any) -> None:
    """Takes the whole batch down a level at a time, with no branch to mispredict."""
    total = tree[:FAN_OUT].sum()
    left = np.empty(len(chosen))
    for n in range(len(chosen)):
        chosen[n], left[n] = 0, _uniform(state) * total
    for start in starts:
        level = tree[start:]
        for node in chosen:
            _touch(level, np.int64(node) * LINE_BYTES)
        for n in range(len(chosen)):
            first = chosen[n] * np.uint64(FAN_OUT)
            target, passed, below, running = left[n], np.uint64(0), 0.0, 0.0
            for i in range(FAN_OUT - 1):
                running += level[first + np.uint64(i)]
                passed += np.uint64(running <= target)
                below = max(below, running * (running <= target))
            chosen[n], left[n] = first + passed, target - below
    leaves = tree[starts[-1] :]
    for n in range(len(chosen)):
        chosen[n] = min(chosen[n], np.uint64(size - 1))  # rounding may lead past the last item
        weights[n] = (size * leaves[chosen[n]] / total) ** -BETA
    weights /= weights.max()


def _aligned_zeros(count: int, dtype: Any) -> Any:
    spare = np.zeros(count + LINE_BYTES, dtype)
    return spare[-spare.ctypes.data % LINE_BYTES // spare.itemsize :][:count]


class Ring:
    """Samples as if it were full."""

    def __init__(self, workload: Workload) -> None:
        (self.observed,), (self.acted,) = workload.fields["obs"][0], workload.fields["action"][0]
        width = 2 * self.observed + self.acted + 2
        self.rows = _aligned_zeros(workload.capacity * width, np.float32).reshape(-1, width)
        self.position = 0
        self.state = np.ones(1, np.uint64)
        self._add, self._extend, self._gather, self._sample = _compile(self.observed, self.acted)
        groups = [-(-workload.capacity // FAN_OUT)]
        while groups[0] > 1:
            groups.insert(0, -(-groups[0] // FAN_OUT))
        bounds = FAN_OUT * np.cumsum([0, *groups])
        self.tree, self.starts = _aligned_zeros(bounds[-1], np.float64), bounds[:-1]

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        self.position = self._add(self.rows, self.position, obs, action, reward, next_obs, done)

    def extend(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        self.position = self._extend(self.rows, self.position, obs, action, reward, next_obs, done)

    def _new_batch(self, count: int) -> Fields:
        """NumPy makes the arrays, since Numba is slow to hand its own to Python."""
        return {
            "obs": np.empty((count, self.observed), np.float32),
            "action": np.empty((count, self.acted), np.float32),
            "reward": np.empty(count, np.float32),
            "next_obs": np.empty((count, self.observed), np.float32),
            "done": np.empty(count, np.bool_),
        }

    def sample(self, count: int) -> Fields:
        batch = self._new_batch(count)
        self._sample(self.rows, self.state, *batch.values())
        return batch

    def sample_by_priority(self, count: int) -> tuple[Fields, Any, Any]:
        """Returns a batch, its indexes and its importance weights."""
        batch, chosen, weights = self._new_batch(count), np.empty(count, np.uint64), np.empty(count)
        _draw(self.tree, self.starts, len(self.rows), self.state, chosen, weights)
        self._gather(self.rows, chosen, *batch.values())
        return batch, chosen, weights

    def set_priorities(self, chosen: Any, new: Any) -> None:
        _set_priorities(self.tree, self.starts, chosen, new)


def full_ring(workload: Workload) -> Ring:
    ring = Ring(workload)
    for chunk in workload.chunks():
        ring.extend(*chunk.values())
    return ring


def insert(workload: Workload) -> Call:
    ring = full_ring(workload)
    obs, action, reward, next_obs, done = workload.transition()
    return lambda: ring.add(obs, action, reward, next_obs, done)


def extend(workload: Workload, count: int) -> Call:
    ring = full_ring(workload)
    columns = tuple(workload.items(count).values())
    return lambda: ring.extend(*columns)


def step(workload: Workload, num_envs: int) -> Call:
    """Keeps the rows of the resets too, as the NumPy ring does."""
    ring = full_ring(workload)
    obs, action, reward, next_obs, _ = workload.items(num_envs).values()
    ends = episode_ends(num_envs)
    return lambda: ring.extend(obs, action, reward, next_obs, next(ends)[0])


def sample(workload: Workload) -> Call:
    ring = full_ring(workload)
    count = workload.batch
    return lambda: ring.sample(count)


def learn(workload: Workload) -> Call:
    ring = full_ring(workload)
    everything = np.arange(workload.capacity, dtype=np.uint64)
    ring.set_priorities(everything, priorities(workload.capacity))
    count, new_priorities = workload.batch, priorities(workload.batch, 1)

    def call() -> None:
        _, chosen, _ = ring.sample_by_priority(count)
        ring.set_priorities(chosen, new_priorities)

    return call
