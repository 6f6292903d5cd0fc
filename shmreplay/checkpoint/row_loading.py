"""Handing saved rows to the core's Loader, as rows of a table whose leaf options may differ."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.checkpoint.columns import raw_codec
from shmreplay.checkpoint.compressed import Stored
from shmreplay.checkpoint.saved_rows import Portion, SavedRows
from shmreplay.data.row_format import RowFormat
from shmreplay.data.values import Array
from shmreplay.errors import SignatureError


def select(portion: Portion, keep: Array) -> Portion:
    """Leaves only the rows that a mask of all the table's rows has."""
    mask = keep[portion.rows.start : portion.rows.stop]

    def kept(values: Any) -> Any:
        return list(itertools.compress(values, mask)) if isinstance(values, list) else values[mask]

    stored = portion.stored
    if stored:
        data = stored.data[np.repeat(mask, stored.lengths)]
        stored = Stored(data, stored.lengths[mask], stored.ids[mask], stored.dictionaries)
    leaves = {leaf: kept(values) for leaf, values in portion.leaves.items()}
    described = portion.described and kept(portion.described)
    return Portion(kept(np.asarray(portion.rows)), leaves, described, stored)


def add_rows(
    loader: _core.Loader, row: RowFormat, saved: SavedRows, portion: Portion, timeout: float | None
) -> None:
    """Adds a portion to a table whose rows have the format `row`."""
    rows, leaves, described, stored = portion
    if stored:
        packer, values = row.list_packer(row.in_row), [leaves[leaf] for leaf in row.in_row]
        flags = saved.is_described[rows].view(np.uint8)
        try:
            loader.add_stored_rows(
                packer, values, len(rows), *stored, row.packed_sizes, flags, timeout
            )
        except SignatureError:
            raise
        except ValueError as error:
            raise saved.undecodable(rows, error) from None
        return
    blobs: list[list[Any]] | None = None
    if row.variable:
        blobs = raw_codec(row).encode_rows([leaves[leaf] for leaf in row.variable])
    # The blob of an item that describes itself must not get packed leaves.
    runs = itertools.groupby(described, lambda own: len(own) > 0) if described else [(False, rows)]
    end = 0
    for describes_itself, run in runs:
        own_blobs = [[own] for own in run] if described else rows
        begin, end = end, end + len(own_blobs)
        fixed = row.in_row if describes_itself else row.fixed
        values = [leaves[leaf][begin:end] for leaf in fixed]
        run_blobs = own_blobs if describes_itself else blobs and blobs[begin:end]
        loader.add_rows(row.list_packer(fixed), values, end - begin, run_blobs, timeout)
