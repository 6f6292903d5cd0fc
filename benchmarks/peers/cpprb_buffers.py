"""cpprb's buffers."""

from __future__ import annotations

from typing import Any

import cpprb
import numpy as np

from benchmarks.workloads.items import ALPHA, BETA, Call, Workload, priorities


def full_buffer(workload: Workload, prioritized: bool = False, shared: bool = False) -> Any:
    fields = {
        name: {"shape": shape or 1, "dtype": np.dtype(dtype)}
        for name, (shape, dtype) in workload.fields.items()
    }
    if not prioritized:
        buffer = cpprb.ReplayBuffer(workload.capacity, fields)
    else:
        kind = cpprb.MPPrioritizedReplayBuffer if shared else cpprb.PrioritizedReplayBuffer
        buffer = kind(workload.capacity, fields, alpha=ALPHA)
    for chunk in workload.chunks():
        count = len(next(iter(chunk.values())))
        buffer.add(**chunk, **({"priorities": priorities(count)} if prioritized else {}))
    return buffer


def learner_step(buffer: Any, batch_size: int) -> Any:
    new_priorities = priorities(batch_size, 1).astype(np.float32)
    return lambda: buffer.update_priorities(
        buffer.sample(batch_size, BETA)["indexes"], new_priorities
    )


def insert(workload: Workload) -> Call:
    buffer, item = full_buffer(workload), workload.item()
    return lambda: buffer.add(**item)


def extend(workload: Workload, count: int) -> Call:
    buffer, items = full_buffer(workload), workload.items(count)
    return lambda: buffer.add(**items)


step = extend


def sample(workload: Workload) -> Call:
    buffer, count = full_buffer(workload), workload.batch
    return lambda: buffer.sample(count)


def learn(workload: Workload) -> Call:
    return learner_step(full_buffer(workload, prioritized=True), workload.batch)
