"""TorchRL's buffers. The plain `ReplayBuffer` is faster than `TensorDictReplayBuffer`, which adds
an index to each batch, so it stands for TorchRL."""

from __future__ import annotations

import logging
from typing import Any

import torch
from tensordict import TensorDict
from torchrl import data

from benchmarks.harness.timing import Turn, repeated
from benchmarks.workloads.items import (
    ALPHA,
    BETA,
    EPISODE,
    WINDOW,
    WINDOWS,
    Call,
    Fields,
    Workload,
    nested,
    priorities,
)

logging.getLogger("torchrl").setLevel(logging.WARNING)

DEFAULT_THREADS = torch.get_num_threads()


def with_threads(threads: int, turn: Turn) -> Turn:
    """Makes a turn run with that many of PyTorch's threads."""

    def run() -> float:
        torch.set_num_threads(threads)
        return turn()

    return run


def set_ups(side: str, call: Call) -> dict[str, Turn]:
    """Gives turns on one thread and on all, since either can be the faster.

    One thread comes last, so that no idle thread still spins during the next side's turn.
    """
    return {
        f"{side}: {threads} threads": with_threads(threads, repeated(call))
        for threads in (DEFAULT_THREADS, 1)
    }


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


def insert(workload: Workload) -> Call:
    """Builds the `TensorDict` outside the clock, which favours TorchRL."""
    buffer, item = full_buffer(workload), tensordict(workload.item())
    return lambda: buffer.add(item)


def extend(workload: Workload, count: int) -> Call:
    buffer, items = full_buffer(workload), batch_of(workload.items(count))
    return lambda: buffer.extend(items)


step = extend


def sample(workload: Workload) -> Call:
    return full_buffer(workload).sample


def learn(workload: Workload) -> Call:
    buffer = full_buffer(workload, prioritized=True)
    new_priorities = torch.as_tensor(priorities(workload.batch, 1), dtype=torch.float32)

    def call() -> None:
        _, info = buffer.sample(return_info=True)
        buffer.update_priority(info["index"], new_priorities)

    return call


def windows(workload: Workload) -> Call:
    """Caches the episodes' bounds. A write empties that cache, and none is timed here."""
    sampler = data.SliceSampler(num_slices=WINDOWS, traj_key="episode", cache_values=True)
    storage = data.LazyTensorStorage(workload.capacity)
    buffer = data.ReplayBuffer(storage=storage, sampler=sampler, batch_size=WINDOWS * WINDOW)
    for chunk in workload.chunks():
        steps = batch_of(chunk)
        steps["episode"] = (len(buffer) + torch.arange(len(steps))) // EPISODE
        buffer.extend(steps)
    return buffer.sample
