"""Taking a mix's calls on given keys to the tables that have the items."""

from __future__ import annotations

from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.common.arguments import Deadline
from shmreplay.data.field_updates import check_mutable, read_update
from shmreplay.data.formats import Format
from shmreplay.data.nests import Nest
from shmreplay.data.values import Array
from shmreplay.handle.mix_keys import MixKeys
from shmreplay.handle.sources import PartialBatch, TableSource, rows_of
from shmreplay.replay_sample import INFO_DTYPES, ReplaySample, SampleInfo


class MixItems:
    """Each call checks all its arguments before any table changes. Most count the live keys."""

    def __init__(self, sources: list[TableSource], keys: MixKeys) -> None:
        self._sources, self._keys = sources, keys
        self._exponents = [source.config.priority_exponents for source in sources]

    def _live_keys(self, source: TableSource, guesses: Array, deadline: Deadline) -> Array:
        """Returns the table's key for each guess, or -1 if its item has gone."""
        found = np.where(np.isin(guesses, source.live_keys(guesses, deadline.left())), guesses, -1)
        if found.min() < 0:
            others, indexes = self._keys.in_other_laps(guesses)
            live = np.isin(others, source.live_keys(others, deadline.left()))
            found[indexes[live]] = others[live]
        return found

    def update_priorities(self, keys: Array, priorities: Array, deadline: Deadline) -> int:
        updates, live = [], 0
        for place, own, guesses in self._keys.split(keys):
            values = _core.checked_priorities(priorities.take(own), self._exponents[place])
            updates.append((self._sources[place], guesses, values))
        for source, guesses, values in updates:
            found = source.update_priorities(guesses, values, deadline.left())
            if found < len(guesses):
                others, indexes = self._keys.in_other_laps(guesses)
                found += source.update_priorities(others, values[indexes], deadline.left())
            live += found
        return live

    def delete(self, keys: Array, deadline: Deadline) -> int:
        live = 0
        for place, _, guesses in self._keys.split(keys):
            source = self._sources[place]
            found = source.delete(guesses, deadline.left())
            if found < len(guesses):
                found += source.delete(self._keys.in_other_laps(guesses)[0], deadline.left())
            live += found
        return live

    def update(self, keys: Array, fields: Nest, start: Any, deadline: Deadline) -> int:
        parts = []
        for place, own, guesses in self._keys.split(keys):
            source = self._sources[place]
            check_mutable(source.config)
            if source.format is None:  # nothing has been inserted, so no key is live
                continue
            update = read_update(source.config, source.format, keys, fields, start)
            table_keys = np.full(len(keys), -1)
            table_keys[own] = self._live_keys(source, guesses, deadline)
            parts.append((source, update._replace(keys=table_keys).part(table_keys >= 0)))
        for source, part in parts:
            if source.config.items and source.config.items.kind == "episodes":
                with part.checking_ends() as ends:
                    source.update_fields(ends, deadline.left())
        return sum(source.update_fields(part, deadline.left()) for source, part in parts)

    def get(self, keys: Array, item_format: Format | None, deadline: Deadline) -> ReplaySample:
        tables = self._keys.split(keys)
        if item_format is None:  # nothing has been inserted
            return ReplaySample(SampleInfo(*[np.empty(0, dtype) for dtype in INFO_DTYPES]), None)
        pieces = PartialBatch()
        for place, _, guesses in tables:
            if self._sources[place].format:
                live = self._live_keys(self._sources[place], np.unique(guesses), deadline)
                for info, data in self._sources[place].get(live[live >= 0], deadline.left()):
                    info = info._replace(key=self._keys.of_table(place, info.key))
                    pieces.add(ReplaySample(info, data))
        if not pieces.pieces:
            source = next(source for source in self._sources if source.format)
            return source.get(keys[:0], deadline.left())[0]
        batch = pieces.joined(item_format.concatenate)
        order = batch.info.key.argsort()
        wanted = keys[np.isin(keys, batch.info.key)]
        return rows_of(batch, order[batch.info.key.searchsorted(wanted, sorter=order)], item_format)
