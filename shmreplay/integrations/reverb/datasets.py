"""A table's samples as `tf.data` datasets."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from shmreplay import _core
from shmreplay.data import nests
from shmreplay.data.nests import Nest
from shmreplay.data.values import Array
from shmreplay.errors import DeadlineExceededError
from shmreplay.integrations.reverb import feeds, python_calls
from shmreplay.integrations.reverb.specs import (
    SampleInfo,
    as_written,
    tensor_specs,
    tf,
    without_wrappers,
)
from shmreplay.replay_sample import ReplaySample
from shmreplay.reverb import leaves, sampling_datasets
from shmreplay.reverb.dataset import DatasetIterator

_READY, _NOT_READY = np.array(True), np.array(False)


class _SampleDataset(python_calls.Wrapped):
    _numpy_kind: ClassVar[type[sampling_datasets.SampleDataset]]

    def __init__(
        self,
        server_address: Any,
        table: Any,
        dtypes: Nest,
        shapes: Nest,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        max_samples: int = -1,
    ) -> None:
        numpy_kind = self._numpy_kind
        in_flight = max_in_flight_samples_per_worker
        limits = (
            in_flight,
            num_workers_per_iterator,
            max_samples_per_stream,
            rate_limiter_timeout_ms,
            max_samples,
        )
        # The address and the table may be tensors, whose values come only with the iteration.
        checked = numpy_kind("", "", without_wrappers(dtypes), without_wrappers(shapes), *limits)
        info, data = tensor_specs(checked.element_spec, named=False)
        spec = ReplaySample(SampleInfo(*info), data)
        flat_dtypes = [leaf.dtype for leaf in checked._specs]
        flat_shapes = [leaf.shape for leaf in checked._specs]
        place = [tf.convert_to_tensor(text, tf.string) for text in (server_address, table)]

        def begin(
            make_feed: Callable[[Any], feeds.Feed], address: bytes, name: bytes
        ) -> feeds.Feed:
            dataset = numpy_kind(address.decode(), name.decode(), flat_dtypes, flat_shapes, *limits)
            return feeds.ConnectingFeed(dataset, make_feed)

        def fed(make_feed: Callable[[Any], feeds.Feed], size: int | None) -> _Batches:
            return _Batches(
                functools.partial(begin, make_feed), place, _with_leading_axis(spec, size)
            )

        self._fed = fed
        elements = fed(lambda dataset: feeds.chunk_feed(dataset, in_flight), None).unbatch()
        super().__init__(tf.data.experimental.to_variant(elements), spec, [elements])

    @classmethod
    @as_written
    def from_table_signature(
        cls,
        server_address: str,
        table: str,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        get_signature_timeout_secs: float | None = None,
        max_samples: int = -1,
    ) -> Any:
        """Makes a dataset with the dtypes and shapes of the table's signature."""
        signature = cls._numpy_kind.from_table_signature(
            server_address, table, 1, get_signature_timeout_secs=get_signature_timeout_secs
        ).element_spec.data
        return cls(
            server_address,
            table,
            nests.transform(signature, lambda _, spec: spec.dtype),
            nests.transform(signature, lambda _, spec: tf.TensorShape(spec.shape)),
            max_in_flight_samples_per_worker,
            num_workers_per_iterator,
            max_samples_per_stream,
            rate_limiter_timeout_ms,
            max_samples,
        )


class TrajectoryDataset(_SampleDataset):
    """A `tf.data` dataset with the arguments and elements of `shmreplay.TrajectoryDataset`.

    An iterator draws up to `max_in_flight_samples_per_worker` items at a time.
    """

    _numpy_kind = sampling_datasets.TrajectoryDataset

    @as_written
    def batch(
        self,
        batch_size: Any,
        drop_remainder: Any = False,
        num_parallel_calls: Any = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Any:
        """Does as `tf.data.Dataset.batch`, but draws each batch in one call."""
        is_known = isinstance(batch_size, numbers.Integral) and isinstance(drop_remainder, bool)
        if not is_known or batch_size < 1:
            options = (num_parallel_calls, deterministic, name)
            return super().batch(batch_size, drop_remainder, *options)
        size = int(batch_size)
        return self._fed(
            lambda dataset: feeds.batch_feed(dataset, size, drop_remainder),
            size if drop_remainder else None,
        )


class TimestepDataset(_SampleDataset):
    """A `tf.data` dataset with the arguments and elements of `shmreplay.TimestepDataset`.

    An iterator draws up to `max_in_flight_samples_per_worker` items at a time.
    """

    _numpy_kind = sampling_datasets.TimestepDataset


def _with_leading_axis(spec: Nest, size: int | None) -> Nest:
    return nests.transform(spec, lambda _, leaf: tf.TensorSpec([size, *leaf.shape], leaf.dtype))


class _Batches(python_calls.Wrapped):
    """The batches that the feed from `begin(address, table)` gives."""

    def __init__(self, begin: Callable[..., feeds.Feed], place: list[Any], spec: Nest) -> None:
        self._begin = begin
        self._place = place
        batches = _fed_dataset(begin, place, spec)
        super().__init__(tf.data.experimental.to_variant(batches), spec, [batches])

    def as_numpy_iterator(self) -> Any:
        """Yields the feed's own arrays. A trip through tensors would take many times as long."""
        places, _, specs = leaves.take_apart(self.element_spec)
        if not tf.executing_eagerly() or any(spec.dtype == tf.string for spec in specs):
            return super().as_numpy_iterator()
        feed = self._begin(*(text.numpy() for text in self._place))
        return _NumpyIterator(feed, _core.Structure(places))


class _NumpyIterator(DatasetIterator):
    def __init__(self, feed: feeds.Feed, structure: _core.Structure) -> None:
        self._feed = feed
        self._structure = structure

    def __next__(self) -> Any:
        while True:
            with contextlib.suppress(DeadlineExceededError):
                return self._structure.unflatten(self._feed())

    next = __next__


def _fed_dataset(begin: Callable[..., feeds.Feed], arguments: list[Any], spec: Nest) -> Any:
    """Makes a dataset of what a feed gives. It asks again whenever the feed had nothing."""
    flagged_spec = (tf.TensorSpec((), tf.bool), spec)
    dtypes = [leaf.dtype for leaf in tf.nest.flatten(flagged_spec)]
    nothing = [_NOT_READY, *(np.empty(0, dtype.as_numpy_dtype) for dtype in dtypes[1:])]

    def ask(feed: feeds.Feed) -> list[Array]:
        try:
            return [_READY, *feed()]
        except DeadlineExceededError:
            return nothing

    @as_written
    def make_dataset(token: Any) -> Any:
        answers = python_calls.map_in_place(
            python_calls.repeat_until_dropped(token),
            lambda token: python_calls.call(token, ask, [], dtypes),
            flagged_spec,
        )
        # TensorFlow runs no function that only picks among its arguments, so these cost little.
        # `Dataset.map` would be made parallel, and so read ahead.
        return python_calls.map_in_place(
            answers.filter(_flag), lambda flag, *flat: list(flat), spec
        )

    return python_calls.with_state(begin, arguments, make_dataset)


@as_written
def _flag(is_ready: Any, sample: Nest) -> Any:
    return is_ready
