"""The two ways to write a table's columns: whole, or only the rows that are not on disk yet.

Both take rows piece by piece, as a dict of values by column. A piece may lack a whole group of
columns, as one with no new dictionary does.
"""

from __future__ import annotations

import os
import secrets
from typing import Any

import numpy as np

from shmreplay.checkpoint import inheriting
from shmreplay.checkpoint.arrays import ArrayWriter
from shmreplay.checkpoint.columns import ColumnWriter, value_sizes
from shmreplay.checkpoint.compact import write_compact
from shmreplay.checkpoint.reading import SavedTable
from shmreplay.checkpoint.row_hashes import HASH_BYTES, HASH_WORDS, NOT_FOUND, HashIndex, hash_rows
from shmreplay.data.spec import Spec, fixed_bytes, is_fixed
from shmreplay.data.values import Array

_FILES_OF_A_TABLE = 4096
_FEWEST_PARTS = 8
_MOST_PARTS = 256
_PARTS_FOR_EACH_OF_A_FIRST_SAVE = 4
_LEAST_FILE_BYTES = 32 << 10


class WholeWriter:
    """Writes each column to files of its own."""

    def __init__(self, stem: str, specs: dict[str, Spec]) -> None:
        self._columns = {name: ColumnWriter(f"{stem}.{name}", spec) for name, spec in specs.items()}

    def append(self, values: dict[str, Any]) -> None:
        for name, column in self._columns.items():
            if name in values:
                column.append(values[name])

    def finish(self) -> dict[str, Any]:
        """Returns each column's entry in the manifest, by name."""
        return {name: column.finish() for name, column in self._columns.items()}


def most_parts(groups: list[dict[str, Spec]]) -> int:
    """Returns how many parts each of a table's groups may keep.

    The more there are, the less is written again when one is given up.
    """
    specs = [spec for group in groups for spec in group.values()]
    files = len(groups) + sum(1 if is_fixed(spec) else 3 for spec in specs)
    return min(_MOST_PARTS, max(_FEWEST_PARTS, _FILES_OF_A_TABLE // max(1, files)))


class _NewPart:
    """Writes the files of one part."""

    def __init__(self, stem: str, specs: dict[str, Spec]) -> None:
        stem = f"{stem}.{secrets.token_hex(6)}"  # the name lasts, beside those of later saves
        self._folder = os.path.dirname(stem)
        self._columns = WholeWriter(stem, specs)
        self._hashes = ArrayWriter(f"{stem}.hashes.npy", np.uint64, (HASH_WORDS,))
        self._rows = 0
        self.nbytes = 0

    def append(self, values: dict[str, Any], hashes: Array, nbytes: int) -> None:
        self._columns.append(values)
        self._hashes.append(hashes)
        self._rows += len(hashes)
        self.nbytes += nbytes

    def finish(self) -> dict[str, Any]:
        columns = self._columns.finish()
        return {
            "rows": self._rows,
            "columns": columns,
            "hashes": self._hashes.finish(),
            "modified": inheriting.last_modified(self._folder, columns),
            # By chance, so that each save checks about as many.
            "saves_until_check": 1 + secrets.randbelow(inheriting.SAVES_BETWEEN_CHECKS),
            "live_bytes": self.nbytes,
        }


class IncrementalWriter:
    """Writes a group of columns. A row that an inherited part has is only named in the order.

    `rows` and `blob_bytes`, which may be rough, set the size of the new parts.
    """

    def __init__(
        self,
        stem: str,
        specs: dict[str, Spec],
        earlier: SavedTable | None,
        *,
        most_parts: int,
        rows: int,
        blob_bytes: int,
    ) -> None:
        self._stem = stem
        self._specs = specs
        inherited = inheriting.inherit(earlier, specs, stem, most_parts)
        self._inherited = [part.entry for part in inherited]
        self._first_records = np.cumsum([0, *(len(part.hashes) for part in inherited)])
        no_hashes = np.empty((0, HASH_WORDS), np.uint64)
        self._index = HashIndex(np.concatenate([no_hashes, *(part.hashes for part in inherited)]))
        self._live_bytes = np.zeros(len(inherited), np.int64)
        self._next_record = int(self._first_records[-1])
        self._order = [np.empty(0, np.int64)]
        self._new_parts: list[_NewPart] = []
        total = rows * (HASH_BYTES + sum(map(fixed_bytes, filter(is_fixed, specs.values()))))
        total += 0 if all(map(is_fixed, specs.values())) else blob_bytes
        share = total * _PARTS_FOR_EACH_OF_A_FIRST_SAVE // most_parts
        self._part_bytes = max(share, _LEAST_FILE_BYTES * (len(specs) + 1))

    def append(self, values: dict[str, Any]) -> None:
        columns = [values[name] for name in self._specs if name in values]
        if not columns:
            return
        specs = list(self._specs.values())
        hashes = hash_rows(specs, columns)
        sizes = np.full(len(hashes), HASH_BYTES, np.int64)
        for spec, column in zip(specs, columns, strict=True):
            sizes += value_sizes(spec, column)
        records = self._index.find(hashes)
        is_new = records == NOT_FOUND
        parts = self._parts_of(records[~is_new])
        self._live_bytes += np.bincount(parts, sizes[~is_new], len(self._inherited)).astype(int)
        new = np.flatnonzero(is_new)
        records[new] = self._next_record + np.arange(len(new))
        self._next_record += len(new)
        self._order.append(records)
        while len(new):
            part = self._open_part()
            fitting = np.searchsorted(np.cumsum(sizes[new]), self._part_bytes - part.nbytes) + 1
            places, new = new[:fitting], new[fitting:]
            picked = {name: _pick(values[name], places) for name in self._specs}
            part.append(picked, hashes[places], int(sizes[places].sum()))

    def _parts_of(self, records: Array) -> Array:
        """Returns the number of each record's part. New records count as one more part."""
        return np.searchsorted(self._first_records, records, side="right") - 1

    def _open_part(self) -> _NewPart:
        if not self._new_parts or self._new_parts[-1].nbytes >= self._part_bytes:
            self._new_parts.append(_NewPart(self._stem, self._specs))
        return self._new_parts[-1]

    def finish(self) -> dict[str, Any]:
        """Drops the parts that no row needs, and returns the group's entry in the manifest."""
        entries = []
        dropped_rows = [0]  # before each part
        for entry, live_bytes in zip(self._inherited, self._live_bytes.tolist(), strict=True):
            if live_bytes:
                entries.append(entry | {"live_bytes": live_bytes})
            else:
                self._unlink(entry)
            dropped_rows.append(dropped_rows[-1] + (0 if live_bytes else entry["rows"]))
        order = np.concatenate(self._order)
        order -= np.array(dropped_rows)[self._parts_of(order)]
        order_path = f"{self._stem}.{next(iter(self._specs))}.order.npy"
        return {
            "columns": list(self._specs),
            "order": write_compact(order_path, order, differences=True),
            "parts": entries + [part.finish() for part in self._new_parts],
        }

    def _unlink(self, part: dict[str, Any]) -> None:
        arrays = [array for column in part["columns"].values() for array in column.values()]
        for array in (*arrays, part["hashes"]):
            os.unlink(os.path.join(os.path.dirname(self._stem), os.path.basename(array["file"])))


def _pick(values: Any, places: Array) -> Any:
    """Returns the values at these places, which ascend."""
    if places[-1] - places[0] == len(places) - 1:
        return values[places[0] : places[-1] + 1]
    if isinstance(values, list):
        return [values[place] for place in places.tolist()]
    return values[places]
