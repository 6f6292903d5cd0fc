"""The NumPy side of a `tf.data` iterator: calls that return soon, with samples or without.

TensorFlow cannot interrupt a Python call. So none here waits for longer than `SLICE`, and the
dataset calls again for as long as its iterator is wanted.
"""

from __future__ import annotations

import collections
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from shmreplay import _core
from shmreplay.common.arguments import Deadline
from shmreplay.common.threads import call_locked
from shmreplay.data.attachment import Attachment
from shmreplay.data.spec import fixed_bytes, is_fixed
from shmreplay.data.values import Array
from shmreplay.errors import (
    DeadlineExceededError,
    ServerStoppedError,
    TableFinishedError,
    TableNotFoundError,
)
from shmreplay.replay_sample import ReplaySample
from shmreplay.reverb import leaves, reading
from shmreplay.reverb.connection import CONNECT_TIMEOUT
from shmreplay.reverb.sampler import Sampler, TrajectoryBatches, reverb_info
from shmreplay.reverb.sampling_datasets import SampleDataset, TrajectoryDataset

SLICE = 0.1
_WAIT_FOR_A_WHOLE_BATCH = 0.005
_MOST_CHUNK_BYTES = 1 << 20
_MOST_CHUNK_ITEMS = 1024

# The table serves waiters in order. If a dozen interleaved iterators each waited there for a batch,
# none could take the few items that are to be had, as Reverb's do. So they wait one at a time.
_turns: weakref.WeakKeyDictionary[Attachment, threading.RLock] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_turns.clear)  # the thread whose turn it was is not in the child


class Feed(Protocol):
    def __call__(self) -> list[Array]:
        """Returns the fields of the info, and then the leaves, with one leading axis.

        Raises DeadlineExceededError if there is nothing yet, and StopIteration or
        TableFinishedError at the end. `ConnectingFeed` raises only the first of those two.
        """


stopped_on_purpose: weakref.WeakSet[Attachment] = weakref.WeakSet()
"""The tables of the servers that this process has stopped, or is stopping."""


class ConnectingFeed:
    """Waits for the server in slices too, and then feeds from what `make_feed` returns."""

    def __init__(self, dataset: SampleDataset, make_feed: Callable[[Any], Feed]) -> None:
        self._dataset = dataset
        self._make_feed = make_feed
        self._deadline = Deadline(CONNECT_TIMEOUT)
        self._attachment: Attachment | None = None
        self._feed: Feed | None = None

    def __call__(self) -> list[Array]:
        try:
            return (self._feed or self._connect())()
        except TableFinishedError:
            raise StopIteration from None
        except ServerStoppedError:
            # TensorFlow would log an error for each iterator that was only reading ahead.
            if self._attachment in stopped_on_purpose:
                raise StopIteration from None
            raise

    def _connect(self) -> Feed:
        connection = self._dataset._connection
        try:
            self._attachment = connection.table(self._dataset._table, SLICE)._attached()
        except DeadlineExceededError:
            if not self._deadline.passed():
                raise
            raise TableNotFoundError(
                f"no server has appeared at {connection.address!r} in {CONNECT_TIMEOUT:g} s"
            ) from None
        self._feed = self._make_feed(self._dataset)
        return self._feed


class SlicedSampler(Sampler):
    """Raises DeadlineExceededError after each slice of a wait. The next draw goes on with it."""

    def __init__(self, dataset: SampleDataset, patience: float = 0.0) -> None:
        """`patience` is how long a draw waits for all its items before it makes do with fewer."""
        super().__init__(dataset)
        self._patience = patience
        self._turn = _turns.setdefault(self.attachment, threading.RLock())
        self._wait: Deadline | None = None

    def read_if_ready(self, count: int) -> ReplaySample | None:
        batch = super().read_if_ready(count)
        if batch:
            self._wait = None  # the next wait has the whole timeout
        return batch

    def _wait_for_some(self, most: int) -> _core.Pinned | None:
        wait = self._wait or Deadline(self._dataset._timeout)
        self._wait = None
        left = wait.left()
        this_slice = Deadline(SLICE if left is None else min(SLICE, left))
        try:
            pinned = call_locked(self._turn, functools.partial(self._in_turn, most), this_slice)
        except DeadlineExceededError:
            pinned = self._pin_up_to(1, 0) if wait.passed() else None
        if pinned is None and not wait.passed():
            self._wait = wait
            raise DeadlineExceededError
        return pinned

    def _in_turn(self, most: int, deadline: Deadline) -> _core.Pinned | None:
        return self._pin_up_to(most, self._patience) or self._pin_up_to(1, deadline.left())

    def draw_piece(self, most: int, deadline: Deadline, while_waiting: Any = None) -> ReplaySample:
        if deadline.passed():  # while items trickle in; they are kept for the next call
            raise DeadlineExceededError
        return super().draw_piece(most, deadline)


def batch_feed(dataset: TrajectoryDataset, size: int, drop_remainder: bool) -> Feed:
    """Feeds whole batches. It draws nothing beyond the batch that it is asked for."""
    sampler = SlicedSampler(dataset, _WAIT_FOR_A_WHOLE_BATCH)
    batches = TrajectoryBatches(sampler, size, drop_remainder, SLICE)

    def feed() -> list[Array]:
        info, data = next(batches)
        return [*info, *data]

    return feed


def items_at_once(dataset: SampleDataset, in_flight: int) -> int:
    """Where sampling uses items up, any that were drawn ahead would be lost with their iterator."""
    uses_up = dataset._connection.table(dataset._table).info.max_times_sampled > 0
    return 1 if uses_up else in_flight


def chunk_feed(dataset: SampleDataset, in_flight: int) -> Feed:
    """Feeds the elements of the items that are to be had now, and of `in_flight` at the most."""
    most = min(in_flight, _MOST_CHUNK_ITEMS)
    if not (isinstance(dataset, TrajectoryDataset) and all(map(is_fixed, dataset._specs))):
        return _UnevenChunks(dataset, most)
    size = min(most, _items_in_a_chunk(sum(map(fixed_bytes, dataset._specs))))
    sampler, no_deadline = SlicedSampler(dataset), Deadline(None)

    def feed() -> list[Array]:
        info, data = sampler.read_if_ready(size) or sampler.draw_piece(size, no_deadline)
        return [*info, *data]

    return feed


def _items_in_a_chunk(item_bytes: int) -> int:
    return max(1, _MOST_CHUNK_BYTES // max(1, item_bytes))


class _UnevenChunks:
    """For items that differ in size or in steps. Each chunk is a run of elements of one shape."""

    def __init__(self, dataset: SampleDataset, most: int) -> None:
        self._dataset = dataset
        self._sampler = SlicedSampler(dataset)
        self._most = most
        self._count = 1
        """How many items to draw next, going by the size of the last ones."""
        self._elements: collections.deque[list[Array]] = collections.deque()

    def __call__(self) -> list[Array]:
        if not self._elements:
            self._draw()
        elements = self._elements
        if not elements:  # the items had no steps
            raise DeadlineExceededError
        run = [elements.popleft()]
        shapes = _shapes(run[0])
        while elements and _shapes(elements[0]) == shapes:
            run.append(elements.popleft())
        if len(run) == 1:
            return [np.asarray(leaf)[None] for leaf in run[0]]
        return list(map(leaves.stack_alike, zip(*run, strict=True)))

    def _draw(self) -> None:
        pinned = self._sampler.pin_some(self._count)
        items = reading.read_items(self._sampler.attachment, pinned)
        largest = max(sum(column.nbytes for column in item.columns) for item in items)
        self._count = min(self._most, 2 * self._count, _items_in_a_chunk(largest))
        for item, *info in zip(items, *reverb_info(pinned), strict=True):
            self._elements.extend([*info, *columns] for columns in self._dataset._elements(item))


def _shapes(element: list[Array]) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in element]
