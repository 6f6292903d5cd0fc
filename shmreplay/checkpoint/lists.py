"""The files with one number for each item or row, which every save writes anew, and so small."""

from __future__ import annotations

from typing import Any

import numpy as np

from shmreplay.checkpoint import ranges
from shmreplay.checkpoint.arrays import SavedArray, damaged, write_array
from shmreplay.common.arguments import whole_number
from shmreplay.data.values import Array

_RANGE_BYTES = 16


def write_list(path: str, numbers: Array) -> dict[str, Any]:
    """Writes a flat array as ranges or in a narrow type. Returns its entry in the manifest."""
    dtype = numbers.dtype
    if dtype.kind == "u":
        dtype = np.min_scalar_type(numbers.max(initial=0))
    if dtype.kind != "f" and dtype.itemsize > 1:
        most = len(numbers) * dtype.itemsize // _RANGE_BYTES
        found = ranges.from_numbers(numbers, most)
        if len(found) < most:
            return write_ranges(path, found)
    numbers = numbers.astype(dtype, copy=False)
    return write_array(path, numbers) | {"count": len(numbers), "as": numbers.dtype.name}


def write_ranges(path: str, found: Array) -> dict[str, Any]:
    return write_array(path, found) | {"count": int(found[:, 1].sum()), "as": "ranges"}


class SavedList:
    """Reads what `write_list` wrote, which must be `count` numbers."""

    def __init__(self, folder: str, entry: dict[str, Any], dtype: Any, count: int) -> None:
        self._dtype, self._count = np.dtype(dtype), count
        self._has_ranges = entry["as"] == "ranges"
        if whole_number("count", entry["count"], 0) != count:
            raise ValueError(f"{entry['file']} should hold {count} numbers")
        if self._has_ranges:
            self._file = SavedArray(folder, entry, np.int64, (None, 2))
        elif isinstance(entry["as"], str) and np.can_cast(entry["as"], dtype):
            self._file = SavedArray(folder, entry, entry["as"], (count,))
        else:
            raise ValueError(f"{entry['file']} should hold {self._dtype}, not {entry['as']!r}")
        self.path = self._file.path

    def as_ranges(self) -> Array:
        if not self._has_ranges:
            return ranges.from_numbers(self.whole())
        found = self._file.whole()
        counts = found[:, 1]
        if ((counts < 1) | (counts > self._count)).any() or counts.sum() != self._count:
            raise damaged(self.path, f"its ranges do not add up to {self._count} numbers")
        return found

    def whole(self) -> Array:
        found = ranges.to_numbers(self.as_ranges()) if self._has_ranges else self._file.whole()
        return found.astype(self._dtype, copy=False)
