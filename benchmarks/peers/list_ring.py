"""What RL code writes for items whose sizes vary: a list of dicts, as a ring.

It copies arrays in and out, as a table does, and shares its text.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.workloads.items import Fields

Finish = Callable[[list[Any]], object]


class ListRing:
    def __init__(self, items: list[Fields]) -> None:
        self.items = list(items)
        self._places = itertools.cycle(range(len(items)))
        self._random = np.random.default_rng(0)

    def add(self, item: Fields, dtypes: dict[str, Any]) -> None:
        """Stores an item whose arrays, in any form, are known to be those with these dtypes."""
        own = item.copy()
        for name, dtype in dtypes.items():
            value = item[name]
            own[name] = np.array(value.numpy() if hasattr(value, "numpy") else value, dtype)
        self.items[next(self._places)] = own

    def add_any(self, item: Fields) -> None:
        self.items[next(self._places)] = copy(item)

    def choose(self, count: int) -> list[Fields]:
        items = self.items
        return [items[at] for at in (self._random.random(count) * len(items)).astype(int).tolist()]

    def sample(self, count: int, finish: Finish) -> Fields:
        return batch_of(self.choose(count), finish)


def copy(item: Fields) -> Fields:
    return {name: v.copy() if type(v) is np.ndarray else v for name, v in item.items()}


def batch_of(items: list[Fields], finish: Finish) -> Fields:
    """Makes a column of each field, and finishes those of arrays."""
    batch: Fields = {}
    for name, first in items[0].items():
        column = [item[name] for item in items]
        if type(first) is np.ndarray:
            batch[name] = finish(column)
        else:
            batch[name] = column if type(first) is str else np.array(column, np.float32)
    return batch


def copies(arrays: list[Any]) -> object:
    return [array.copy() for array in arrays]


def padded(arrays: list[Any]) -> object:
    lengths = np.array([len(array) for array in arrays])
    longest = lengths.max()
    values = np.zeros((len(arrays), longest, *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in enumerate(arrays):
        values[row, : len(array)] = array
    return values, np.arange(longest) < lengths[:, None]


def packed(arrays: list[Any]) -> object:
    offsets = np.array([0, *itertools.accumulate(map(len, arrays))], np.int32)
    return np.concatenate(arrays), offsets
