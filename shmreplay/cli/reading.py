"""Items as `peek` and `export` read them: without a sample, and without unpickling."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.checkpoint import SavedTable
from shmreplay.checkpoint.manifest import FOREIGN
from shmreplay.cli import targets
from shmreplay.data import described
from shmreplay.data.attachment import Attachment
from shmreplay.data.formats import Format, make_format
from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, fixed_bytes, is_fixed
from shmreplay.data.values import Array
from shmreplay.replay_sample import SampleInfo

_INFO = ("key", "priority", "times_sampled")
_BATCH_BYTES = 8 << 20
_MOST_FIXED_ITEMS = 16_384
_MOST_VARYING_ITEMS = 64


class Batch(NamedTuple):
    """Each leaf has the items' axis first. An object is the bytes of its pickle."""

    info: dict[str, Array]
    """The key, priority and times_sampled of each item."""
    schema: Schema
    leaves: list[Any]
    self_described: bool = False


def open_items(target: str, saved_table: str | None) -> LiveItems | SavedItems:
    if checkpoint := targets.checkpoint_at(target, saved_table):
        return SavedItems(targets.saved_table(checkpoint, saved_table))
    return LiveItems(targets.live_table(target)[1])


class LiveItems:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._core = attachment.core

    def keys(self) -> Array:
        """Oldest first."""
        return self._core.keys(targets.LOCK_TIMEOUT)

    def priorities(self) -> tuple[Array, Array]:
        """Keys and their priorities, in no order."""
        keys, priorities, _ = self._core.survey(2**63)
        return keys, priorities

    def batches(self, keys: Array) -> Iterator[Batch]:
        """Of the items that are live at the start: all are pinned before the first is read."""
        usage = self._core.usage()
        stored = usage["arena_live_bytes"] + usage["rows_in_use"] * usage["row_bytes"]
        parts = _split(keys, self._attachment.format, stored // max(1, self._core.size()))
        pins = collections.deque(map(self._pin, parts))
        while pins:
            yield from self._read(pins.popleft())

    def _pin(self, keys: Array) -> _core.Pinned:
        return self._core.look_up(keys, targets.LOCK_TIMEOUT, fitting_only=False)

    def _read(self, pinned: _core.Pinned) -> Iterator[Batch]:
        info, rows, foreign = pinned.info(), pinned.rows(), pinned.forms() == FOREIGN
        alone = foreign | (self._attachment.schema is None)
        if not alone.all():
            fitting = self._pin(info.key[~alone]) if alone.any() else pinned
            item_format = self._attachment.format
            assert item_format
            leaves = item_format.gather(self._core, fitting, None, False)
            yield Batch(_live_info(fitting.info(), slice(None)), item_format.output, leaves)
        for place in np.flatnonzero(alone):
            item = described.decode(*self._core.copy_blobs(rows[[place]]))
            yield _batch_of_one(_live_info(info, [place]), item, foreign[place])


class SavedItems:
    """The same, from a checkpoint."""

    def __init__(self, table: SavedTable) -> None:
        self.table = table
        self._fields = table.fields

    def keys(self) -> Array:
        return self._fields["key"]

    def priorities(self) -> tuple[Array, Array]:
        return self._fields["key"], self._fields["priority"]

    def batches(self, keys: Array) -> Iterator[Batch]:
        table = self.table
        item_format = make_format(table.schema, table.config.items)
        places = np.flatnonzero(np.isin(self.keys(), keys))
        for part in _split(places, item_format, table.nbytes // max(1, len(table))):
            foreign = self._fields["form"][part] == FOREIGN
            alone = foreign | (table.schema is None)
            if len(fitting := part[~alone]):
                leaves = item_format.output.flatten(table.read(fitting))
                yield Batch(self._info(fitting), item_format.output, leaves)
            for place, is_foreign in zip(part[alone], foreign[alone], strict=True):
                yield _batch_of_one(self._info([place]), table.read([place])[0], is_foreign)

    def _info(self, places: Any) -> dict[str, Array]:
        types = (np.int64, np.float64, np.int32)  # those of a live table's
        pairs = zip(_INFO, types, strict=True)
        return {name: self._fields[name][places].astype(dtype) for name, dtype in pairs}


def _live_info(info: SampleInfo, places: Any) -> dict[str, Array]:
    return {name: getattr(info, name)[places] for name in _INFO}


def _split(items: Array, item_format: Format | None, stored_bytes_each: int) -> list[Array]:
    """Into batches of a few megabytes. Where sizes vary, the mean is a poor guide: so, few."""
    specs = item_format.output.specs if item_format else []
    most = _MOST_FIXED_ITEMS if all(map(is_fixed, specs)) else _MOST_VARYING_ITEMS
    item_bytes = max(1, stored_bytes_each, sum(map(fixed_bytes, specs)))
    step = max(1, min(most, _BATCH_BYTES // item_bytes))
    return [items[first : first + step] for first in range(0, len(items), step)]


def _batch_of_one(info: dict[str, Array], item: Nest, foreign: bool) -> Batch:
    """For an item that describes itself. A foreign one is stored after a note on its time axes."""
    item = item[1] if foreign else item
    exact = Schema.infer(item)
    schema = Schema(exact.unflatten([Spec([None] * len(s.shape), s.dtype) for s in exact.specs]))
    return Batch(info, schema, [[leaf] for leaf in exact.flatten(item)], self_described=True)
