"""Items as `peek` and `export` read them: without a sample, and without unpickling."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.checkpoint import SavedTable, read_checkpoint
from shmreplay.checkpoint import episodes as saved_episodes
from shmreplay.cli import display, targets
from shmreplay.data.attachment import Attachment
from shmreplay.data.episode_runs import RunReader
from shmreplay.data.formats import Format
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, fixed_bytes, is_fixed
from shmreplay.data.values import Array
from shmreplay.handle import episodes as live_episodes
from shmreplay.reverb import forms

_INFO_TYPES = {"key": np.int64, "priority": np.float64, "times_sampled": np.int32}
_BATCH_BYTES = 8 << 20
_MOST_FIXED_ITEMS = 16_384
_MOST_VARYING_ITEMS = 64


class Batch(NamedTuple):
    """Items of one structure, along each leaf's first axis. An object is its pickle's bytes."""

    info: dict[str, Array]
    """The key, priority and times_sampled of each item."""
    schema: Schema
    leaves: list[Any]
    self_described: bool = False


def read_items(
    target: str, saved_table: str | None, action: Callable[[LiveItems | SavedItems], None]
) -> None:
    """Calls `action` with the items of the live table or the checkpoint that the user named."""
    if targets.is_checkpoint(target, saved_table):
        read_checkpoint(
            target, lambda saved: action(SavedItems(targets.saved_table(saved, saved_table)))
        )
    else:
        action(LiveItems(targets.live_table(target)[1]))


class LiveItems:
    """The items of a live table."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._core = attachment.core
        self.config = attachment.config

    def verify(self) -> None:
        """Only a checkpoint has checksums to compare."""

    def runs(self) -> RunReader | None:
        return live_episodes.read_runs(self._attachment, targets.LOCK_TIMEOUT, unpickle=False)

    def keys(self, newest: int | None = None) -> Array:
        """Lists all keys, or only so many of the newest, oldest first."""
        return self._core.keys(targets.LOCK_TIMEOUT, limit=newest, newest=newest is not None)

    def priorities(self) -> tuple[Array, Array]:
        """Lists keys and their priorities, in no order, and takes no lock."""
        keys, priorities, _ = self._core.survey(2**63)
        return keys, priorities

    def batches(self, keys: Array) -> Iterator[Batch]:
        """Reads the items that are live at the start: all are pinned before the first is read."""
        usage = self._core.usage()
        stored = usage["arena_live_bytes"] + usage["rows_in_use"] * usage["row_bytes"]
        parts = _split(keys, self._attachment.format, stored // max(1, self._core.size()))
        pins = collections.deque(
            self._core.look_up(part, targets.LOCK_TIMEOUT, fitting_only=False) for part in parts
        )
        while pins:
            yield from self._read(pins.popleft())

    def _read(self, pinned: _core.Pinned) -> Iterator[Batch]:
        if not len(pinned):
            return
        assert self._attachment.format
        fields = pinned.info()._asdict()
        places, leaves, described = forms.read_pinned(self._attachment, pinned, unpickle=False)
        if len(places):
            yield Batch(_info(fields, places), self._attachment.format.output, leaves)
        for place, item in described.items():
            yield _batch_of_one(_info(fields, [place]), item)


class SavedItems:
    """The items of a table in a checkpoint, with the methods of `LiveItems`."""

    def __init__(self, table: SavedTable) -> None:
        self.table = table
        self.config = table.config
        self._fields = {name: table.field(name) for name in (*_INFO_TYPES, "form")}

    def verify(self) -> None:
        with display.progress_bar("Checking") as report:
            self.table.verify(report)

    def runs(self) -> RunReader | None:
        return saved_episodes.read_runs(self.table)

    def keys(self, newest: int | None = None) -> Array:
        return self._fields["key"][-(newest or 0) :]

    def priorities(self) -> tuple[Array, Array]:
        return self._fields["key"], self._fields["priority"]

    def batches(self, keys: Array) -> Iterator[Batch]:
        table, fields = self.table, self._fields
        item_format = table.format
        places = np.flatnonzero(np.isin(self.keys(), keys))
        for part in _split(places, item_format, table.nbytes // max(1, len(table))):
            described = table.data.is_described[part]
            fitting = part[~described]
            if len(fitting):
                leaves = item_format.output.flatten(table.read(fitting))
                yield Batch(_info(fields, fitting), item_format.output, leaves)
            for place in part[described].tolist():
                item = forms.decode_item(table.data.take_described(place), fields["form"][place])
                yield _batch_of_one(_info(fields, [place]), item)


def _info(fields: dict[str, Array], places: Any) -> dict[str, Array]:
    return {name: fields[name][places].astype(dtype) for name, dtype in _INFO_TYPES.items()}


def _split(items: Array, item_format: Format | None, stored_bytes_each: int) -> list[Array]:
    """Cuts items into batches of a few megabytes, or of few items if their sizes vary."""
    specs = item_format.output.specs if item_format else []
    most = _MOST_FIXED_ITEMS if all(map(is_fixed, specs)) else _MOST_VARYING_ITEMS
    item_bytes = max(1, stored_bytes_each, sum(map(fixed_bytes, specs)))
    step = max(1, min(most, _BATCH_BYTES // item_bytes))
    return [items[first : first + step] for first in range(0, len(items), step)]


def _batch_of_one(info: dict[str, Array], described: forms.DescribedItem) -> Batch:
    """Makes a batch of an item that describes itself, with every size taken to vary."""
    exact = Schema.infer(described.item)
    specs = [Spec([None] * len(spec.shape), spec.dtype) for spec in exact.specs]
    leaves = [[leaf] for leaf in exact.flatten(described.item)]
    return Batch(info, Schema(exact.unflatten(specs)), leaves, self_described=True)
