"""Reading a live table, as it was at one instant, into the columns of a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.checkpoint import manifest
from shmreplay.checkpoint.columns import (
    BLOBS_AT_ONCE,
    DESCRIBED,
    bytes_at_once,
    cut,
    leaf_name,
)
from shmreplay.checkpoint.compressed import BLOB_COLUMNS, read_live_blobs
from shmreplay.common.arguments import Deadline
from shmreplay.data.attachment import Attachment
from shmreplay.data.row_format import NO_LEAVES
from shmreplay.data.values import Array

_NO_BYTES = np.empty(0, np.uint8)
_MOST_PACKED_BYTES = 64 << 20


class Source:
    """One table at one instant. Its items stay pinned until their rows are released."""

    def __init__(self, table: Attachment, deadline: Deadline) -> None:
        self._core, self.config = table.core, table.config
        self._snapshot = snapshot = _core.Snapshot(table.core, deadline.left())
        self._rows, self.fields, self.steps = snapshot.rows(), snapshot.fields(), snapshot.steps()
        self.row_count = len(self._rows)
        self.ids = self.steps["id"] if self.config.items else self.fields["key"]
        """Of each row."""
        lineage, self.origin, self.first_loaded_id, _ = snapshot.identity()
        self.lineage = f"{lineage:016x}{self.origin:016x}"
        """Under one lineage, rows with the same id differ only in their mutable leaves."""

        self._schema = table.schema  # after the snapshot, whose items may have just fixed it
        self.row = row = table.format.row if table.format else NO_LEAVES
        forms = self.fields.get("form", np.zeros(0 if self._schema else self.row_count, np.uint8))
        described = (forms == _core.FOREIGN) | (self._schema is None)
        self._described = described if described.any() else None
        """Which rows hold an item that describes itself, if any does."""
        self._dictionaries: set[int] = set()
        blob_bytes = table.core.usage()["arena_live_bytes"]
        self._bytes_each = row.row_bytes + blob_bytes // max(1, self.row_count)
        self.data_bytes = self.row_count * self._bytes_each

        specs = row.schema.specs
        leaves = row.viewable if self.config.compress else sorted(row.viewable + row.variable)
        self.lasting = {leaf_name(leaf): specs[leaf] for leaf in leaves}
        """The columns whose values never change."""
        if self.config.compress:
            self.lasting |= BLOB_COLUMNS
        elif self._described is not None:
            self.lasting["described"] = DESCRIBED
        self.groups = [self.lasting] if self.lasting else []
        """Those columns, and then each mutable leaf."""
        self.groups += [{leaf_name(leaf): specs[leaf]} for leaf in row.roles.mutable]

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *_: object) -> None:
        self._snapshot.close()

    def portions(self) -> Iterator[tuple[int, int]]:
        """Cuts the rows into ranges to read at once."""
        step = bytes_at_once(len(self.row.leaves)) // max(1, self._bytes_each)
        if self.config.compress or self.row.variable or self._described is not None:
            packed_bytes = max(1, sum(self.row.packed_sizes))  # some may not compress
            step = min(step, BLOBS_AT_ONCE, _MOST_PACKED_BYTES // packed_bytes)
        for begin in range(0, self.row_count, max(1, step)):
            yield begin, min(self.row_count, begin + max(1, step))

    def release(self, begin: int, end: int) -> int:
        """Unpins a portion, after those before it, and returns about how many bytes it has."""
        self._snapshot.release_before(end)
        return (end - begin) * self._bytes_each

    def read_mutable(self, begin: int, end: int) -> list[Array]:
        # In one call, so that a row's mutable leaves are all from before an update or after it.
        return self._gather(slice(begin, end), self.row.roles.mutable)

    def read_lasting(self, places: Array | slice) -> Iterator[dict[str, Any]]:
        """Yields the lasting columns of these rows, for some of them at a time."""
        rows, leaves = self._rows[places], self.row.viewable
        if len(rows) == 0:
            return
        yield dict(zip(map(leaf_name, leaves), self._gather(places, leaves), strict=True))
        if self.config.compress:
            yield read_live_blobs(self._core, rows, self._dictionaries)
        elif self.row.variable or self._described is not None:
            own = (
                [False] * len(rows) if self._described is None else self._described[places].tolist()
            )
            blobs = self._core.blobs(rows, self._core)
            sizes = [0 if blob is None else len(blob) for blob in blobs]
            for some in cut(sizes, bytes_at_once(len(self.row.leaves))):
                yield self._split_blobs(blobs[some.start : some.stop], own[some.start : some.stop])

    def _gather(self, places: Array | slice, leaves: tuple[int, ...]) -> list[Array]:
        rows = self._rows[places]
        if self._described is not None:  # their rows hold an earlier item's bytes; 0 gives zeros
            rows = np.where(self._described[places], np.uint32(0), rows)
        return self._core.gather(self.row.list_packer(leaves), rows, None) if leaves else []

    def _split_blobs(self, blobs: list[Array | None], describes_itself: Any) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if self._described is not None:
            pairs = list(zip(blobs, describes_itself, strict=True))
            values["described"] = [blob if own else _NO_BYTES for blob, own in pairs]
            blobs = [None if own else blob for blob, own in pairs]
        if self.row.variable:
            values.update(
                zip(map(leaf_name, self.row.variable), self.row.codec.join(blobs), strict=True)
            )
        return values

    def facts(self) -> dict[str, Any]:
        """Returns what the table's entry in the manifest says beside its files."""
        counters = self._snapshot.counters()
        # The core's count wraps below zero; the manifest has it with its sign.
        counters["refunded"] = (counters["refunded"] + 2**63) % 2**64 - 2**63
        names = [*manifest.COUNTERS, *manifest.LATER_COUNTERS, "min_version"]
        signature = self._schema.to_json() if self._schema else self.config.signature
        return {
            "config": self.config.to_json() | {"signature": signature},
            "counters": {name: counters[name] for name in names if name in counters},
            "finished": self._snapshot.finished(),
            "rows": self.row_count,
            "lineage": self.lineage,
            "long_double_bits": manifest.long_double_bits(self._schema),
            "leaves": [{"path": list(path)} for path in self.row.schema.paths],
        }
