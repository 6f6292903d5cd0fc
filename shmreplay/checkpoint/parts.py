"""Reading the columns of a saved table, which lie in parts.

A *part* is the rows that one save wrote of a *group* of columns, in files that never change, so
that later checkpoints can link to them. The rows of all the parts, end to end, are the group's
*records*. Its *order* says which record each row of the table is. Any other record is dead.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shmreplay.checkpoint import ranges
from shmreplay.checkpoint.arrays import damaged
from shmreplay.checkpoint.columns import Column, VariableColumn
from shmreplay.checkpoint.lists import SavedList
from shmreplay.common.arguments import whole_number
from shmreplay.common.forks import lazy
from shmreplay.data.spec import Spec, is_fixed
from shmreplay.data.values import Array

DICTIONARY_COLUMNS = {"dictionary": Spec((), bytes), "dictionary_id": Spec((), "uint64")}
"""Beside compressed rows, a part has the dictionaries that they need."""

OpenList = Callable[[str, dict[str, Any], Any, int], SavedList]

_MOST_RECORDS = 2**40


class Part:
    """The columns of one part, by name, with its entry in the manifest."""

    def __init__(self, folder: str, entry: dict[str, Any], specs: dict[str, Spec]) -> None:
        self.entry = entry
        self.rows = whole_number("rows", entry["rows"], 0, _MOST_RECORDS)
        given = entry["columns"]
        counts = dict.fromkeys(specs, self.rows)
        if "dictionary" in given:
            specs = specs | DICTIONARY_COLUMNS
            counts |= dict.fromkeys(
                DICTIONARY_COLUMNS, given["dictionary_id"]["values"]["shape"][0]
            )
        self.columns = {}
        for name, spec in specs.items():
            kind = Column if is_fixed(spec) else VariableColumn
            self.columns[name] = kind(folder, given[name], spec, counts[name])
        self.files = [file for column in self.columns.values() for file in column.files.values()]

    def verify(self) -> None:
        for file in self.files:
            file.verify()


def extents(parts: Sequence[Part]) -> Array:
    """Returns the range of each part's records."""
    return ranges.in_turn(np.array([part.rows for part in parts], np.int64))


def _locate(parts: Sequence[Part], records: Array) -> Iterator[tuple[Part, Array, Array]]:
    """Yields a part, the places in `records` that it has, and its rows for those, which ascend."""
    ascending = np.argsort(records, kind="stable")
    records, firsts = records[ascending], extents(parts)[:, 0]
    bounds = itertools.pairwise([*np.searchsorted(records, firsts).tolist(), len(records)])
    for part, first, (begin, end) in zip(parts, firsts, bounds, strict=True):
        if begin < end:
            yield part, ascending[begin:end], records[begin:end] - first


def take_records(parts: Sequence[Part], specs: dict[str, Spec], records: Array) -> dict[str, Any]:
    """Reads some columns of these records."""
    values: dict[str, Any] = {}
    for name, spec in specs.items():
        shape: Any = (len(records), *spec.shape)
        values[name] = np.empty(shape, spec.dtype) if is_fixed(spec) else [None] * len(records)
    for part, places, rows in _locate(parts, records):
        if len(places) == len(records) and len(ranges.from_numbers(records, 1)) == 1:
            return {name: part.columns[name].take(range(rows[0], rows[-1] + 1)) for name in specs}
        for name, spec in specs.items():
            found = part.columns[name].take(rows)
            if is_fixed(spec):
                values[name][places] = found
                continue
            for place, value in zip(places.tolist(), found, strict=True):
                values[name][place] = value
    return values


class Group:
    """Columns that lie in the same parts."""

    def __init__(
        self,
        folder: str,
        entry: dict[str, Any],
        specs: dict[str, Spec],
        rows: int,
        open_list: OpenList,
    ) -> None:
        self.specs = specs = {name: specs[name] for name in entry["columns"]}
        self.rows = rows
        self.parts = [Part(folder, part, specs) for part in entry["parts"]]
        self._records = sum(part.rows for part in self.parts)
        self._order_file = None
        if entry["order"] is not None:
            self._order_file = open_list(folder, entry["order"], np.int64, rows)
        elif specs and self._records != rows:
            raise ValueError(f"its parts have {self._records} rows, not {rows}")

    def order_ranges(self) -> Array:
        if self._order_file is None:
            return np.array([[0, self.rows]])[: self.rows]
        order = self._order_file.as_ranges()
        if ((order[:, 0] < 0) | (order[:, 0] > self._records - order[:, 1])).any():
            raise damaged(self._order_file.path, "it names a row that no part has")
        return order

    @lazy
    def _order(self) -> Array:
        return ranges.to_numbers(self.order_ranges())

    def take(self, names: Iterable[str], rows: Array | range) -> dict[str, Any]:
        """Reads those of these columns that it has."""
        specs = {name: self.specs[name] for name in names if name in self.specs}
        if not specs:
            return {}
        if not isinstance(rows, range):
            return take_records(self.parts, specs, self._order[rows])
        if self._order_file is None and len(self.parts) == 1:
            return {name: self.parts[0].columns[name].take(rows) for name in specs}
        return take_records(self.parts, specs, self._order[rows.start : rows.stop])

    def path_of(self, name: str, row: int) -> str:
        """Returns the file that holds a row's value."""
        part, _, _ = next(_locate(self.parts, self._order[row : row + 1]))
        return part.columns[name].values.path

    def varying_sizes(self) -> Any:
        """Returns how many bytes each row has in the columns whose size varies, or just 0."""
        sizes: Any = 0
        for name in (name for name, spec in self.specs.items() if not is_fixed(spec)):
            starts = [
                part.columns[name].bytes_before(np.arange(part.rows + 1)) for part in self.parts
            ]
            sizes += np.concatenate([np.empty(0, np.int64), *map(np.diff, starts)])[self._order]
        return sizes
