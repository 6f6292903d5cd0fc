"""A table's samples as `tf.data` datasets."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from shmreplay import _core
from shmreplay.data.nests import Nest
from shmreplay.data.values import Array
from shmreplay.errors import DeadlineExceededError
from shmreplay.integrations.reverb import feeds, python_calls
from shmreplay.integrations.reverb.specs import (
    ReplaySample,
    SampleInfo,
    as_written,
    tensor_specs,
    tf,
    without_wrappers,
)
from shmreplay.reverb import leaves, sampling_datasets
from shmreplay.reverb.dataset import DatasetIterator

_READY, _NOT_READY = np.array(True), np.array(False)


class _SampleDataset(sampling_datasets.OfTable):
    _numpy_kind: ClassVar[type[sampling_datasets.SampleDataset]]

    def __new__(
        cls,
        server_address: Any,
        table: Any,
        dtypes: Nest,
        shapes: Nest,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        max_samples: int = -1,
    ) -> Any:
        numpy_kind = cls._numpy_kind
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

        def fed(make_feed: Callable[[Any], feeds.Feed], size: int | None) -> Any:
            batch_spec = tf.nest.map_structure(
                lambda leaf: tf.TensorSpec([size, *leaf.shape], leaf.dtype), spec
            )
            return _batches(functools.partial(begin, make_feed), place, batch_spec)

        def make_chunks(dataset: Any) -> feeds.Feed:
            return feeds.chunk_feed(dataset, feeds.items_at_once(dataset, in_flight))

        elements = python_calls.with_spec(fed(make_chunks, None).unbatch(), spec)

        @as_written
        def batch(
            batch_size: Any, drop_remainder: Any = False, *others: Any, **options: Any
        ) -> Any:
            """Does as `tf.data.Dataset.batch`, but draws each batch in one call."""
            is_known = isinstance(batch_size, numbers.Integral) and isinstance(drop_remainder, bool)
            usual = elements.batch(batch_size, drop_remainder, *others, **options)
            if not is_known or batch_size <= 0:
                return usual
            return fed(
                lambda dataset: feeds.batch_feed(dataset, int(batch_size), drop_remainder),
                int(batch_size) if drop_remainder else None,
            )

        return elements if cls._of_steps else python_calls.with_spec(elements, spec, batch=batch)

    @classmethod
    @as_written
    def from_table_signature(cls, *arguments: Any, **options: Any) -> Any:
        """Makes a dataset with the dtypes and shapes of the table's signature."""
        return super().from_table_signature(*arguments, **options)


class TrajectoryDataset(_SampleDataset):
    """Makes a `tf.data` dataset with the arguments and elements of `shmreplay.TrajectoryDataset`.

    An iterator draws up to `max_in_flight_samples_per_worker` items at a time, or from a queue one.
    """

    _numpy_kind, _of_steps = sampling_datasets.TrajectoryDataset, False


class TimestepDataset(_SampleDataset):
    """Makes a `tf.data` dataset with the arguments and elements of `shmreplay.TimestepDataset`.

    An iterator draws up to `max_in_flight_samples_per_worker` items at a time, or from a queue one.
    """

    _numpy_kind, _of_steps = sampling_datasets.TimestepDataset, True


def _batches(begin: Callable[..., feeds.Feed], place: list[Any], spec: Nest) -> Any:
    """Makes a dataset of the batches that the feed from `begin(address, table)` gives."""
    fed = _fed_dataset(begin, place, spec).with_options(_without_reading_ahead())
    batches = python_calls.with_spec(fed, spec)

    def as_numpy_iterator() -> Any:
        """Yields the feed's own arrays. A trip through tensors would take many times as long."""
        places, _, specs = leaves.take_apart(spec)
        if not tf.executing_eagerly() or any(leaf.dtype == tf.string for leaf in specs):
            return batches.as_numpy_iterator()
        return _NumpyIterator(begin(*(text.numpy() for text in place)), _core.Structure(places))

    return python_calls.with_spec(batches, spec, as_numpy_iterator=as_numpy_iterator)


def _without_reading_ahead() -> Any:
    """Keeps TensorFlow from reading ahead unasked, which would lose the items of a queue."""
    options = tf.data.Options()
    rewrites = options.experimental_optimization
    rewrites.inject_prefetch = rewrites.map_parallelization = False
    rewrites.map_and_batch_fusion = False
    return options


class _NumpyIterator(DatasetIterator):
    def __init__(self, feed: feeds.Feed, structure: _core.Structure) -> None:
        self._feed = feed
        self._structure = structure

    def __next__(self) -> Any:
        while True:
            with contextlib.suppress(DeadlineExceededError):
                return self._structure.unflatten(self._feed())

    next = __next__


class _Answers:
    """One iterator's feed, with a flag before each result that says whether it had samples."""

    def __init__(self, feed: feeds.Feed, dtypes: list[Any]) -> None:
        self._feed = feed
        self._nothing = [_NOT_READY, *(np.empty(0, dtype.as_numpy_dtype) for dtype in dtypes)]
        self._ended = False

    def next(self) -> list[Array]:
        try:
            return [_READY, *self._feed()]
        except DeadlineExceededError:
            return self._nothing
        except StopIteration:
            self._ended = True
            return self._nothing

    def stop_if_ended(self) -> Array:
        if self._ended:
            raise StopIteration
        return _READY


def _fed_dataset(begin: Callable[..., feeds.Feed], arguments: list[Any], spec: Nest) -> Any:
    """Makes a dataset of what a feed gives.

    It is a series of runs, each of which lasts until the feed has nothing. Only between two does
    it look whether the iterator is still wanted, since that takes longer than a draw.
    """
    dtypes = [leaf.dtype for leaf in tf.nest.flatten(spec)]

    @as_written
    def one_run(token: Any) -> Any:
        answers = python_calls.map_in_place(
            tf.data.Dataset.from_tensors(token).repeat(),
            lambda token: python_calls.call(token, _Answers.next, [], [tf.bool, *dtypes]),
            (tf.TensorSpec((), tf.bool), spec),
        )
        # TensorFlow runs no function that only picks among its arguments, so these cost little.
        # `Dataset.map` would be made parallel, and so read ahead.
        return python_calls.map_in_place(
            answers.take_while(_flag), lambda flag, *flat: list(flat), spec
        )

    @as_written
    def all_runs(token: Any) -> Any:
        starts = python_calls.map_in_place(
            python_calls.repeat_until_dropped(token),
            lambda token: [python_calls.call(token, _Answers.stop_if_ended, [], tf.bool)],
            tf.TensorSpec((), tf.bool),
        )
        return starts.flat_map(as_written(lambda _: one_run(token)))

    return python_calls.with_state(
        lambda *values: _Answers(begin(*values), dtypes), arguments, all_runs
    )


@as_written
def _flag(is_ready: Any, sample: Nest) -> Any:
    return is_ready
