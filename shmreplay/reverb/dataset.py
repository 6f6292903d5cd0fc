"""The few methods of a `tf.data.Dataset` that programs apply to Reverb's, for Python iterables.

No iterator here is a generator or an `islice`, since Ctrl-C would end those for good.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shmreplay import _core
from shmreplay.common.arguments import whole_number
from shmreplay.data import nests
from shmreplay.data.nests import Path
from shmreplay.reverb import leaves


class Dataset(Iterable[Any]):
    """An iterable whose iterators each start afresh, and read only when asked for an element."""

    def as_numpy_iterator(self) -> Iterator[Any]:
        """Returns `iter(self)`, since the elements are NumPy arrays already.

        Example:
            >>> keys = server.attach("queue").extend([1, 2, 3])
            >>> dataset = shmreplay.TrajectoryDataset(server.name, "queue", "int64", (), 1)
            >>> int(next(dataset.as_numpy_iterator()).data)
            1
        """
        return iter(self)

    def batch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """Returns a dataset whose elements are stacked along a new first axis.

        Args:
            batch_size: How many elements make a batch.
            drop_remainder: Whether to drop a last batch that is smaller.

        Example:
            >>> keys = server.attach("queue").extend([1, 2, 3])
            >>> dataset = shmreplay.TrajectoryDataset(server.name, "queue", "int64", (), 1)
            >>> next(iter(dataset.batch(2))).data
            array([1, 2])
        """
        return _Derived(self._batches, _core.batch_size(batch_size), drop_remainder)

    def take(self, count: int) -> Dataset:
        """Returns a dataset of the first elements.

        Args:
            count: At most how many; -1 for all.

        Example:
            >>> keys = server.attach("queue").extend([1, 2, 3])
            >>> dataset = shmreplay.TrajectoryDataset(server.name, "queue", "int64", (), 1)
            >>> len(list(dataset.take(2)))
            2
        """
        count = whole_number("count", count, -1, 2**63 - 1)
        return self if count < 0 else _Derived(_Taken, self, count)

    def map(self, map_func: Callable[[Any], Any], *_: Any, **__: Any) -> Dataset:
        """Returns a dataset of a function's results. Options for parallel calls are ignored.

        Args:
            map_func: A Python function of one element.

        Example:
            >>> keys = server.attach("queue").extend([1, 2, 3])
            >>> dataset = shmreplay.TrajectoryDataset(server.name, "queue", "int64", (), 1)
            >>> list(dataset.map(lambda sample: 10 * int(sample.data)).take(3))
            [10, 20, 30]
        """
        return _Derived(map, map_func, self)

    def prefetch(self, buffer_size: int) -> Dataset:
        """Returns this dataset, since reading ahead would count samples that may never be used.

        Args:
            buffer_size: Unused.

        Example:
            >>> dataset = shmreplay.TrajectoryDataset(server.name, "queue", "int64", (), 1)
            >>> dataset.prefetch(2) is dataset
            True
        """
        return self

    def _batches(self, size: int, drop_remainder: bool) -> Iterator[Any]:
        return _Stacked(self, size, drop_remainder)


class _Derived(Dataset):
    def __init__(self, iterate: Callable[..., Iterator[Any]], *arguments: Any) -> None:
        self._iterate = functools.partial(iterate, *arguments)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()


class Chained(Iterator[Any]):
    """Yields the elements of the lists that `fetch` returns, until it raises StopIteration."""

    def __init__(self, fetch: Callable[[], list[Any]]) -> None:
        self._fetch = fetch
        self._ready: collections.deque[Any] = collections.deque()

    def __next__(self) -> Any:
        while not self._ready:
            self._ready.extend(self._fetch())
        return self._ready.popleft()


class _Taken(Iterator[Any]):
    def __init__(self, dataset: Dataset, count: int) -> None:
        self._elements = iter(dataset)
        self._left = count

    def __next__(self) -> Any:
        if self._left <= 0:
            raise StopIteration
        element = next(self._elements)
        self._left -= 1
        return element


class _Stacked(Iterator[Any]):
    """Batches the elements of any dataset."""

    def __init__(self, dataset: Dataset, size: int, drop_remainder: bool) -> None:
        self._elements = iter(dataset)
        self._size = size
        self._least = size if drop_remainder else 1
        self._flatten = leaves.Flattener(leaves.outline).flatten
        self._batch: list[Any] = []

    def __next__(self) -> Any:
        while len(self._batch) < self._size:
            try:
                self._batch.append(next(self._elements))
            except StopIteration:
                break
        flat = [self._flatten(element) for element in self._batch]
        self._batch = []
        if len(flat) < self._least:
            raise StopIteration
        (structure, paths), _ = flat[0]
        if any(other_paths != paths for (_, other_paths), _ in flat):
            raise ValueError("the elements of a batch must have one structure")
        columns = zip(*(values for _, values in flat), strict=True)
        return structure.unflatten(list(map(_stack, columns, paths)))


def _stack(column: tuple[Any, ...], path: Path) -> Any:
    return leaves.stack([leaves.as_value(leaf) for leaf in column], nests.name_of(path))
