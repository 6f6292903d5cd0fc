"""What passes between a collector and its workers.

A worker is sent its `Job`. From then on it speaks first: a `Report`, answered with `Orders` if it
asks for them, or its last words. So the learner never waits on a worker that is blocked.
"""

from __future__ import annotations

import io
import mmap
import pickle
import tempfile
from typing import Any, NamedTuple

import cloudpickle

from shmreplay.data.values import is_tensor
from shmreplay.handle.table_handle import TableHandle
from shmreplay.storage.descriptors import fill_standard_descriptors


class Episode(NamedTuple):
    """An episode that has ended: the sum of its rewards, its steps, and the worker that ran it."""

    reward: float
    length: int
    worker: int


class Job(NamedTuple):
    handle: TableHandle
    worker: int
    seed: int
    functions: bytes
    """The pickle of (make_env, make_policy, transform)."""


class Report(NamedTuple):
    episodes: list[Episode]
    wants_orders: bool


class Orders(NamedTuple):
    calls: float
    """The count of `env.step` calls to go on to."""
    version: int
    weights: bytes | None
    """None if the worker has this version already."""


class Failure(NamedTuple):
    traceback: str
    error: bytes
    """Its pickle, or empty."""


class TableEnded(NamedTuple):
    error: Exception


class Tally:
    """One worker's counters, in memory that both sides map, so that they outlive a kill."""

    VERSION, CALLS, STEPS = range(3)
    _BYTES = 3 * 8

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            fill_standard_descriptors()
            self.file = tempfile.TemporaryFile("r+b", 0, dir="/dev/shm")  # noqa: SIM115
            self.file.write(bytes(self._BYTES))  # allocates the page, so that no store can fail
        else:
            self.file = io.FileIO(descriptor, "r+")
        self.counts = memoryview(mmap.mmap(self.file.fileno(), self._BYTES)).cast("q")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # Unpickling a GPU tensor would give every worker a CUDA context.
        if is_tensor(value) and value.device.type != "cpu":
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def pack_weights(weights: Any) -> bytes:
    packed = io.BytesIO()
    _Pickler(packed).dump(weights)
    return packed.getvalue()
