"""The keys of a mix, each of which names a table and an item in it.

A table's keys take all 63 bits, so there is no room to add the table's place. A mix's key keeps
only the remainder of the item's key by a *period*, and lies in the table's own range of numbers.
The item's key is that remainder plus a whole number of periods, its *lap*. The first *guess* is the
lap of the table's latest key. If that finds no item, the table is asked for each other lap.

This needs no record of what was drawn, so every copy of a mix, in any process, takes the same keys.
Keys of different tables always differ. Two keys of one table share a remainder only if they lie
whole periods apart. A table counts up from a random start, so that is the kind of chance on which
its own keys rest.
"""

from __future__ import annotations

import numpy as np

from shmreplay import _core
from shmreplay.data.values import Array
from shmreplay.engine.config import KEY_SPAN

_FIRST_KEY = KEY_SPAN // 2  # tables give out lower ones, so each can refuse the other's
_GAP = 0x9E37_79B9_7F4B  # unused in each range, which keeps the period far from any round number


class MixKeys:
    """Translates between the keys of so many tables and those of their mix."""

    def __init__(self, tables: int) -> None:
        span = (KEY_SPAN - 1 - _FIRST_KEY) // tables
        self._tables, self._period = tables, span - _GAP
        ranges = _core.KeyRanges(tables, _FIRST_KEY + _GAP, span, self._period)
        self.fold = ranges.fold
        self.split = ranges.split

    def of_table(self, place: int, table_keys: Array) -> Array:
        """Returns the mix's keys for these items of the table at that place."""
        keys, counts = table_keys.copy(), [0] * self._tables
        counts[place] = len(keys)
        self.fold(keys, counts)
        return keys

    def in_other_laps(self, guesses: Array) -> tuple[Array, Array]:
        """Lists what else the keys behind one table's guesses can stand for, with their indexes."""
        lap, remainders = divmod(guesses, self._period)
        laps = np.delete(np.arange(KEY_SPAN // self._period + 1), lap[0])
        table_keys = np.add.outer(laps * self._period, remainders)
        possible = table_keys >= 0  # those past the largest have wrapped round
        return table_keys[possible], possible.nonzero()[1]
