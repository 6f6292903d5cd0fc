"""The keys of a mix, each of which names a table and an item in it.

A table's keys take all 63 bits, so there is no room to add the table's place. A mix's key keeps
only the remainder of the item's key by a *period*, and lies in the table's own range of numbers.
The item's key is that remainder plus a whole number of periods, its *lap*. To find the lap, the
table is asked for each.

This needs no record of what was drawn, so every copy of a mix, in any process, takes the same keys.
Keys of different tables always differ. Two keys of one table share a remainder only if they lie
whole periods apart. A table counts up from a random start, so that is the kind of chance on which
its own keys rest.
"""

from __future__ import annotations

import numpy as np

from shmreplay.data.values import Array
from shmreplay.engine.config import KEY_SPAN

# What each range leaves unused at its start. It keeps the period far from any round number. It also
# moves every key, so one that is given to a table in place of its mix finds no item.
_GAP = 0x9E37_79B9_7F4B


class MixKeys:
    """Translates between the keys of so many tables and those of their mix."""

    def __init__(self, tables: int) -> None:
        self._tables = tables
        self._range = (KEY_SPAN - 1) // tables
        self._period = self._range - _GAP
        self._lap_starts = np.array(range(0, KEY_SPAN, self._period), np.uint64)

    def of_table(self, place: int, table_keys: Array) -> Array:
        """Returns the mix's keys for these items of the table at that place."""
        return table_keys % self._period + (place * self._range + _GAP)

    def lap_of(self, table_key: int) -> int:
        return table_key // self._period

    def split(self, keys: Array) -> tuple[Array, Array]:
        """Returns each key's place and remainder. The place is -1 for what no mix could give."""
        places, remainders = np.divmod(keys, self._range)
        remainders -= _GAP
        places[(places >= self._tables) | (remainders < 0)] = -1
        return places, remainders

    def table_keys(self, remainders: Array, laps: list[int]) -> tuple[Array, Array]:
        """Lists the table's keys that have these remainders and laps, and each one's remainder.

        The second array has indices into `remainders`, in their order within each lap.
        """
        keys = np.add.outer(self._lap_starts[laps], remainders.view(np.uint64)).view(np.int64)
        possible = keys >= 0  # the last lap runs past the largest key
        return keys[possible], possible.nonzero()[1]

    def laps_but(self, lap: int) -> list[int]:
        return [other for other in range(len(self._lap_starts)) if other != lap]
