"""Which parts of the last checkpoint an incremental save keeps, and the hard links that keep them.

A part that is not kept costs nothing but time: its live rows are written again, from the table.
So that is also the answer to damage, to dead rows, and to a file system without hard links.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from typing import Any, NamedTuple

import numpy as np

from shmreplay.checkpoint.arrays import SavedArray, sync, write_array
from shmreplay.checkpoint.columns import row_ranges
from shmreplay.checkpoint.parts import Part
from shmreplay.checkpoint.reading import Checkpoint, SavedTable
from shmreplay.checkpoint.row_hashes import HASH_BYTES, HASH_WORDS, hash_rows
from shmreplay.common.log import logger
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array
from shmreplay.errors import CheckpointError

SAVES_BETWEEN_CHECKS = 32

_MOST_BYTES_FOR_EACH_LIVE = 2
_ALWAYS_CHECKED_BYTES = 16 << 20


class Inherited(NamedTuple):
    """A part whose files are linked into the new checkpoint."""

    entry: dict[str, Any]
    hashes: Array


def earlier_tables(path: str | None) -> dict[str, SavedTable]:
    """Opens the checkpoint to inherit from. One that cannot be opened gives nothing."""
    try:
        return Checkpoint(path).tables if path else {}
    except (CheckpointError, ImportError) as error:
        _warn(error)
        return {}


def _warn(error: Exception) -> None:
    logger().warning("the last checkpoint is not sound, so its data is written anew: %s", error)


def inherit(
    earlier: SavedTable | None, specs: dict[str, Spec], stem: str, most_parts: int
) -> list[Inherited]:
    """Links the parts of these columns that are worth keeping, into the folder of `stem`."""
    if earlier is None:
        return []
    parts = earlier.data.columns.parts_of(specs)
    is_small = sum(map(_stored_bytes, parts)) <= _ALWAYS_CHECKED_BYTES
    inherited = []
    for part in _worth_keeping(parts, most_parts):
        try:
            linked = _link_part(earlier.path, part, stem, check=is_small)
        except CheckpointError as error:
            _warn(error)
            continue
        if linked:
            inherited.append(linked)
    return inherited


def _stored_bytes(part: Part) -> int:
    return part.rows * HASH_BYTES + sum(column.nbytes for column in part.columns.values())


def _live_bytes(part: Part) -> int:
    """Returns how much the table's rows took from the part, when it was last saved."""
    live = part.entry.get("live_bytes")
    return live if isinstance(live, int) and 0 <= live < 2**63 else _stored_bytes(part)


def _worth_keeping(parts: list[Part], most_parts: int) -> list[Part]:
    """Leaves out the parts that are most dead, and then the smallest, to stay within the bounds."""
    live = sum(map(_live_bytes, parts))
    stored = sum(map(_stored_bytes, parts))
    kept = sorted(parts, key=lambda part: _live_bytes(part) / max(1, _stored_bytes(part)))
    while kept and stored > _MOST_BYTES_FOR_EACH_LIVE * live:
        deadest = kept.pop(0)
        stored -= _stored_bytes(deadest) - _live_bytes(deadest)
    if len(kept) > most_parts:  # their rows make one more part
        kept = sorted(kept, key=_live_bytes, reverse=True)[: most_parts - 1]
    return [part for part in parts if part in kept]


def _link_part(source: str, part: Part, stem: str, *, check: bool) -> Inherited | None:
    """Returns None if the files cannot be linked, and raises CheckpointError for damage."""
    folder = os.path.dirname(stem)
    entry = part.entry
    hash_file = _hash_file(source, part)
    arrays = [array for column in part.columns.values() for array in column.files.values()]
    paths = [array.path for array in (*arrays, hash_file) if array is not None]
    with contextlib.ExitStack() as links:
        try:
            for path in paths:
                link = os.path.join(folder, os.path.basename(path))
                os.link(path, link, follow_symlinks=True)
                links.callback(os.unlink, link)
        except OSError:
            return None
        columns = {
            name: {role: _moved(entry["columns"][name][role], folder) for role in column.files}
            for name, column in part.columns.items()
        }
        modified = last_modified(folder, columns)
        countdown = entry.get("saves_until_check")
        is_due = not isinstance(countdown, int) or not 1 < countdown <= SAVES_BETWEEN_CHECKS
        if check or is_due or modified != entry.get("modified"):
            for array in arrays:
                array.verify()
        if modified != entry.get("modified"):  # a copy may not have reached the disk yet
            for path in paths:
                sync(os.path.join(folder, os.path.basename(path)))
        if hash_file is None:
            hashes = _hash_part(part)
            hash_entry = write_array(f"{stem}.{secrets.token_hex(6)}.hashes.npy", hashes)
        else:
            hashes = hash_file.whole()
            hash_entry = _moved(entry["hashes"], folder)
        links.pop_all()
    renewed = {
        "rows": part.rows,
        "columns": columns,
        "hashes": hash_entry,
        "modified": modified,
        "saves_until_check": SAVES_BETWEEN_CHECKS if is_due else entry["saves_until_check"] - 1,
    }
    return Inherited(renewed, hashes)


def _hash_file(source: str, part: Part) -> SavedArray | None:
    """Opens a part's hashes. A save that was not incremental wrote none."""
    try:
        return SavedArray(source, part.entry["hashes"], np.uint64, (part.rows, HASH_WORDS))
    except (CheckpointError, KeyError, TypeError, ValueError):  # they can be worked out again
        return None


def _hash_part(part: Part) -> Array:
    columns = list(part.columns.values())
    specs = [column.spec for column in columns]
    pieces = [np.empty((0, HASH_WORDS), np.uint64)]
    for begin, end in row_ranges(columns, part.rows):
        pieces.append(hash_rows(specs, [column.read(begin, end) for column in columns]))
    return np.concatenate(pieces)


def _moved(array: dict[str, Any], folder: str) -> dict[str, Any]:
    """Returns the entry that an array has once it is linked into this data folder."""
    return array | {"file": f"{os.path.basename(folder)}/{os.path.basename(array['file'])}"}


def last_modified(folder: str, columns: dict[str, Any]) -> int:
    """Returns when any file of a part's columns, in this data folder, was last written, in ns."""
    names = [os.path.basename(array["file"]) for c in columns.values() for array in c.values()]
    return max(os.stat(os.path.join(folder, name)).st_mtime_ns for name in names)
