"""Writing an item in place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from shmreplay import _core
from shmreplay.data.nests import Nest
from shmreplay.data.row_format import RowFormat
from shmreplay.data.values import blank
from shmreplay.errors import ReplayError


class Reservation:
    """A row to fill in place, as `handle.reserve()` returns it.

    Entering it waits for the rate limiter, and gives a nest of writable views of a zeroed row.
    Leaving it inserts the row, or after an exception abandons it. The views are then read-only.

    Example:
        >>> reservation = replay.reserve(priority=2.0)
        >>> with reservation as item:
        ...     item["obs"][:] = 7
        ...     item["reward"] = 1.0
        >>> replay.get([reservation.key]).data["obs"].tolist()
        [[7.0, 7.0, 7.0]]
    """

    __slots__ = ("_call", "_key", "_open")

    def __init__(
        self,
        table: _core.Engine,
        row: RowFormat,
        random: _core.Random,
        priority: float | None,
        timeout: float | None,
        while_waiting: Callable[[], None],
    ) -> None:
        self._call = (table, row, random, priority, timeout, while_waiting)
        self._open: tuple[_core.Reservation, Nest, list[Any]] | None = None
        self._key: int | None = None

    @property
    def key(self) -> int | None:
        """The item's key once it has been inserted, and otherwise None."""
        return self._key

    def __enter__(self) -> Nest:
        if self._open:
            raise RuntimeError("this reservation is in use; call reserve() again for another row")
        self._key = None
        table, row, _, priority, timeout, while_waiting = self._call
        reservation = _core.Reservation(table, priority, timeout, while_waiting)
        leaves = reservation.views(row.list_packer(row.viewable))
        for leaf in row.copied:  # compressed and mutable leaves are filled outside the row
            leaves.insert(leaf, blank(row.schema.specs[leaf]))
        item = row.schema.unflatten(leaves)
        self._open = (reservation, item, leaves)
        return item

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._open
        (reservation, item, views), self._open = self._open, None
        _table, row, random, priority, timeout, _check = self._call
        try:
            if error_type is None:
                # This also copies what was assigned, as by `item["reward"] = 1.0`.
                self._key = reservation.commit(random, row.packer, item, priority, timeout)
        finally:
            _core.freeze(views)
            if self._key is None:
                # If the lock cannot be had, the row is refunded when its last view goes.
                with contextlib.suppress(ReplayError):
                    reservation.abandon(0)
