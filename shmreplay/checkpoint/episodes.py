"""Reading a saved sequence table's steps back, as runs of episodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmreplay.checkpoint.batches import RowGatherer
from shmreplay.checkpoint.reading import SavedTable
from shmreplay.data import stretches
from shmreplay.data.episode_runs import RunReader, check_has_episodes
from shmreplay.data.formats import make_format
from shmreplay.data.run_formats import RunBatch
from shmreplay.data.schema import Schema
from shmreplay.data.values import Array


def read_runs(table: SavedTable) -> tuple[Schema, Iterator[RunBatch]] | None:
    """Returns a step's schema and an iterator of the runs, or None if the table has no schema.

    Objects come as the bytes of their pickles.
    """
    config = table.config
    item_format = make_format(table.schema, config.items, config.leaf_options)
    check_has_episodes(config, item_format)
    if table.schema is None:
        return None
    source = _SavedSource(table)
    varying_bytes = table.data.varying_bytes()
    reader = RunReader(source, config, item_format, varying_bytes // max(1, table.rows))
    return reader.output, reader.batches(stretches.list_blocks(source))


class _SavedSource:
    """The items of a saved table, as an `ItemSource`. An item's place serves as its key."""

    def __init__(self, table: SavedTable) -> None:
        self._table = table
        self._episodes = np.zeros(len(table), np.uint32)
        self._episodes[table.fields["episode_item"]] = table.fields["episode"] + 1

    def older_items(self, listed: Array, most: int) -> tuple[Array, Array]:
        end = int(listed[-1]) if len(listed) else len(self._table)
        places = np.arange(max(0, end - most), end)[::-1]
        return places, self._episodes[places]

    def hold(self, keys: Array) -> contextlib.nullcontext[_SavedItems]:
        return contextlib.nullcontext(_SavedItems(self._table, keys, self._episodes[keys]))


class _SavedItems:
    """Saved items, as `HeldItems`. A row's number, from 1, serves as its step's id."""

    def __init__(self, table: SavedTable, places: Array, episodes: Array) -> None:
        self._rows = RowGatherer(table.data)
        self._first_rows = table.fields["start"][places].astype(np.int64) + 1
        self.fields = {"key": places, "episode": episodes}
        for name in ("anchor", "length"):
            self.fields[name] = table.fields[name][places].astype(np.int64)
        for name in ("reward", "bootstrap_discount"):
            self.fields[name] = table.fields[name][places]

    def step_ids(self, places: Array) -> Array:
        ids: Array = self._first_rows + places
        return ids

    def rows(self, lowest_ids: Array, last_places: Array) -> tuple[Array, Array]:
        firsts = np.maximum(self._first_rows, lowest_ids)
        counts = np.maximum(self.step_ids(last_places) + 1 - firsts, 0)
        shifts = firsts - (np.cumsum(counts) - counts)
        return np.repeat(shifts, counts) + np.arange(counts.sum()), counts

    def gather(self, rows: Array, leaves: tuple[int, ...]) -> list[Any]:
        return self._rows.gather(None, rows, leaves)
