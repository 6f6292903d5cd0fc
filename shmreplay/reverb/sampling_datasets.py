"""Reverb's datasets of samples, as Python iterables."""

from __future__ import annotations

import abc
import secrets
import sys
import threading
from collections.abc import Iterator
from typing import ClassVar, TypeVar

import numpy as np

from shmreplay import _core
from shmreplay.common.arguments import Deadline, whole_number
from shmreplay.data import nests
from shmreplay.data.attachment import Attachment
from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array
from shmreplay.errors import DeadlineExceededError, SignatureError, TableFinishedError
from shmreplay.replay_sample import ReplaySample, SampleInfo
from shmreplay.reverb import forms, leaves, reading
from shmreplay.reverb.backlog import seconds_of
from shmreplay.reverb.connection import Connection
from shmreplay.reverb.dataset import Dataset

Self = TypeVar("Self", bound="_SampleDataset")


class _SampleDataset(Dataset):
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
        """There are no workers, streams or samples in flight, so those counts are only checked."""
        whole_number("max_in_flight_samples_per_worker", max_in_flight_samples_per_worker, 1)
        _limit("num_workers_per_iterator", num_workers_per_iterator)
        _limit("max_samples_per_stream", max_samples_per_stream)
        timeout_ms = whole_number("rate_limiter_timeout_ms", rate_limiter_timeout_ms, -1, 2**63)
        self._timeout = seconds_of(timeout_ms)
        self._most = _limit("max_samples", max_samples)
        self._connection, self._table = Connection(server_address), table
        scalars = Schema(nests.transform(dtypes, lambda _, dtype: Spec((), dtype), _list_to_tuple))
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
        """Takes the dtypes and shapes from the table. An inferred signature is waited for."""
        deadline = Deadline(get_signature_timeout_secs)
        attachment = Connection(server_address).table(table, deadline.left())
        attachment.await_format(deadline)
        if (schema := reading.item_schema(attachment)) is None:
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
        info = SampleInfo(*(Spec((), dtype) for dtype in SampleInfo.tf_dtypes()))
        return ReplaySample(info, _core.Structure(self._numbers).unflatten(list(self._specs)))

    def __iter__(self) -> Iterator[ReplaySample]:
        sampler = _Sampler(self._connection.table(self._table), self._timeout, self._most)
        unflatten = _core.Structure(self._numbers).unflatten
        while pinned := sampler.draw(1):
            info = SampleInfo(*(field[0] for field in _reverb_info(pinned.info())))
            (item,) = reading.read_items(sampler.attachment, pinned)
            del pinned  # or its row would stay pinned for as long as the iterator rests
            for columns in self._elements(item):
                # As from TensorFlow's NumPy iterator, a leaf with no axes comes as a scalar.
                yield ReplaySample(info, unflatten([column[()] for column in columns]))

    @abc.abstractmethod
    def _elements(self, item: reading.Stored) -> list[list[Array]]:
        """The leaves of each element that the item gives, checked against the specs."""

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


class TrajectoryDataset(_SampleDataset):
    """One `ReplaySample` for each sampled item. `batch(n)` reads n items in one gather.

    It ends after `max_samples` items, when the rate limiter has admitted none for
    `rate_limiter_timeout_ms`, or when a finished table has no more.
    """

    _of_steps = False

    def _elements(self, item: reading.Stored) -> list[list[Array]]:
        # Specs with no time axis take a one-step item as it was written.
        return [item.columns if self._fits(item.columns) else self._checked(item.whole())]

    def _batches(self, size: int, drop_remainder: bool) -> Iterator[ReplaySample]:
        return _Batches(self, size, drop_remainder)


class TimestepDataset(_SampleDataset):
    """One `ReplaySample` for each step of each sampled item. The specs describe a step."""

    _of_steps = True

    def _elements(self, item: reading.Stored) -> list[list[Array]]:
        if item.form == forms.WHOLE and not self._fits(item.columns):
            # The handle does not say which axis is time, but the specs do.
            timed = all(column.ndim for column in item.columns)
            item = reading.Stored(item.columns, forms.STEPS if timed else forms.WHOLE)
        return [self._checked(step) for step in item.steps()]


class _Sampler:
    """The draws of one iterator."""

    def __init__(self, attachment: Attachment, timeout: float | None, most: int) -> None:
        self.attachment = attachment
        self._timeout, self._left = timeout, most
        self._random = _core.Random(secrets.randbits(64))

    def draw(self, count: int) -> _core.Pinned | None:
        """From 1 to `count` items, or None at the end."""
        count, timeout = min(count, self._left), self._timeout
        while count:
            try:
                pinned = self.attachment.core.draw(self._random, count, timeout, True, False)
            except DeadlineExceededError:
                # The timeout is for one item, and there may be some, though fewer than were asked.
                count, timeout = count // 2, 0
            except TableFinishedError:
                break
            else:
                self._left -= len(pinned)
                return pinned
        self._left = 0
        return None

    def read_if_ready(self, packer: _core.RowPacker, count: int) -> ReplaySample | None:
        """Exactly `count` items in one call, or None where `draw` is needed."""
        if count > self._left:
            return None
        try:
            batch = self.attachment.core.sample_if_ready(self._random, packer, count, 0, None)
        except DeadlineExceededError:  # the lock's holder is stopped; the timeout is for `draw`
            return None
        if batch is None:
            return None
        self._left -= count
        return ReplaySample(_reverb_info(batch.info), batch.data)


class _Batches(Iterator[ReplaySample]):
    """An exception, such as Ctrl-C, keeps the pieces drawn so far for the next call."""

    def __init__(self, dataset: TrajectoryDataset, size: int, drop_remainder: bool) -> None:
        self._dataset, self._size, self._drop_remainder = dataset, size, drop_remainder
        attachment = dataset._connection.table(dataset._table)
        self._sampler = _Sampler(attachment, dataset._timeout, dataset._most)
        self._unflatten = _core.Structure(dataset._numbers).unflatten
        self._gathers: bool | None = None
        self._packer: _core.RowPacker | None = None
        """Set once it is known that the core can build a batch's data alone."""
        self._pieces: list[tuple[SampleInfo, list[Array]]] = []
        self._missing = size
        self._in_use = threading.Lock()

    def __next__(self) -> ReplaySample:
        with self._in_use:
            packer = None if self._pieces else self._packer
            if packer and (batch := self._sampler.read_if_ready(packer, self._size)):
                return batch
            while self._missing and (pinned := self._sampler.draw(self._missing)):
                self._pieces.append((_reverb_info(pinned.info()), self._read(pinned)))
                self._missing -= len(pinned)
                del pinned  # not to be held during the next wait
            pieces, short = self._pieces, self._missing
            self._pieces, self._missing = [], self._size
        if not pieces or (short and self._drop_remainder):
            raise StopIteration
        info, columns = pieces[0] if len(pieces) == 1 else self._join(pieces)
        return ReplaySample(info, self._unflatten(columns))

    def _read(self, pinned: _core.Pinned) -> list[Array]:
        attachment, dataset = self._sampler.attachment, self._dataset
        item_format = attachment.format
        assert item_format
        if self._gathers is None:
            self._gathers = reading.gathers_as(item_format, dataset._specs)
            if self._gathers and item_format.direct:
                self._packer = item_format.row.packer_as(dataset._numbers)
        if self._gathers and forms.FOREIGN not in pinned.forms().tobytes():
            return item_format.gather(attachment.core, pinned, None, True)
        items = [dataset._elements(item)[0] for item in reading.read_items(attachment, pinned)]
        return list(map(leaves.stack, zip(*items, strict=True), dataset._names))

    def _join(self, pieces: list[tuple[SampleInfo, list[Array]]]) -> tuple[SampleInfo, list[Array]]:
        infos, columns = zip(*pieces, strict=True)
        info = SampleInfo(*map(np.concatenate, zip(*infos, strict=True)))
        return info, list(map(np.concatenate, zip(*columns, strict=True)))


def _reverb_info(info: SampleInfo) -> SampleInfo:
    return SampleInfo(info[0].view(np.uint64), *info[1:])


def _limit(name: str, value: int) -> int:
    if whole_number(name, value, -1, sys.maxsize) == 0:
        raise ValueError(f"{name} must be above 0, or -1 for no limit")
    return sys.maxsize if value == -1 else int(value)


def _list_to_tuple(node: Nest) -> Nest:
    """TensorFlow's datasets have no lists."""
    return tuple(node) if isinstance(node, list) else node
