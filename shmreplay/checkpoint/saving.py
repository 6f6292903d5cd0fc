"""Writing tables to a checkpoint while they are in use."""

from __future__ import annotations

import contextlib
import datetime
import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.checkpoint import folders, manifest
from shmreplay.checkpoint.arrays import ArrayWriter, Progress
from shmreplay.checkpoint.columns import (
    BLOBS_AT_ONCE,
    DESCRIBED,
    ColumnWriter,
    piece_bytes,
    raw_codec,
)
from shmreplay.common.arguments import Deadline
from shmreplay.data import mixed
from shmreplay.data.attachment import Attachment
from shmreplay.data.row_format import NO_LEAVES
from shmreplay.data.values import Array
from shmreplay.errors import OutOfSpaceError
from shmreplay.storage.kinds import absolute_path

_NO_BYTES = np.empty(0, np.uint8)


def save(
    tables: Sequence[Attachment],
    path: str | os.PathLike[str],
    *,
    progress: Progress | None = None,
    timeout: float | None = None,
) -> str:
    """Saves the tables as one checkpoint, and returns its absolute path.

    Each is taken at one instant, in the order given. `timeout` covers the waits for locks, not the
    writing.
    """
    path = absolute_path(path)
    deadline = Deadline(timeout)
    try:
        with folders.publishing(path, deadline) as data, contextlib.ExitStack() as pins:
            sources = [pins.enter_context(_Source(table, deadline)) for table in tables]
            now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
            total = sum(source.data_bytes for source in sources)
            done = 0
            entries = []
            for number, source in enumerate(sources):
                stem = os.path.join(data, str(number))
                for size in source.write_rows(stem):
                    done = min(done + size, total)
                    if progress:
                        progress(done, total)
                entries.append(source.finish(stem))
            contents = {"saved_at": now, "data": os.path.basename(data), "tables": entries}
            manifest.write(os.path.join(data, manifest.NAME), contents)
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise OutOfSpaceError(
                f"a file of the checkpoint {path!r} would be larger than is allowed; raise "
                "`ulimit -f`, or save to a file system that takes larger files"
            ) from None
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise _no_room(tables, path, error) from None
    if progress:
        progress(total, total)
    return path


def _no_room(tables: Sequence[Attachment], path: str, error: OSError) -> OutOfSpaceError:
    usages = [(table.core.usage(), table.core.size()) for table in tables]
    needed = sum(
        usage["rows_in_use"] * usage["row_bytes"] + usage["arena_live_bytes"] + 64 * size
        for usage, size in usages
    )
    folder = path
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return OutOfSpaceError(
        f"the checkpoint {path!r} needs about {needed} bytes beside any earlier one, and its file "
        f"system has {shutil.disk_usage(folder).free} bytes free ({error.strerror}); make room or "
        "save elsewhere"
    )


class _Source:
    """Writes one table as it was at one instant. Its items stay pinned until they are written."""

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
        self._leaves: list[ColumnWriter] = []
        self._described: ColumnWriter | None = None
        blob_bytes = table.core.usage()["arena_live_bytes"]
        self.data_bytes = len(self._rows) * self._row.row_bytes + blob_bytes

    def __enter__(self) -> _Source:
        return self

    def __exit__(self, *_: object) -> None:
        self._snapshot.close()

    def write_rows(self, stem: str) -> Iterator[int]:
        """Writes the rows in pieces, unpinning each, and yields the size of each."""
        specs = self._row.schema.specs
        self._leaves = [ColumnWriter(f"{stem}.leaf{leaf}", spec) for leaf, spec in enumerate(specs)]
        if self._describes_itself.any():
            self._described = ColumnWriter(f"{stem}.described", DESCRIBED)
        for begin, end, blobs in self._pieces():
            self._write_fixed(begin, end)
            if blobs:
                self._write_blobs(blobs, self._describes_itself[begin:end].tolist())
            self._snapshot.release_before(end)
            yield (end - begin) * self._row.row_bytes + sum(map(_size, blobs))

    def _pieces(self) -> Iterator[tuple[int, int, list[Array | None]]]:
        limit, row_bytes = piece_bytes(len(self._leaves)), self._row.row_bytes
        has_blobs = bool(self._row.variable or self._described)
        step = BLOBS_AT_ONCE if has_blobs else max(1, limit // max(1, row_bytes))
        for begin in range(0, len(self._rows), step):
            rows = self._rows[begin : begin + step]
            if not has_blobs:
                yield begin, begin + len(rows), []
                continue
            blobs = self._table.core.blobs(rows, self._table.core)
            first = size = 0
            for end, blob in enumerate(blobs, 1):
                size += row_bytes + _size(blob)
                if size >= limit or end == len(blobs):
                    yield begin + first, begin + end, blobs[first:end]
                    first, size = end, 0

    def _write_fixed(self, begin: int, end: int) -> None:
        fixed = self._row.fixed
        if not fixed:
            return
        rows = self._rows[begin:end]
        if self._described:  # the row of such an item holds an earlier item's bytes; 0 gives zeros
            rows = np.where(self._describes_itself[begin:end], np.uint32(0), rows)
        arrays = self._table.core.gather(self._row.list_packer(fixed), rows, None)
        for leaf, array in zip(fixed, arrays, strict=True):
            self._leaves[leaf].append(array)

    def _write_blobs(self, blobs: list[Array | None], describes_itself: list[bool]) -> None:
        pairs = list(zip(blobs, describes_itself, strict=True))
        if self._described:
            self._described.append([blob if own else _NO_BYTES for blob, own in pairs])
        if self._row.variable:
            decoded = [self._codec.decode(None if own else blob) for blob, own in pairs]
            for place, leaf in enumerate(self._row.variable):
                self._leaves[leaf].append([values[place] for values in decoded])

    def finish(self, stem: str) -> dict[str, Any]:
        """Writes the items' fields, and returns the table's entry in the manifest."""
        config = self._table.config
        names = manifest.ITEM_FIELDS | (manifest.RUN_FIELDS if config.items else {})
        if len(self._fields["episode"]):
            names |= manifest.EPISODE_FIELDS
        fields = {}
        for name, dtype in names.items():
            writer = ArrayWriter(f"{stem}.{name}.npy", dtype)
            writer.append(self._fields[name].astype(dtype, copy=False))
            fields[name] = writer.finish()
        counters = self._snapshot.counters()
        # The core's count wraps below zero; the manifest has it with its sign.
        counters["refunded"] = (counters["refunded"] + 2**63) % 2**64 - 2**63
        leaves = zip(self._row.schema.paths, self._leaves, strict=True)
        signature = self._schema.to_json() if self._schema else config.signature
        return {
            "config": config.to_json() | {"signature": signature},
            "counters": {name: counters[name] for name in manifest.COUNTERS},
            "finished": self._snapshot.finished(),
            "rows": len(self._rows),
            "fields": fields,
            "leaves": [{"path": list(path)} | writer.finish() for path, writer in leaves],
            "described": self._described and self._described.finish(),
        }


def _size(blob: Array | None) -> int:
    return 0 if blob is None else len(blob)
