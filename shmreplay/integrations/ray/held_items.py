"""Items that have left their shards, and have not been handed out."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import numpy as np

from shmreplay.data.views import View
from shmreplay.handle.sources import PartialBatch, rows_of
from shmreplay.integrations.ray.links import Call, Links
from shmreplay.integrations.ray.shard_reads import ShardReads
from shmreplay.integrations.ray.shard_table import KEYS_PER_SHARD
from shmreplay.replay_sample import ReplaySample


class Held:
    """Those of one view."""

    def __init__(self) -> None:
        self.items = PartialBatch()
        self.unanswered: list[Call] = []
        self.checked_for: list[Any] | None = None
        """The shards' eras and floors when the items were last compared with them."""

    def drop_stale(self, links: Links, reads: ShardReads) -> None:
        """Drops the items of contents that were since replaced, and those below a floor."""
        state = [(link.era, link.status.floor) for link in links.all]
        if state == self.checked_for:
            return
        kept = PartialBatch()
        for piece in self.items.pieces:
            shards, is_good = piece.info.key // KEYS_PER_SHARD, np.ones(len(piece.info.key), bool)
            for number, (era, floor) in enumerate(state):
                is_exempt = (shards != number) | (piece.data[-1] > era)  # our news may be older
                is_good &= is_exempt | (piece.data[-1] == era)
                if floor is not None:
                    is_good &= is_exempt | (piece.data[-2] >= floor)
            if is_good.any():
                kept.add(piece if is_good.all() else rows_of(piece, is_good.nonzero()[0], reads))
        self.items, self.checked_for = kept, state


class Store:
    """Has the `Held` of each view of a table. Use them only with the lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_view: dict[View, Held] = {}

    def of(self, view: View) -> Held:
        if view not in self.by_view:  # which may be so for every batch
            in_use = {key: it for key, it in self.by_view.items() if it.items or it.unanswered}
            self.by_view = in_use | {view: Held()}
        return self.by_view[view]


_shared: dict[tuple[str, str], Store] = {}


def store_for(links: Links) -> Store:
    """Items that cannot be drawn again stay with the process, and so outlive their handle."""
    if links.config.max_times_sampled:
        return _shared.setdefault((links.token, links.config.name), Store())
    return Store()


class Prefetched(NamedTuple):
    """A batch of a queue. Undoing its draw keeps it for the next call."""

    store: Store
    view: View
    batch: ReplaySample

    def commit(self, timeout: float | None) -> None:
        pass

    def abandon(self) -> None:
        with self.store.lock:
            held, items = self.store.of(self.view), PartialBatch()
            for piece in (self.batch, *held.items.pieces):
                items.add(piece)
            held.items, held.checked_for = items, None
