"""Writing one table. The rows that it does not inherit make one new part of each group."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from shmreplay.checkpoint import inheriting, ranges
from shmreplay.checkpoint.background import Background, call_and_close
from shmreplay.checkpoint.columns import ColumnWriter
from shmreplay.checkpoint.lists import write_list, write_ranges
from shmreplay.checkpoint.parts import DICTIONARY_COLUMNS, extents, take_records
from shmreplay.checkpoint.saved_table import SavedTable
from shmreplay.checkpoint.sources import Source
from shmreplay.common.forks import lazy
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array


def write_table(
    source: Source, stem: str, earlier: SavedTable | None, report: Callable[[int], None]
) -> dict[str, Any]:
    """Writes the files, and returns the table's entry in the manifest."""
    disk = Background()

    def write() -> dict[str, Any]:
        fields = disk.submit(_write_lists, stem, source.fields)
        inherited = zip(source.groups, inheriting.inherit(source, earlier, stem), strict=True)
        writers = [_GroupWriter(disk, stem, *pair) for pair in inherited]
        steps = _write_lists(stem, source.steps)
        lasting = writers[0] if source.lasting else None
        mutable = writers[1:] if lasting else writers
        for begin, end in source.portions():
            if lasting:
                for values in source.read_lasting(lasting.missing(begin, end)):
                    lasting.append(values)
            for writer, column in zip(mutable, source.read_mutable(begin, end), strict=True):
                writer.append_changed(begin, end, column)
            report(source.release(begin, end))
        groups = [writer.finish() for writer in writers]
        return source.facts() | {"fields": fields.result(), "steps": steps, "groups": groups}

    return call_and_close(write, disk)


def _write_lists(stem: str, lists: dict[str, Array]) -> dict[str, Any]:
    return {name: write_list(f"{stem}.{name}.npy", numbers) for name, numbers in lists.items()}


class _GroupWriter:
    def __init__(
        self, disk: Background, stem: str, specs: dict[str, Spec], inherited: inheriting.Inherited
    ) -> None:
        self._disk, self._stem, self._specs, self._inherited = disk, stem, specs, inherited
        self._columns: dict[str, ColumnWriter] = {}
        self._records: Array | None = None
        """Of a mutable leaf: each row's inherited record, or a negative number if it has none."""

    @lazy
    def _missing(self) -> Array:
        records, counts = self._inherited.order.T
        return ranges.to_numbers(ranges.in_turn(counts)[records < 0])

    def missing(self, begin: int, end: int) -> Array | slice:
        """Returns those of these rows that are not on disk, which must be appended next."""
        if not self._inherited.parts:
            return slice(begin, end)
        return self._missing[slice(*self._missing.searchsorted([begin, end]))]

    def append(self, values: dict[str, Any]) -> None:
        for name, column in values.items():
            if name not in self._columns:
                spec = self._specs.get(name) or DICTIONARY_COLUMNS[name]
                self._columns[name] = ColumnWriter(self._disk, f"{self._stem}.{name}", spec)
            self._columns[name].append(column)

    def append_changed(self, begin: int, end: int, values: Array) -> None:
        """Takes a mutable leaf of these rows, and writes it where it differs from the saved one."""
        [name] = self._specs
        if self._inherited.parts:
            if self._records is None:
                self._records = ranges.to_numbers(self._inherited.order)
            records = self._records[begin:end]
            known = np.flatnonzero(records >= 0)
            differs = np.ones(len(known), bool)
            with inheriting.passing_over_damage():
                saved = take_records(self._inherited.parts, self._specs, records[known])[name]
                differs = (_bits(saved) != _bits(values[known])).any(axis=1)
            records[known[differs]] = ranges.MISSING + known[differs]
            values = values[records < 0]
        if len(values):
            self.append({name: values})

    def finish(self) -> dict[str, Any]:
        """Returns the group's entry in the manifest."""
        folder = os.path.dirname(self._stem)
        old_parts, entries, order = self._inherited
        if self._records is not None:  # a part goes if all its rows were updated
            old = extents(old_parts)
            order = ranges.translate(ranges.from_numbers(self._records), old)
            is_used = np.isin(range(len(old)), old[:, 0].searchsorted(order[:, 0], "right") - 1)
            for entry in itertools.compress(entries, ~is_used):
                for path in inheriting.part_paths(folder, entry["columns"]):
                    os.unlink(path)
            entries = list(itertools.compress(entries, is_used))
            order = ranges.translate(order, old[is_used])
        is_new = order[:, 0] < 0
        counts = order[is_new, 1]
        listed = None
        if old_parts:
            order[is_new, 0] = sum(entry["rows"] for entry in entries) + np.cumsum(counts) - counts
            listed = write_ranges(f"{self._stem}.{next(iter(self._specs))}.order.npy", order)
        if counts.any():
            columns = {name: column.finish() for name, column in self._columns.items()}
            entries = [*entries, inheriting.new_part(folder, int(counts.sum()), columns)]
        return {"columns": list(self._specs), "order": listed, "parts": entries}


def _bits(values: Array) -> Array:
    """Gives each row's bytes, since NaN differs from itself, and 0.0 does not differ from -0.0."""
    size = values[:1].nbytes
    word = np.dtype(f"u{np.gcd(size, 8)}")
    return values.reshape(-1).view(np.uint8).view(word).reshape(len(values), size // word.itemsize)
