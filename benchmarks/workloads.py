"""The three kinds of item that the benchmarks store."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shmreplay import Spec, Table, rate_limiters, selectors

ALPHA, BETA = 0.6, 0.4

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
            if dtype == "float32":
                return random.random((count, *shape), np.float32)
            return random.integers(0, 2 if dtype == "bool" else 256, (count, *shape), dtype)

        return {name: values(*field) for name, field in self.fields.items()}

    def item(self) -> Fields:
        return {name: array[0] for name, array in self.items(1).items()}

    def chunks(self) -> Iterator[Fields]:
        """Enough to fill a table, a few tens of megabytes at a time."""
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
