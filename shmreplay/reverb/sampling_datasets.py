"""Reverb's datasets of samples, as Python iterables."""

from __future__ import annotations

import abc
from typing import Any, ClassVar, TypeVar

from shmreplay import _core
from shmreplay.common.arguments import Deadline, whole_number
from shmreplay.data import nests
from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array
from shmreplay.errors import SignatureError, TableFinishedError
from shmreplay.replay_sample import ReplaySample, SampleInfo
from shmreplay.reverb import forms, leaves, reading
from shmreplay.reverb.backlog import seconds_of
from shmreplay.reverb.connection import Connection
from shmreplay.reverb.dataset import Chained, Dataset, DatasetIterator, list_to_tuple
from shmreplay.reverb.sampler import INFO_SPEC, UNLIMITED, Sampler, TrajectoryBatches, reverb_info

Self = TypeVar("Self", bound="OfTable")


class OfTable:
    """The second constructor of these datasets, and of their versions for TensorFlow."""

    _of_steps: ClassVar[bool]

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
        make: Any = cls
        dataset: Self = make(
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
        return dataset


class SampleDataset(OfTable, Dataset):
    """What the datasets of a table's samples have in common."""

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

    @property
    def element_spec(self) -> ReplaySample:
        """A `ReplaySample` with the `Spec` of each leaf of an element."""
        return ReplaySample(INFO_SPEC, _core.Structure(self._numbers).unflatten(list(self._specs)))

    def __iter__(self) -> DatasetIterator:
        sampler = Sampler(self)
        unflatten = _core.Structure(self._numbers).unflatten

        def elements_of_next_item() -> list[ReplaySample]:
            try:
                pinned = sampler.pin_some(1)
            except TableFinishedError:
                raise StopIteration from None
            info = SampleInfo(*(field[0] for field in reverb_info(pinned)))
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
        return TrajectoryBatches(Sampler(self), size, drop_remainder)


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
        if item.form == forms.UNTIMED and not self._fits(item.columns):
            # The handle does not say which axis is time, but the specs do.
            timed = all(column.ndim for column in item.columns)
            item = reading.StoredItem(item.columns, forms.STEPS if timed else forms.UNTIMED)
        return [self._checked(step) for step in item.steps()]


def _limit(name: str, value: int) -> int:
    if whole_number(name, value, -1, UNLIMITED) == 0:
        raise ValueError(f"{name} must be above 0, or -1 for no limit")
    return UNLIMITED if value == -1 else int(value)
