"""A saved sequence table without its data, in the core, which can then follow its links.

So the plans that read a live table read a checkpoint too. They give each leaf as its rows, which
are then taken from the files.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from shmreplay import _core
from shmreplay.checkpoint import manifest
from shmreplay.data.formats import Format, TransitionFormat
from shmreplay.data.row_format import NO_LEAVES, RowFormat
from shmreplay.data.schema import Schema
from shmreplay.data.values import Array
from shmreplay.engine.config import KEY_SPAN, LimiterConfig, TableConfig
from shmreplay.engine.items_config import ItemsConfig
from shmreplay.engine.selector_config import FIFO
from shmreplay.storage import segments

if TYPE_CHECKING:
    from shmreplay.checkpoint.saved_table import SavedTable

_CHUNK_BITS = 5
_FIRST_ROW = 1 << _CHUNK_BITS  # a load into a new table fills its rows in order, from here
_READ_AT_ONCE = 32 << 20


def reached_rows(saved: SavedTable, fields: dict[str, Array], items: ItemsConfig) -> Array:
    """Returns a mask of the saved rows that items with these fields read."""
    reached = np.zeros(saved.rows, bool)
    reached[_core.Snapshot(_load(saved, fields, items), None).rows() - _FIRST_ROW] = True
    return reached


def open_skeleton(saved: SavedTable) -> tuple[_core.Engine, Format]:
    """Returns a table whose keys are the saved items' places, and the format that reads it."""
    items, item_format = saved.config.items, copy.copy(saved.format)
    assert items
    is_summing = isinstance(item_format, TransitionFormat) and items.length > 1
    reward = item_format.layout.reward_leaf if is_summing else None  # type: ignore[attr-defined]
    item_format.row = _RowsInFiles(saved, reward)  # type: ignore[assignment]
    item_format = item_format.reading(item_format.output, item_format.plain_reads())
    return _load(saved, saved.fields(), items, reward), item_format


class _RowsInFiles:
    """Stands for the `RowFormat` of a skeleton. It holds at most a reward, for the core to sum."""

    def __init__(self, saved: SavedTable, reward: int | None) -> None:
        self._data = saved.data
        self.schema, self.leaves = saved.format.row.schema, saved.format.row.leaves
        self.offsets = {} if reward is None else {reward: 0}

    def gather(self, _: Any, rows: Array, leaves: tuple[int, ...], unpickle: bool) -> list[Any]:
        return self._data.gather(np.maximum(rows.astype(np.int64) - _FIRST_ROW, -1), leaves)


def _load(
    saved: SavedTable, fields: dict[str, Array], items: ItemsConfig, leaf: int | None = None
) -> _core.Engine:
    """Makes a table of these items, whose rows hold only that leaf."""
    stored, count = saved.format.row, len(fields["key"])
    row = NO_LEAVES if leaf is None else RowFormat(Schema([stored.schema.specs[leaf]]))
    core = _private_table(saved.config.name, items, saved.rows, row.row_bytes)
    shape = row.to_core(_CHUNK_BITS, False)
    core.publish_signature("null", shape, None)
    loader = _core.Loader(core, shape, "", saved.rows, saved.rows * row.row_bytes)
    with contextlib.closing(loader):
        step = 1 + _READ_AT_ONCE // (8 + row.row_bytes + sum(stored.packed_sizes))
        for first in range(0, saved.rows, step):
            rows = np.arange(first, min(saved.rows, first + step))
            values = [] if leaf is None else saved.data.take(rows, (leaf,))
            loader.add_rows(row.packer, values, len(rows), None, None)
        own = {name: array for name, array in fields.items() if name in ("step", "length", "form")}
        own |= {"key": np.arange(count), "times_sampled": np.zeros(count, np.uint32)}
        counters = dict.fromkeys(manifest.COUNTERS, 0)
        loader.commit(_core.Random(0), own, saved.steps(), counters, 0, None)
    return core


def _private_table(name: str, items: ItemsConfig, rows: int, row_bytes: int) -> _core.Engine:
    """Makes an empty table in this process's own memory, which needs no server and no /dev/shm."""
    most_rows = rows + 4 * _FIRST_ROW
    limiter = LimiterConfig(1.0, 1, 0.0, KEY_SPAN, False)
    data_bytes = segments.rounded_size(most_rows * row_bytes)
    config = TableConfig(name, FIFO, FIFO, most_rows, 0, limiter, None, items, None, None, False)
    layout = dataclasses.replace(config, max_bytes=data_bytes).to_core(row_limit=most_rows)
    with contextlib.ExitStack() as opened:
        descriptors = []
        for size in (layout.control_bytes(), data_bytes, 0):
            file = opened.enter_context(segments.create_unnamed())
            file.truncate(segments.rounded_size(size))
            descriptors.append(file.fileno())
        control, row_data, arena = descriptors
        layout.format(control)
        core = _core.Engine(name, control, row_data, arena, [])
    core.serve(None)
    return core
