"""The memory that a full table takes beyond its steps' own data."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from benchmarks.harness.results import Row, measured
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure
from benchmarks.workloads import ours
from benchmarks.workloads.items import VECTOR

# The targets in bytes, by whether the sampler is prioritized.
AT_MOST = {False: 16, True: 32}
# The name, the table, and the fields of a step that it has to keep.
CASES = (
    ("items", ours.full_table, tuple(VECTOR.fields)),
    ("transitions", ours.full_transitions, ("obs", "action", "reward")),
)


def rows(settings: Settings) -> Iterator[Row]:
    workload = settings.scaled(VECTOR)
    for kind, full_table, kept in CASES:
        fields = [workload.fields[name] for name in kept]
        own_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in fields)
        for prioritized, at_most in AT_MOST.items():
            name = f"{'prioritized' if prioritized else 'uniform'} {kind}"
            if settings.wants(name):
                with full_table(workload, prioritized) as replay:
                    replay.sample(workload.batch)
                    beyond = replay.info.allocated_bytes / len(replay) - own_bytes
                yield measured("index memory", name, "bytes a step", Figure.of([beyond]), at_most)
