"""The kinds of work that several sections time on our tables."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from benchmarks.workloads import ours
from benchmarks.workloads.items import WINDOW, WINDOWS, Call, Workload
from shmreplay import TableHandle


@dataclass(frozen=True)
class Work:
    """A call, and the full table that it runs on. `kind` also names the peers' functions."""

    name: str
    kind: str
    count: int = 0
    """The items of an `extend`, or the environments of a `step`."""

    def full_table(self, workload: Workload) -> AbstractContextManager[TableHandle]:
        if self.kind == "step":
            return ours.full_transitions(workload, num_envs=self.count)
        if self.kind == "windows":
            return ours.full_windows(workload)
        return ours.full_table(workload, prioritized=self.kind == "learn")

    @contextlib.contextmanager
    def call(self, replay: TableHandle, workload: Workload) -> Iterator[Call]:
        match self.kind:
            case "insert":
                yield ours.insert(replay, workload)
            case "extend":
                yield ours.extend(replay, workload, self.count)
            case "step":
                with ours.stepping(replay, workload, self.count) as step:
                    yield step
            case "sample":
                yield ours.sample(replay, workload.batch)
            case "learn":
                yield ours.learn(replay, workload)
            case "windows":
                yield ours.sample(replay, WINDOWS)


def extend_by(count: int) -> Work:
    return Work(f"extend by {count:,}", "extend", count)


def step_of(num_envs: int) -> Work:
    return Work(f"a step of {num_envs:,} environments", "step", num_envs)


INSERT = Work("insert one", "insert")
SAMPLE = Work("uniform sample", "sample")
LEARN = Work("prioritized sample and update", "learn")
SAMPLE_WINDOWS = Work(f"{WINDOWS} windows of {WINDOW} steps", "windows")
