"""The rows of a saved table: all of them in pieces, for a load, or just some, for a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shmreplay.checkpoint.arrays import Digest, damaged
from shmreplay.checkpoint.columns import DESCRIBED, as_text, raw_codec, row_ranges, split_blobs
from shmreplay.checkpoint.compressed import (
    BLOB_COLUMNS,
    DICTIONARY_COLUMNS,
    SavedBlobs,
    Stored,
    count_packed_leaves,
    ranges_to_decode,
    raw_size,
)
from shmreplay.checkpoint.table_columns import TableColumns, leaf_name, names_in
from shmreplay.common.arguments import whole_number
from shmreplay.data import mixed
from shmreplay.data.compression import decode_stored
from shmreplay.data.row_format import RowFormat
from shmreplay.data.values import Array

_NO_BYTES = np.empty(0, np.uint8)
_ROWS_MEASURED = 64


class Piece(NamedTuple):
    """Consecutive rows of a saved table, from `begin` up to `end`."""

    begin: int
    end: int
    leaves: dict[int, Any]
    """By number: an array for a fixed leaf; otherwise a list, with text and objects as bytes."""
    described: list[Array] | None
    """For each row, the bytes of an item that describes itself, or none."""
    nbytes: int
    stored: Stored | None = None
    """If this is given, `leaves` and `described` may lack what it holds."""


class _Decoded(NamedTuple):
    """What lies in some rows' stored blobs, as a Piece has it."""

    leaves: dict[int, Any]
    described: list[Array] | None
    stored: Stored


class SavedRows:
    """Reads the rows of a table's entry in the manifest.

    `forms` gives the forms of the items that describe themselves, by row, and -1 for other rows.
    """

    def __init__(
        self,
        folder: str,
        entry: dict[str, Any],
        row: RowFormat,
        forms: Callable[[], Array],
        *,
        compressed: bool,
    ) -> None:
        self.row = row
        count: int = entry["rows"]
        self._count = count
        self._forms = forms
        if len(entry["leaves"]) != len(row.leaves):
            raise ValueError(f"it lists {len(entry['leaves'])} leaves, not {len(row.leaves)}")
        self._plain_leaves = row.in_row if compressed else row.leaves
        specs = {leaf_name(leaf): row.schema.specs[leaf] for leaf in self._plain_leaves}
        if compressed:
            specs |= BLOB_COLUMNS
        elif "described" in names_in(entry):
            specs["described"] = DESCRIBED
        wanted = {name: (spec, count) for name, spec in specs.items()}
        if compressed:
            dictionaries = whole_number("dictionaries", entry["dictionaries"], 0)
            wanted |= {name: (spec, dictionaries) for name, spec in DICTIONARY_COLUMNS.items()}
        self.columns = TableColumns(folder, entry, wanted)
        self.blobs = SavedBlobs(self.columns, count, dictionaries) if compressed else None
        self._described = self.columns["described"] if "described" in specs else None
        self.can_describe_items = compressed or self._described is not None
        self._streamed = {name: self.columns[name] for name in specs if name != "blob_dictionary"}
        self.nbytes = sum(column.nbytes for column in self._streamed.values())
        self._codec = raw_codec(row)

    def varying_bytes(self) -> int:
        """Returns the size of the variable leaves; if they are compressed, roughly."""
        if self.blobs is None:
            return sum(self.columns[leaf_name(leaf)].nbytes for leaf in self.row.variable)
        if not self.row.variable or not self._count:
            return 0
        rows = np.unique(np.linspace(0, self._count - 1, _ROWS_MEASURED, dtype=np.int64))
        average = sum(map(raw_size, self.columns["blob"].take(rows))) // len(rows)
        return self._count * max(0, average - sum(self.row.packed_sizes))

    def _bytes_between(self, begin: int, end: int) -> int:
        columns = self._streamed.values()
        return int(sum(column.bytes_before(end) - column.bytes_before(begin) for column in columns))

    def pieces(self, *, keep_stored: bool = False) -> Iterator[Piece]:
        """Yields every row, in pieces. Some checksums are compared only after the last.

        With `keep_stored`, compressed data comes as it is stored. The caller must then check that
        the packed leaves decode.
        """
        if self.blobs:
            self.blobs.check_dictionaries()
        digests = {name: Digest() for name in self._streamed}
        for begin, end in row_ranges(list(self._streamed.values()), self._count):
            values = {
                name: column.read(begin, end, digests[name])
                for name, column in self._streamed.items()
            }
            leaves = {leaf: values[leaf_name(leaf)] for leaf in self._plain_leaves}
            nbytes = self._bytes_between(begin, end)
            piece = Piece(begin, end, leaves, values.get("described"), nbytes)
            if self.blobs:
                yield from self._with_blobs(piece, values["blob"], keep_stored)
            else:
                self._check_described(piece)
                yield piece
        for name, column in self._streamed.items():
            column.check(digests[name])

    def _with_blobs(self, piece: Piece, blobs: list[bytes], keep_stored: bool) -> Iterator[Piece]:
        assert self.blobs
        rows = np.arange(piece.begin, piece.end)
        # The core cannot tell whether what it decodes is sound text, or a sound description.
        if keep_stored and not self.row.variable and (self._forms()[rows] < 0).all():
            yield piece._replace(stored=self.blobs.stored(rows, blobs))
            return
        for first, last in ranges_to_decode(blobs, sum(self.row.packed_sizes)):
            leaves, described, stored = self._decode(rows[first:last], blobs[first:last])
            leaves |= {leaf: values[first:last] for leaf, values in piece.leaves.items()}
            begin, end = piece.begin + first, piece.begin + last
            decoded = Piece(begin, end, leaves, described, self._bytes_between(begin, end))
            self._check_described(decoded)
            yield decoded._replace(stored=stored) if keep_stored else decoded

    def _decode(self, rows: Array, stored_blobs: list[bytes]) -> _Decoded:
        assert self.blobs
        stored = self.blobs.stored(rows, stored_blobs)
        describes_itself = self._forms()[rows] >= 0
        try:
            counts = np.where(describes_itself, 0, len(self.row.packed))
            if list(map(count_packed_leaves, stored_blobs)) != counts.tolist():
                raise ValueError("it has the wrong number of compressed leaves")
            packed, blobs = decode_stored(self.row, *stored)
            pairs = list(zip(blobs, describes_itself.tolist(), strict=True))
            leaves = dict(zip(self.row.packed, packed, strict=True))
            if self.row.variable:
                leaves |= self._variable_leaves([None if own else blob for blob, own in pairs])
        except ValueError as error:
            raise self.blobs.damage(rows, error) from None
        if not describes_itself.any():
            return _Decoded(leaves, None, stored)
        described = [blob if own and blob is not None else _NO_BYTES for blob, own in pairs]
        return _Decoded(leaves, described, stored)

    def _variable_leaves(self, blobs: list[Array | None]) -> dict[int, Any]:
        """Splits plain blobs into leaves. Raises ValueError if they are not sound."""
        leaves = split_blobs(self.row, self._codec, blobs)
        for leaf, values in leaves.items():
            spec = self.row.schema.specs[leaf]
            if spec.dtype.kind == "U":
                for value in values:
                    for element in value.flat if spec.shape else [value]:
                        as_text(element)
        return leaves

    def _check_described(self, piece: Piece) -> None:
        for row, blob in enumerate(piece.described or (), piece.begin):
            if len(blob) or self._forms()[row] >= 0:
                self._decode_item(row, blob)

    def _decode_item(self, row: int, blob: Array) -> mixed.DescribedItem:
        form = int(self._forms()[row])
        try:
            if form < 0:
                raise ValueError("it fits the signature")
            return mixed.decode_item(blob, form)
        except ImportError:
            raise
        except Exception as error:  # bytes from outside can make a parser raise anything
            path = self.columns["blob" if self.blobs else "described"].path_of(row)
            raise damaged(path, f"item {row} cannot be decoded ({error})") from None

    def _take_decoded(self, rows: Array) -> _Decoded:
        assert self.blobs
        return self._decode(rows, self.columns["blob"].take(rows))

    def take(self, rows: Array, leaves: tuple[int, ...]) -> list[Any]:
        """Reads some leaves of these rows, which ascend, as a piece has them."""
        found = {
            leaf: self.columns[leaf_name(leaf)].take(rows)
            for leaf in set(leaves).intersection(self._plain_leaves)
        }
        if len(found) < len(leaves):
            found |= self._take_decoded(rows).leaves
        return [found[leaf] for leaf in leaves]

    def take_described(self, row: int) -> mixed.DescribedItem:
        """Reads an item that describes itself."""
        rows = np.array([row])
        blobs = (
            self._described.take(rows) if self._described else self._take_decoded(rows).described
        )
        assert blobs
        return self._decode_item(row, blobs[0])
