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
    """Each iterator starts afresh, and reads only when it is asked for an element."""

    def as_numpy_iterator(self) -> Iterator[Any]:
        return iter(self)

    def batch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """Stacks that many elements along a new first axis."""
        return _Derived(self._batches, _core.batch_size(batch_size), drop_remainder)

    def take(self, count: int) -> Dataset:
        """At most that many elements; all of them for -1."""
        count = whole_number("count", count, -1, 2**63 - 1)
        return self if count < 0 else _Derived(_Taken, self, count)

    def map(self, map_func: Callable[[Any], Any], *_: Any, **__: Any) -> Dataset:
        """Applies a Python function to each element. Options for parallel calls are unused."""
        return _Derived(map, map_func, self)

    def prefetch(self, buffer_size: int) -> Dataset:
        """Changes nothing: reading ahead would count samples that may never be used."""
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
