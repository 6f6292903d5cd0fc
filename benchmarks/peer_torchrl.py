"""TorchRL's buffers. The plain `ReplayBuffer` is faster than `TensorDictReplayBuffer`, which adds
an index to each batch, so it stands for TorchRL."""

from __future__ import annotations

import logging
from typing import Any

import torch
from tensordict import TensorDict
from torchrl import data

from benchmarks.workloads import ALPHA, BETA, Fields, Workload, nested, priorities

logging.getLogger("torchrl").setLevel(logging.WARNING)


def tensordict(fields: Fields, count: int | None = None) -> TensorDict:
    return TensorDict(nested(fields, torch.as_tensor), [] if count is None else [count])


def batch_of(fields: Fields) -> TensorDict:
    return tensordict(fields, len(next(iter(fields.values()))))


def prioritized_sampler(capacity: int) -> Any:
    return data.PrioritizedSampler(capacity, ALPHA, BETA)


def full_buffer(workload: Workload, prioritized: bool = False, shared: bool = False) -> Any:
    buffer = data.ReplayBuffer(
        storage=data.LazyTensorStorage(workload.capacity),
        sampler=prioritized_sampler(workload.capacity) if prioritized else None,
        batch_size=workload.batch,
        shared=shared,
    )
    for chunk in workload.chunks():
        index = buffer.extend(batch_of(chunk))
        if prioritized:
            buffer.update_priority(index, torch.as_tensor(priorities(len(index))).float())
    return buffer


def learner_step(buffer: Any, batch_size: int) -> Any:
    new_priorities = torch.as_tensor(priorities(batch_size, 1), dtype=torch.float32)
    return lambda: buffer.update_priority(
        buffer.sample(return_info=True)[1]["index"], new_priorities
    )


def full_slices(
    workload: Workload, slices: int, length: int, episode: int, storage: Any, cached: bool
) -> Any:
    """The cached mode keeps the episodes' bounds, and is right only until the next write."""
    sampler = data.SliceSampler(num_slices=slices, traj_key="episode", cache_values=cached)
    buffer = data.ReplayBuffer(storage=storage, sampler=sampler, batch_size=slices * length)
    for chunk in workload.chunks():
        steps = batch_of(chunk)
        steps["episode"] = (len(buffer) + torch.arange(len(steps))) // episode
        buffer.extend(steps)
    return buffer
