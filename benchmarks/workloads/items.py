"""The kinds of item that the benchmarks store, and the environments that produce them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shmreplay import Spec, Table, rate_limiters, selectors

ALPHA, BETA = 0.6, 0.4
SHORTEST_EPISODE, LONGEST_EPISODE = 200, 1_000
# For windows: the steps of an episode, the steps of a window, and the windows of a batch.
EPISODE, WINDOW, WINDOWS = 123, 32, 8

Call = Callable[[], object]
Fields = dict[str, Any]
"""Arrays by dotted name, such as "b.c"."""


@dataclass(frozen=True)
class Workload:
    name: str
    fields: dict[str, tuple[tuple[int, ...], str]]
    capacity: int
    batch: int

    def resized(self, capacity: int) -> Workload:
        return replace(self, capacity=capacity)

    @property
    def item_bytes(self) -> int:
        return sum(array.nbytes for array in self.items(1).values())

    def items(self, count: int, seed: int = 0) -> Fields:
        random = np.random.default_rng(seed)

        def values(shape: tuple[int, ...], dtype: str) -> Any:
            if dtype.startswith("float"):
                return random.random((count, *shape), np.float32).astype(dtype, copy=False)
            return random.integers(0, 2 if dtype == "bool" else 256, (count, *shape), dtype)

        return {name: values(*field) for name, field in self.fields.items()}

    def item(self) -> Fields:
        return {name: array[0] for name, array in self.items(1).items()}

    def transition(self) -> tuple[Any, Any, float, Any, bool]:
        """Gives obs, action, reward, next_obs and done, typed as an environment returns them."""
        obs, action, reward, next_obs, done = self.item().values()
        return obs, action, float(reward), next_obs, bool(done)

    def chunks(self) -> Iterator[Fields]:
        """Yields enough items to fill a table, a few tens of megabytes at a time."""
        count = min(self.capacity, (32 << 20) // self.item_bytes)
        chunk = self.items(count)
        for first in range(0, self.capacity, count):
            yield {name: array[: self.capacity - first] for name, array in chunk.items()}

    def table(self, name: str = "replay", prioritized: bool = False, **changes: Any) -> Table:
        arguments = {
            "sampler": selectors.Prioritized(ALPHA) if prioritized else selectors.Uniform(),
            "remover": selectors.Fifo(),
            "max_size": self.capacity,
            "rate_limiter": rate_limiters.MinSize(1),
            "signature": nested(self.fields, lambda field: Spec(*field)),
        }
        return Table(name, **(arguments | changes))


def nested(fields: Fields, convert: Callable[[Any], Any] = lambda value: value) -> dict[str, Any]:
    nest: dict[str, Any] = {}
    for name, value in fields.items():
        *parents, leaf = name.split(".")
        node = nest
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = convert(value)
    return nest


def priorities(count: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).random(count) + 0.01


def episode_ends(num_envs: int, steps: int = 3_000) -> Iterator[tuple[Any, Any]]:
    """Yields, for ever, each step's `terminated` and `truncated` flags for many environments.

    Episodes have random lengths, and the environments start part of the way through theirs. The
    step after an end is the reset, as with next-step autoreset, so it never ends an episode.
    """
    random = np.random.default_rng(0)
    terminated, truncated = np.zeros((2, steps, num_envs), bool)
    for env in range(num_envs):
        end = random.integers(SHORTEST_EPISODE, LONGEST_EPISODE) * random.random() + 1
        while end < steps:
            flags = truncated if random.random() < 0.25 else terminated
            flags[int(end), env] = True
            end += 1 + random.integers(SHORTEST_EPISODE, LONGEST_EPISODE)
    return itertools.cycle(list(zip(terminated, truncated, strict=True)))


VECTOR = Workload(
    "vector",
    {
        "obs": ((17,), "float32"),
        "action": ((6,), "float32"),
        "reward": ((), "float32"),
        "next_obs": ((17,), "float32"),
        "done": ((), "bool"),
    },
    capacity=1_000_000,
    batch=256,
)
TINY = Workload(
    "tiny",
    VECTOR.fields
    | {"obs": ((4,), "float32"), "action": ((1,), "float32"), "next_obs": ((4,), "float32")},
    capacity=100_000,
    batch=256,
)
IMAGE = Workload(
    "image", {"a": ((5,), "float32"), "b.c": ((3, 32, 32), "uint8")}, capacity=10_000, batch=256
)
ATARI = Workload(
    "atari",
    {
        "obs": ((4, 84, 84), "uint8"),
        "action": ((), "int64"),
        "reward": ((), "float32"),
        "done": ((), "bool"),
    },
    capacity=50_000,
    batch=32,
)
WORKLOADS = {workload.name: workload for workload in (VECTOR, IMAGE, ATARI)}
