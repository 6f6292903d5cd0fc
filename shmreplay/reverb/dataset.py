"""The few methods of a `tf.data.Dataset` that programs apply to Reverb's, for Python iterables."""

from __future__ import annotations

import functools
import itertools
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
        return self if count < 0 else _Derived(itertools.islice, self, count)

    def map(self, map_func: Callable[[Any], Any], *_: Any, **__: Any) -> Dataset:
        """Applies a Python function to each element. Options for parallel calls are unused."""
        return _Derived(map, map_func, self)

    def prefetch(self, buffer_size: int) -> Dataset:
        """Changes nothing: reading ahead would count samples that may never be used."""
        return self

    def _batches(self, size: int, drop_remainder: bool) -> Iterator[Any]:
        elements = iter(self)
        flatten = leaves.Flattener(leaves.outline).flatten
        while batch := [flatten(element) for element in itertools.islice(elements, size)]:
            if drop_remainder and len(batch) < size:
                return
            structure, paths = batch[0][0]
            if any(plan[1] != paths for plan, _ in batch):
                raise ValueError("the elements of a batch must have one structure")
            columns = zip(*(values for _, values in batch), strict=True)
            yield structure.unflatten(list(map(_stack, columns, paths)))


def _stack(column: tuple[Any, ...], path: Path) -> Any:
    return leaves.stack([leaves.as_value(leaf) for leaf in column], nests.name_of(path))


class _Derived(Dataset):
    def __init__(self, iterate: Callable[..., Iterator[Any]], *arguments: Any) -> None:
        self._iterate = functools.partial(iterate, *arguments)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()
