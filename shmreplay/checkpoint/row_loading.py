"""Handing saved rows to the core's Loader, as rows of a table whose leaf options may differ."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.checkpoint.columns import raw_codec
from shmreplay.checkpoint.compressed import Stored
from shmreplay.checkpoint.fitting import Contents
from shmreplay.checkpoint.reading import SavedTable
from shmreplay.checkpoint.saved_rows import Piece
from shmreplay.data.nests import Path
from shmreplay.data.row_format import RowFormat
from shmreplay.data.values import Array
from shmreplay.engine.config import TableConfig
from shmreplay.errors import SignatureError


class RowLoader:
    """Adds the rows that `contents` keeps to a table of that configuration and row format."""

    def __init__(
        self, saved: SavedTable, config: TableConfig, row: RowFormat, contents: Contents
    ) -> None:
        self._saved = saved
        self._row = row
        self._contents = contents
        self._codec = raw_codec(row)
        saved_row = saved.data.row
        self._saved_leaves = {path: leaf for leaf, path in enumerate(saved_row.schema.paths)}
        both_compress = bool(config.compress and saved.config.compress)
        self._keeps_stored = both_compress and _compressed(row) == _compressed(saved_row)

    def pieces(self) -> Iterator[Piece]:
        return self._saved.data.pieces(keep_stored=self._keeps_stored)

    def count_kept(self, piece: Piece) -> int:
        keep = self._mask(piece)
        return piece.end - piece.begin if keep is None else int(keep.sum())

    def _mask(self, piece: Piece) -> Array | None:
        rows = self._contents.rows
        return None if rows is None else rows[piece.begin : piece.end]

    def _values(self, piece: Piece, leaves: tuple[int, ...]) -> list[Any]:
        """Returns these leaves of the table's row, for the rows that are kept."""
        columns = []
        for leaf in leaves:
            saved_leaf = self._saved_leaves.get(self._row.schema.paths[leaf])
            if saved_leaf is None:  # the one leaf that an option can add
                assert self._contents.row_rewards is not None
                columns.append(self._contents.row_rewards[piece.begin : piece.end])
            else:
                columns.append(piece.leaves[saved_leaf])
        return [_kept(values, self._mask(piece)) for values in columns]

    def add(self, loader: _core.Loader, piece: Piece, timeout: float | None) -> None:
        if piece.stored:
            self._add_stored(loader, piece, piece.stored, timeout)
            return
        row, count = self._row, self.count_kept(piece)
        blobs: list[list[Any]] | None = None
        if row.variable:
            columns = self._values(piece, row.variable)
            blobs = [self._codec.encode(list(values)) for values in zip(*columns, strict=True)]
        fixed = self._values(piece, row.fixed)
        if not piece.described:
            loader.add_rows(row.list_packer(row.fixed), fixed, count, blobs, timeout)
            return
        # The blob of an item that describes itself must not get packed leaves.
        described = _kept(piece.described, self._mask(piece))
        begin = 0
        for describes_itself, run in itertools.groupby(described, key=lambda own: len(own) > 0):
            own_blobs = [[own] for own in run]
            end = begin + len(own_blobs)
            leaves = row.in_row if describes_itself else row.fixed
            by_leaf = dict(zip(row.fixed, fixed, strict=True))
            values = [by_leaf[leaf][begin:end] for leaf in leaves]
            run_blobs = own_blobs if describes_itself else blobs and blobs[begin:end]
            loader.add_rows(row.list_packer(leaves), values, end - begin, run_blobs, timeout)
            begin = end

    def _add_stored(
        self, loader: _core.Loader, piece: Piece, stored: Stored, timeout: float | None
    ) -> None:
        row, keep = self._row, self._mask(piece)
        rows = _kept(np.arange(piece.begin, piece.end), keep)
        if keep is not None:
            data = stored.data[np.repeat(keep, stored.lengths)]
            stored = Stored(data, stored.lengths[keep], stored.ids[keep], stored.dictionaries)
        describes_itself = (self._saved.described_forms[rows] >= 0).view(np.uint8)
        packer, values = row.list_packer(row.in_row), self._values(piece, row.in_row)
        try:
            loader.add_stored_rows(
                packer, values, len(rows), *stored, row.packed_sizes, describes_itself, timeout
            )
        except SignatureError:
            raise
        except ValueError as error:
            assert self._saved.data.blobs
            raise self._saved.data.blobs.damage(rows, error) from None


def _compressed(row: RowFormat) -> list[Path]:
    return [row.schema.paths[leaf] for leaf in row.roles.compressed]


def _kept(values: Any, keep: Array | None) -> Any:
    if keep is None:
        return values
    return list(itertools.compress(values, keep)) if isinstance(values, list) else values[keep]
