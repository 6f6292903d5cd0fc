"""Reading a live table, as it was at one instant, into the columns of a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.checkpoint import manifest
from shmreplay.checkpoint.columns import (
    BLOBS_AT_ONCE,
    DESCRIBED,
    piece_bytes,
    raw_codec,
    split_blobs,
)
from shmreplay.checkpoint.compressed import BLOB_COLUMNS, DICTIONARY_COLUMNS, read_live_blobs
from shmreplay.checkpoint.table_columns import leaf_name
from shmreplay.common.arguments import Deadline
from shmreplay.data import mixed
from shmreplay.data.attachment import Attachment
from shmreplay.data.row_format import NO_LEAVES
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array

_NO_BYTES = np.empty(0, np.uint8)
_MOST_PACKED_BYTES = 64 << 20


class _Piece(NamedTuple):
    """Consecutive rows, with the values of the columns that come from their blobs."""

    begin: int
    end: int
    values: dict[str, Any]
    blob_bytes: int


class Source:
    """One table at one instant. Its items stay pinned until their rows have been read."""

    def __init__(self, table: Attachment, deadline: Deadline) -> None:
        self._table = table
        self._snapshot = _core.Snapshot(table.core, deadline.left())
        self._rows = self._snapshot.rows()
        self._fields = self._snapshot.fields()
        self._schema = table.schema  # after the snapshot, whose items may have just fixed it
        self._row = table.format.row if table.format else NO_LEAVES
        self._codec = raw_codec(self._row)
        self._describes_itself = np.full(len(self._rows), self._schema is None)
        if not table.config.items:  # each item is one row
            self._describes_itself = mixed.describes_itself(self._schema, self._fields["form"])
        self._has_described = bool(self._describes_itself.any())
        self._compresses = bool(table.config.compress)
        self._dictionaries: set[int] = set()
        self.name = table.config.name
        self.row_count = len(self._rows)
        self.blob_bytes = table.core.usage()["arena_live_bytes"]
        self.data_bytes = self.row_count * self._row.row_bytes + self.blob_bytes

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *_: object) -> None:
        self._snapshot.close()

    def groups(self) -> list[dict[str, Spec]]:
        """Lists the rows' columns, in groups whose values come and go together."""
        specs, mutable = self._row.schema.specs, self._row.roles.mutable
        leaves = self._row.in_row if self._compresses else self._row.leaves
        lasting = {leaf_name(leaf): specs[leaf] for leaf in leaves if leaf not in mutable}
        groups = [{leaf_name(leaf): specs[leaf]} for leaf in mutable]
        if self._compresses:
            return [lasting | BLOB_COLUMNS, *groups, DICTIONARY_COLUMNS]
        if self._has_described:
            groups.append({"described": DESCRIBED})
        return [lasting, *groups] if lasting else groups

    def read_rows(self, write: Callable[[dict[str, Any]], None]) -> Iterator[int]:
        """Gives `write` the rows in pieces, by column. It unpins each, and then yields its size."""
        pieces = self._stored_pieces() if self._compresses else self._plain_pieces()
        for begin, end, values, blob_bytes in pieces:
            write(self._read_fixed(begin, end) | values)
            self._snapshot.release_before(end)
            yield (end - begin) * self._row.row_bytes + blob_bytes

    def _stored_pieces(self) -> Iterator[_Piece]:
        average = self.data_bytes // max(1, self.row_count)
        step = min(
            BLOBS_AT_ONCE,
            piece_bytes(len(self._row.in_row)) // max(1, average),
            _MOST_PACKED_BYTES // max(1, sum(self._row.packed_sizes)),  # some may not compress
        )
        for begin in range(0, self.row_count, max(1, step)):
            rows = self._rows[begin : begin + max(1, step)]
            values = read_live_blobs(self._table.core, rows, self._dictionaries)
            yield _Piece(begin, begin + len(rows), values, sum(map(len, values["blob"])))

    def _plain_pieces(self) -> Iterator[_Piece]:
        limit, row_bytes = piece_bytes(len(self._row.leaves)), self._row.row_bytes
        has_blobs = bool(self._row.variable or self._has_described)
        step = BLOBS_AT_ONCE if has_blobs else max(1, limit // max(1, row_bytes))
        for begin in range(0, self.row_count, step):
            rows = self._rows[begin : begin + step]
            if not has_blobs:
                yield _Piece(begin, begin + len(rows), {}, 0)
                continue
            blobs = self._table.core.blobs(rows, self._table.core)
            first = blob_bytes = 0
            for end, blob in enumerate(blobs, 1):
                blob_bytes += 0 if blob is None else len(blob)
                if (end - first) * row_bytes + blob_bytes >= limit or end == len(blobs):
                    values = self._split_blobs(begin + first, blobs[first:end])
                    yield _Piece(begin + first, begin + end, values, blob_bytes)
                    first, blob_bytes = end, 0

    def _read_fixed(self, begin: int, end: int) -> dict[str, Any]:
        fixed = self._row.in_row
        if not fixed:
            return {}
        rows = self._rows[begin:end]
        if self._has_described:  # such an item's row holds an earlier item's bytes; 0 gives zeros
            rows = np.where(self._describes_itself[begin:end], np.uint32(0), rows)
        # In one call, so that a row's mutable leaves are all from before an update or after it.
        arrays = self._table.core.gather(self._row.list_packer(fixed), rows, None)
        return dict(zip(map(leaf_name, fixed), arrays, strict=True))

    def _split_blobs(self, begin: int, blobs: list[Array | None]) -> dict[str, Any]:
        describes_itself = self._describes_itself[begin : begin + len(blobs)].tolist()
        pairs = list(zip(blobs, describes_itself, strict=True))
        values: dict[str, Any] = {}
        if self._has_described:
            values["described"] = [blob if own else _NO_BYTES for blob, own in pairs]
        if self._row.variable:
            fitting = [None if own else blob for blob, own in pairs]
            for leaf, column in split_blobs(self._row, self._codec, fitting).items():
                values[leaf_name(leaf)] = column
        return values

    def fields(self) -> dict[str, Array]:
        """Returns the arrays over the items that a checkpoint of this table has."""
        dtypes = manifest.ITEM_FIELDS | (manifest.RUN_FIELDS if self._table.config.items else {})
        if len(self._fields["episode"]):
            dtypes |= manifest.EPISODE_FIELDS
        return {name: self._fields[name].astype(kind, copy=False) for name, kind in dtypes.items()}

    def facts(self) -> dict[str, Any]:
        """Returns what the table's entry in the manifest says, once the rows have been read."""
        config = self._table.config
        counters = self._snapshot.counters()
        # The core's count wraps below zero; the manifest has it with its sign.
        counters["refunded"] = (counters["refunded"] + 2**63) % 2**64 - 2**63
        names = [*manifest.COUNTERS, *filter(counters.get, manifest.OPTIONAL_COUNTERS)]
        if "min_version" in counters:
            names.append("min_version")
        signature = self._schema.to_json() if self._schema else config.signature
        facts = {
            "config": config.to_json() | {"signature": signature},
            "counters": {name: counters[name] for name in names},
            "finished": self._snapshot.finished(),
            "rows": self.row_count,
        }
        return facts | {"dictionaries": len(self._dictionaries)} if self._compresses else facts

    def leaf_paths(self) -> list[list[Any]]:
        return [list(path) for path in self._row.schema.paths]
