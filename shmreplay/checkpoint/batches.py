"""Batches of saved items, put together by the same formats that a live table uses."""

from __future__ import annotations

import secrets
from typing import Any

import numpy as np

from shmreplay.checkpoint.columns import as_text
from shmreplay.checkpoint.saved_rows import SavedRows
from shmreplay.data.blobs import blank
from shmreplay.data.formats import make_format
from shmreplay.data.nests import Nest
from shmreplay.data.row_format import stack
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, is_fixed
from shmreplay.data.values import Array
from shmreplay.engine.config import TableConfig
from shmreplay.engine.items_config import ItemsConfig


def read_batch(
    schema: Schema,
    config: TableConfig,
    data: SavedRows,
    fields: dict[str, Array],
    places: Array,
) -> Nest:
    """Reads the saved items at these places, in the form that a sample has."""
    item_format: Any = make_format(schema, config.items, config.leaf_options)
    item_format.row = RowGatherer(data)
    return item_format.read(None, _SavedItems(config.items, fields, places), unpickle=False)


class RowGatherer:
    """Stands in for a RowFormat. As there, rows count from 1, and row 0 is blank."""

    def __init__(self, data: SavedRows) -> None:
        self._data = data
        self.leaves = data.row.leaves

    def gather(
        self, _: None, rows: Array, leaves: tuple[int, ...], *__: object, **___: object
    ) -> list[Any]:
        wanted = np.union1d(rows, [0])
        order = np.searchsorted(wanted, rows)
        specs = [self._data.row.schema.specs[leaf] for leaf in leaves]
        columns = self._data.take(wanted[1:] - 1, leaves)
        return [_pick(spec, values, order) for spec, values in zip(specs, columns, strict=True)]


def _pick(spec: Spec, values: Any, order: Array) -> Any:
    """Puts a blank row before a leaf's values, and picks from them by `order`."""
    if is_fixed(spec):
        return np.concatenate([blank(spec, (1,)), values])[order]
    if spec.dtype.kind == "U":
        values = list(map(np.frompyfunc(as_text, 1, 1) if spec.shape else as_text, values))
    values.insert(0, blank(spec))
    return stack([values[place] for place in order.flat], spec, order.shape)


class _SavedItems:
    """Stands in for the core's Pinned."""

    def __init__(self, items: ItemsConfig | None, fields: dict[str, Array], places: Array) -> None:
        self._items, self._fields, self._places = items, fields, places

    def _field(self, name: str) -> Array:
        return self._fields[name][self._places].astype(np.int64)[:, None]

    def rows(self) -> Array:
        return self._places + 1

    def window_rows(self) -> Array:
        assert self._items
        steps = np.arange(self._items.length)
        return np.where(steps < self._field("length"), self._field("start") + 1 + steps, 0)

    def episode_rows(self) -> tuple[Array, Array]:
        lengths = self._field("length")[:, 0]
        starts = np.concatenate([[0], np.cumsum(lengths)])
        shifts = np.repeat(self._field("start")[:, 0] + 1 - starts[:-1], lengths)
        return shifts + np.arange(starts[-1]), starts

    def transition_rows(self) -> tuple[Array, ...]:
        assert self._items
        stack = np.arange(1 - (self._items.frame_stack or 1), 1)
        anchor = self._field("anchor")
        later = self._field("length") - 1 if self._items.future is None else anchor + 1
        rows = self.rows_at(anchor + stack), self.rows_at(later + stack), self.rows_at(anchor + 1)
        scalars = (self._fields[name][self._places] for name in ("reward", "bootstrap_discount"))
        return rows[0], rows[1], rows[2][:, 0], *scalars

    def runs(self) -> tuple[Array, Array]:
        return self._field("anchor")[:, 0], self._field("length")[:, 0]

    def rows_at(self, places: Array) -> Array:
        assert self._items
        first = self._field("start") + 1
        rows = np.where(places < self._field("length"), first + places, 0)
        return np.where(places >= 0, rows, 0 if self._items.zero_padding else first)

    def seed(self) -> int:
        return secrets.randbits(64)
