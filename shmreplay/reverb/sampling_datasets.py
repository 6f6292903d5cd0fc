"""Reverb's datasets of samples, as Python iterables."""

from __future__ import annotations

import abc
import sys
import threading
import weakref
from typing import Any, ClassVar, TypeVar

import numpy as np

from shmreplay import _core
from shmreplay.common import forks
from shmreplay.common.arguments import Deadline, whole_number
from shmreplay.data import nests
from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array
from shmreplay.errors import SignatureError, TableFinishedError
from shmreplay.handle.sources import LocalSource, PartialBatch, WhileWaiting
from shmreplay.replay_sample import ReplaySample, SampleInfo
from shmreplay.reverb import forms, leaves, reading
from shmreplay.reverb.backlog import seconds_of
from shmreplay.reverb.connection import Connection
from shmreplay.reverb.dataset import Chained, Dataset, DatasetIterator, list_to_tuple
from shmreplay.reverb.forms import Form
from shmreplay.reverb.sampler import INFO_SPEC, Sampler, reverb_info

Self = TypeVar("Self", bound="SampleDataset")

_NO_DEADLINE = Deadline(None)
# The part of a batch that a dropped iterator had drawn from a queue, for its dataset's next one.
# It is no attribute, so that no pickle of the dataset has it.
_leftovers: weakref.WeakKeyDictionary[Dataset, list[Any]] = weakref.WeakKeyDictionary()


class SampleDataset(Dataset):
    """What the datasets of a table's samples have in common."""

    _of_steps: ClassVar[bool]

    def __init__(
        self,
        server_address: str,
        table: str,
        dtypes: Nest,
        shapes: Nest,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        max_samples: int = -1,
    ) -> None:
        whole_number("max_in_flight_samples_per_worker", max_in_flight_samples_per_worker, 1)
        _limit("num_workers_per_iterator", num_workers_per_iterator)
        _limit("max_samples_per_stream", max_samples_per_stream)
        timeout_ms = whole_number("rate_limiter_timeout_ms", rate_limiter_timeout_ms, -1, 2**63)
        self._timeout = seconds_of(timeout_ms)
        self._most = _limit("max_samples", max_samples)
        self._connection = Connection(server_address)
        self._table = table
        scalars = Schema(nests.transform(dtypes, lambda _, dtype: Spec((), dtype), list_to_tuple))
        self._numbers, self._names = scalars.numbers, scalars.names
        try:
            flat_shapes = list(nests.match(self._numbers, shapes))
        except SignatureError as error:
            raise ValueError(f"shapes must have the structure of dtypes: {error}") from None
        self._specs = list(map(Spec, flat_shapes, (spec.dtype for spec in scalars.specs)))

    @classmethod
    def from_table_signature(
        cls: type[Self],
        server_address: str,
        table: str,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        get_signature_timeout_secs: float | None = None,
        max_samples: int = -1,
    ) -> Self:
        """Makes a dataset with the dtypes and shapes of the table's signature.

        Args:
            server_address, table, rate_limiter_timeout_ms, max_samples: As for the constructor.
            max_in_flight_samples_per_worker, num_workers_per_iterator: Likewise.
            max_samples_per_stream: Likewise.
            get_signature_timeout_secs: How long to wait for the server, and for the first insert
                into a table that infers its signature.

        Raises:
            ValueError: The table has no signature.
            DeadlineExceededError: The time ran out.

        Example:
            >>> dataset = shmreplay.TrajectoryDataset.from_table_signature(server.name, "replay", 1)
            >>> dataset.element_spec.data["obs"]
            Spec((3,), 'float32')
        """
        deadline = Deadline(get_signature_timeout_secs)
        attachment = Connection(server_address).table(table, deadline.left())._attached()
        attachment.await_format(deadline)
        schema = reading.item_schema(attachment)
        if schema is None:
            raise ValueError(
                f"table {table!r} has no signature; give it one, or pass dtypes and shapes to "
                f"{cls.__name__}"
            )
        time_axes = int(cls._of_steps and reading.has_steps(attachment))
        return cls(
            server_address,
            table,
            schema.unflatten([spec.dtype for spec in schema.specs]),
            schema.unflatten([spec.shape[time_axes:] for spec in schema.specs]),
            max_in_flight_samples_per_worker,
            num_workers_per_iterator,
            max_samples_per_stream,
            rate_limiter_timeout_ms,
            max_samples,
        )

    @property
    def element_spec(self) -> ReplaySample:
        """A `ReplaySample` with the `Spec` of each leaf of an element."""
        return ReplaySample(INFO_SPEC, _core.Structure(self._numbers).unflatten(list(self._specs)))

    def _sampler(self) -> Sampler:
        return Sampler(self._connection.table(self._table), self._timeout, self._most)

    def __iter__(self) -> DatasetIterator:
        sampler = self._sampler()
        unflatten = _core.Structure(self._numbers).unflatten

        def elements_of_next_item() -> list[ReplaySample]:
            try:
                pinned = sampler.draw(1)
            except TableFinishedError:
                raise StopIteration from None
            info = SampleInfo(*(field[0] for field in reverb_info(pinned.info())))
            (item,) = reading.read_items(sampler.attachment, pinned)
            # As from TensorFlow's NumPy iterator, a leaf with no axes comes as a scalar.
            return [
                ReplaySample(info, unflatten([column[()] for column in columns]))
                for columns in self._elements(item)
            ]

        return Chained(elements_of_next_item)

    @abc.abstractmethod
    def _elements(self, item: reading.StoredItem) -> list[list[Array]]:
        """Returns the leaves of each element that the item gives, checked against the specs."""

    def _fits(self, columns: list[Array]) -> bool:
        return len(columns) == len(self._specs) and all(
            leaves.fits(column.dtype, column.shape, spec)
            for column, spec in zip(columns, self._specs, strict=True)
        )

    def _checked(self, columns: list[Array]) -> list[Array]:
        if not self._fits(columns):
            found = ", ".join(leaves.describe((column.dtype, column.shape)) for column in columns)
            raise SignatureError(
                f"a sample of table {self._table!r} has the leaves [{found}], and the dataset's "
                f"specs are {self._specs}"
            )
        return columns


class TrajectoryDataset(SampleDataset):
    """Yields a `ReplaySample` for each sampled item. `batch(n)` reads n items in one call.

    Args:
        server_address: "localhost:PORT", or the server's name.
        table: The table's name.
        dtypes, shapes: Nests that describe the leaves of an item. None is a size that varies.
        max_in_flight_samples_per_worker, num_workers_per_iterator, max_samples_per_stream: Only
            checked, as there are no workers, and nothing is read ahead.
        rate_limiter_timeout_ms: The iteration ends when no item has come for this long; -1 is
            never. It also ends when a finished table has no more.
        max_samples: The iteration ends after this many items; -1 is never.

    Raises:
        SignatureError: From the iterator, for an item that contradicts `dtypes` or `shapes`.

    Example:
        >>> with client.writer(max_sequence_length=2) as writer:
        ...     writer.append_sequence(np.array([7, 8]))
        ...     writer.create_item("queue", num_timesteps=2, priority=1.0)
        >>> dataset = shmreplay.TrajectoryDataset(server.name, "queue", "int64", (2,), 1)
        >>> next(iter(dataset)).data
        array([7, 8])
    """

    _of_steps = False

    def _elements(self, item: reading.StoredItem) -> list[list[Array]]:
        # Specs with no time axis take a one-step item as it was written.
        return [item.columns if self._fits(item.columns) else self._checked(item.whole())]

    def _batches(self, size: int, drop_remainder: bool) -> DatasetIterator:
        return TrajectoryBatches(self, self._sampler(), size, drop_remainder)


class TimestepDataset(SampleDataset):
    """Yields a `ReplaySample` for each step of each sampled item.

    Args:
        server_address: "localhost:PORT", or the server's name.
        table: The table's name.
        dtypes, shapes: Nests that describe the leaves of a step. None is a size that varies.
        max_in_flight_samples_per_worker, num_workers_per_iterator, max_samples_per_stream: Only
            checked, as there are no workers, and nothing is read ahead.
        rate_limiter_timeout_ms: The iteration ends when no item has come for this long; -1 is
            never. It also ends when a finished table has no more.
        max_samples: The iteration ends after this many items; -1 is never.

    Raises:
        SignatureError: From the iterator, for an item that contradicts `dtypes` or `shapes`.

    Example:
        >>> with client.writer(max_sequence_length=2) as writer:
        ...     writer.append_sequence(np.array([7, 8]))
        ...     writer.create_item("queue", num_timesteps=2, priority=1.0)
        >>> dataset = shmreplay.TimestepDataset(server.name, "queue", "int64", (), 1, max_samples=1)
        >>> [int(step.data) for step in dataset]
        [7, 8]
    """

    _of_steps = True

    def _elements(self, item: reading.StoredItem) -> list[list[Array]]:
        if item.form == Form.fitting and not self._fits(item.columns):
            # The handle does not say which axis is time, but the specs do.
            timed = all(column.ndim for column in item.columns)
            item = reading.StoredItem(item.columns, Form.steps if timed else Form.fitting)
        return [self._checked(step) for step in item.steps()]


class TrajectoryBatches(LocalSource, DatasetIterator):
    """The handle's source of batches, with pieces that have the dataset's structure and specs."""

    def __init__(
        self, dataset: TrajectoryDataset, sampler: Sampler, size: int, drop_remainder: bool
    ) -> None:
        super().__init__(sampler.attachment, sampler.random, _leftovers.setdefault(dataset, []))
        self._size, self._or_rest, self._ended = size, not drop_remainder, False
        self._pid, self._in_use = forks.pid, threading.RLock()
        self._dataset = dataset
        self._sampler = sampler
        self._structure = _core.Structure(dataset._numbers)
        self._gathers: bool | None = None
        self._packer: _core.RowPacker | None = None
        """Set once it is known that the core can build a batch's data alone."""

    def __del__(self) -> None:
        # A remainder was dropped on request, and max_samples has counted what this iterator drew.
        if not self._ended and self._dataset._most == sys.maxsize:
            self.close()

    def __next__(self) -> ReplaySample:
        # Unlike the handle's iterator, it works after a fork, and a timeout ends it.
        if forks.pid != self._pid:  # the lock and the pieces are the parent's
            self._pid, self._in_use, self._held = forks.pid, threading.RLock(), PartialBatch()
        with self._in_use:
            if self._packer and not (self._held.count or self._leftovers or self._ended):
                batch = self._sampler.read_if_ready(self._packer, self._size)
                if batch:  # the usual case, and so the short way
                    return batch
            return self._complete_batch(_NO_DEADLINE)

    def _complete_batch(self, deadline: Deadline) -> ReplaySample:
        if self._ended:
            raise StopIteration
        try:
            batch = self.draw(self._size, deadline, lambda: None, self._or_rest)
        except TableFinishedError:
            self._ended = True
            raise StopIteration from None
        if len(batch.info.key) < self._size:
            self._ended = True
        return batch

    def draw_piece(
        self, most: int, deadline: Deadline, while_waiting: WhileWaiting | None = None
    ) -> ReplaySample:
        piece = self._sampler.read_if_ready(self._packer, most) if self._packer else None
        if piece:
            return piece
        pinned = self._sampler.draw(most)
        data = self._structure.unflatten(self._read(pinned))
        return ReplaySample(reverb_info(pinned.info()), data)

    def _read(self, pinned: _core.Pinned) -> list[Array]:
        attachment, dataset = self.attachment, self._dataset
        item_format = attachment.format
        assert item_format
        if self._gathers is None:
            self._gathers = reading.gathers_as(item_format, dataset._specs)
            if self._gathers and item_format.direct and not item_format.row.variable:
                self._packer = item_format.row.packer_as(dataset._numbers)
        if forms.all_fit(pinned):
            if self._gathers:
                return item_format.gather(attachment.core, pinned, None, True)
            if columns := reading.gather_alike(attachment, pinned, dataset._specs):
                return columns
        items = [dataset._elements(item)[0] for item in reading.read_items(attachment, pinned)]
        return list(map(leaves.stack, zip(*items, strict=True), dataset._names))

    def _concatenate(self, data: list[Nest]) -> Nest:
        columns = zip(*map(self._structure.flatten, data), strict=True)
        try:
            return self._structure.unflatten(list(map(np.concatenate, columns)))
        except ValueError:  # their shapes differ, so these pieces will never make a batch
            self._held = PartialBatch()
            raise


def _limit(name: str, value: int) -> int:
    if whole_number(name, value, -1, sys.maxsize) == 0:
        raise ValueError(f"{name} must be above 0, or -1 for no limit")
    return sys.maxsize if value == -1 else int(value)
