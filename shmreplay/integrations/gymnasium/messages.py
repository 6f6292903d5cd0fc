"""What passes between a collector and its workers.

A worker is sent its `Job`. From then on it speaks first: a `Report`, which is answered with a
`Command` if it asks for one, or a final `Failure` or `TableEnded`. So the learner never waits on a
worker that is blocked.
"""

from __future__ import annotations

import io
import mmap
import pickle
import tempfile
from typing import Any, NamedTuple

import cloudpickle

from shmreplay import TableHandle
from shmreplay.data.values import is_tensor
from shmreplay.storage.descriptors import fill_standard_descriptors


class Episode(NamedTuple):
    """An episode that has ended, as `Collector.take_episodes` gives it.

    Args:
        reward: The sum of its rewards, over all steps and agents.
        length: Its number of steps.
        worker: The number of the worker that ran it, from 0.

    Example:
        >>> from shmreplay.integrations.gymnasium import Episode
        >>> episodes = [Episode(12.0, 12, 0), Episode(20.0, 20, 1)]
        >>> sum(episode.reward for episode in episodes) / len(episodes)
        16.0
    """

    reward: float
    length: int
    worker: int


class Job(NamedTuple):
    """All that a new worker needs."""

    handle: TableHandle
    worker: int
    seed: int
    functions: bytes
    """The pickle of (make_env, make_policy, transform)."""
    include: tuple[str, ...]
    autoreset: str | None
    """The mode that the user has named."""


class Report(NamedTuple):
    """The episodes that a worker has ended since its last report."""

    episodes: list[Episode]
    wants_command: bool


class Command(NamedTuple):
    """Tells a worker how far to go, and with which weights."""

    calls: float
    """The count of `env.step` calls to go on to."""
    version: int
    weights: bytes | None
    """None if the worker has this version already, or there are none yet."""


class Failure(NamedTuple):
    """The exception that ended a worker."""

    traceback: str
    error: bytes
    """Its pickle, or empty."""


class TableEnded(NamedTuple):
    """Says that a worker ended because the table was finished, or its server stopped."""

    error: Exception


class Counters:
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
        self.values = memoryview(mmap.mmap(self.file.fileno(), self._BYTES)).cast("q")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # Unpickling a GPU tensor would give every worker a CUDA context.
        if is_tensor(value) and value.device.type != "cpu":
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def pack_weights(weights: Any) -> bytes:
    """Pickles the weights, with every tensor on the CPU."""
    packed = io.BytesIO()
    _Pickler(packed).dump(weights)
    return packed.getvalue()
