"""Which rows of the last checkpoint an incremental save keeps, and the hard links that keep them.

A part that is not kept costs nothing but time: its live rows are written again, from the table.
So that is also the answer to damage, to dead rows, and to a file system without hard links.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmreplay.checkpoint import ranges
from shmreplay.checkpoint.arrays import file_name, sync
from shmreplay.checkpoint.columns import column_path
from shmreplay.checkpoint.parts import Group, Part, extents
from shmreplay.checkpoint.reading import Checkpoint
from shmreplay.checkpoint.saved_table import SavedTable
from shmreplay.checkpoint.sources import Source
from shmreplay.common.log import logger
from shmreplay.data.values import Array
from shmreplay.errors import CheckpointError

SAVES_BETWEEN_CHECKS = 32

_MOST_BYTES_FOR_EACH_LIVE = 2
_ALWAYS_CHECKED_BYTES = 16 << 20
_FILES_OF_A_TABLE = 4096
_FEWEST_PARTS = 8
_MOST_PARTS = 256


class Inherited(NamedTuple):
    """The parts of a group whose files are linked into the new checkpoint."""

    parts: list[Part]
    entries: list[dict[str, Any]]
    """Of each part, for the new manifest."""
    order: Array
    """As ranges: each row's record among these parts, or MISSING."""


@contextlib.contextmanager
def passing_over_damage() -> Iterator[None]:
    try:
        yield
    except (CheckpointError, ImportError) as error:
        logger().warning("the last checkpoint is not sound, so its data is written anew: %s", error)


def earlier_tables(path: str | None) -> dict[str, SavedTable]:
    """Opens the checkpoint to inherit from. One that cannot be opened gives nothing."""
    with passing_over_damage():
        return Checkpoint(path).tables if path else {}
    return {}


def inherit(source: Source, earlier: SavedTable | None, stem: str) -> list[Inherited]:
    """For each of the source's groups, links the parts that are worth keeping."""
    nothing = Inherited([], [], np.array([[ranges.MISSING, source.row_count]]))
    inherited = [nothing] * len(source.groups)
    with passing_over_damage():
        rows = None if earlier is None else _earlier_rows(source, earlier)
        if earlier is None or rows is None:
            return inherited
        groups = earlier.data.groups
        files = sum(len(group.parts[0].files) for group in groups if group.parts)
        most_parts = min(_MOST_PARTS, max(_FEWEST_PARTS, _FILES_OF_A_TABLE // max(1, files)))
        by_specs = {tuple(group.specs): group for group in groups}
        for number, specs in enumerate(source.groups):
            group = by_specs.get(tuple(specs))
            if group and group.specs == specs:
                inherited[number] = _inherit_group(group, rows, stem, most_parts)
    return inherited


def _earlier_rows(source: Source, earlier: SavedTable) -> Array | None:
    """Returns, as ranges, which row of the earlier table each row is, or None if none is known.

    Keys and ids tell only within one table's life between two loads. A key outlives that, but the
    item may meanwhile have passed through a table in which other leaves were mutable.
    """
    was_loaded = source.origin == earlier.stamp
    if not (was_loaded or source.lineage == earlier.lineage) or not source.row_count:
        return None
    if not earlier.data.is_stored_as(source.row, source.config):  # a load has compressed them anew
        return None
    if was_loaded and source.config.items:
        known = np.array([[source.first_loaded_id, earlier.rows]])
    else:
        known = earlier.id_ranges()
    return ranges.translate(ranges.from_numbers(source.ids), known)


def _inherit_group(group: Group, rows: Array, stem: str, most_parts: int) -> Inherited:
    records, counts = group.order_ranges().T
    order = ranges.translate(rows, ranges.in_turn(counts), records)
    order = ranges.translate(order, extents(group.parts))  # so that no range lies in two parts
    live = _live_bytes(group, order)
    is_small = sum(map(_stored_bytes, group.parts)) <= _ALWAYS_CHECKED_BYTES
    worth_keeping = _worth_keeping(live, most_parts)
    numbers, entries = [], []
    for number, part in enumerate(group.parts):
        with passing_over_damage():
            if part in worth_keeping and (entry := _link(part, f"{stem}.part{number}", is_small)):
                numbers.append(number)
                entries.append(entry)
    order = ranges.translate(order, extents(group.parts)[numbers])
    return Inherited([group.parts[number] for number in numbers], entries, order)


def _stored_bytes(part: Part) -> int:
    return part.rows + sum(file.nbytes for file in part.files)  # so that empty rows count too


def _live_bytes(group: Group, order: Array) -> dict[Part, int]:
    """Measures what the records in these ranges take of each part that has any."""
    live = {}
    for part, (first, rows) in zip(group.parts, extents(group.parts), strict=True):
        own = order[(order[:, 0] >= first) & (order[:, 0] < first + rows)]
        if len(own):
            begins, counts = own[:, 0] - first, own[:, 1]
            columns = [part.columns[name] for name in group.specs]
            sizes = [c.bytes_before(begins + counts) - c.bytes_before(begins) for c in columns]
            rest = _stored_bytes(part) - sum(column.values.nbytes for column in columns)
            live[part] = int(np.sum(sizes)) + rest * int(counts.sum()) // part.rows
    return live


def _worth_keeping(live: dict[Part, int], most_parts: int) -> set[Part]:
    """Leaves out the parts that are most dead, and then the smallest, to stay within the bounds."""
    excess = sum(map(_stored_bytes, live)) - _MOST_BYTES_FOR_EACH_LIVE * sum(live.values())
    kept = sorted(live, key=lambda part: live[part] / _stored_bytes(part))
    while excess > 0:
        deadest = kept.pop(0)
        excess -= _stored_bytes(deadest) - live[deadest]
    return set(sorted(kept, key=live.__getitem__)[1 - most_parts :])  # the new rows make one more


def _link(part: Part, stem: str, must_check: bool) -> dict[str, Any] | None:
    """Returns the part's new entry, or None if it cannot be linked. Damage is a CheckpointError."""
    modified = max(file.modified for file in part.files)
    was_touched = modified != part.entry.get("modified")
    countdown = part.entry.get("saves_until_check")
    if not isinstance(countdown, int) or not 1 < countdown <= SAVES_BETWEEN_CHECKS:
        countdown, must_check = SAVES_BETWEEN_CHECKS + 1, True
    if must_check or was_touched:
        part.verify()
    columns: dict[str, Any] = {name: {} for name in part.columns}
    links = []
    try:
        for name, column in part.columns.items():
            for role, file in column.files.items():
                link = column_path(f"{stem}.{name}", role)
                os.link(file.path, link, follow_symlinks=True)
                links.append(link)
                columns[name][role] = part.entry["columns"][name][role] | {"file": file_name(link)}
    except OSError:
        for link in links:
            os.unlink(link)
        return None
    for link in links if was_touched else ():  # a copy may not have reached the disk yet
        sync(link)
    checks = {"modified": modified, "saves_until_check": countdown - 1}
    return {"rows": part.rows, "columns": columns} | checks


def part_paths(folder: str, columns: dict[str, Any]) -> list[str]:
    """Lists the files of a part's columns, in this data folder."""
    arrays = [array for column in columns.values() for array in column.values()]
    return [os.path.join(folder, os.path.basename(array["file"])) for array in arrays]


def new_part(folder: str, rows: int, columns: dict[str, Any]) -> dict[str, Any]:
    """Returns the entry of a part that has just been written."""
    modified = max(os.stat(path).st_mtime_ns for path in part_paths(folder, columns))
    countdown = 1 + secrets.randbelow(SAVES_BETWEEN_CHECKS)  # so that each save checks as many
    return {"rows": rows, "columns": columns, "modified": modified, "saves_until_check": countdown}
