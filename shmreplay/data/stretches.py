"""Finding the stretches of a sequence table: items that cover unbroken steps of one episode.

A live table and a checkpoint both come here, as an `ItemSource`. The items are listed once, newest
first, which tells where each episode ends. They are then visited block by block, oldest first.
Only the keys of the stretches that are still growing, or that wait for an older one, are kept.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from shmreplay.data.values import Array

BLOCK_ITEMS = 8192

RECORD = np.dtype(
    [
        ("key", np.int64),
        ("episode", np.int64),
        # Ids rise along an episode. A transition's first is that of its observation.
        ("first_id", np.int64),
        ("last_id", np.int64),
        ("last_place", np.int64),
        # Of a window's first step in its stream, modulo 2**32; or -1 if that is not known.
        ("step_number", np.int64),
        # How many earlier items its stretch has.
        ("rank", np.int64),
    ]
)
"""What the search knows of an item."""


class HeldItems(Protocol):
    """Items whose steps can be read. A place counts an item's rows, and an id names a step."""

    fields: dict[str, Array]
    """Arrays of key, episode, anchor, length, reward and bootstrap_discount."""

    def step_ids(self, places: Array) -> Array:
        """Returns the id of each item's step at its place."""

    def rows(self, lowest_ids: Array, last_places: Array) -> tuple[Array, Array]:
        """Lists each item's rows from its lowest id to its last place, and counts them by item."""

    def gather(self, rows: Array, leaves: tuple[int, ...]) -> list[Any]:
        """Copies these leaves of those rows."""


class KeyBlock(NamedTuple):
    """The keys of items that follow each other, in little memory: most lie close together."""

    least: int
    offsets: Array | range
    ending_episodes: Array
    """The episodes that have no item in a later block."""

    @classmethod
    def of(cls, keys: Array, ending_episodes: Array) -> KeyBlock:
        least = int(keys.min())
        if (np.diff(keys) == 1).all():
            return cls(least, range(len(keys)), ending_episodes)
        offsets = keys - least
        return cls(least, offsets.astype(np.min_scalar_type(offsets.max())), ending_episodes)

    def keys(self) -> Array:
        if isinstance(self.offsets, range):
            return self.least + np.arange(len(self.offsets))
        return self.least + self.offsets.astype(np.int64)


class ItemSource(Protocol):
    """The items of a sequence table."""

    def older_items(self, listed: Array, most: int) -> tuple[Array, Array] | None:
        """Lists keys and episodes, newest first, from before the last of `listed` that is left.

        With none listed it starts at the newest item. It returns None if none of them is left.
        """

    def hold(self, keys: Array) -> contextlib.AbstractContextManager[HeldItems]:
        """Gives those of the items that are left, in this order."""


class Stretch:
    """The keys of a stretch, oldest first."""

    __slots__ = ("is_complete", "is_cut", "key_bytes", "steps")

    def __init__(self) -> None:
        self.key_bytes = bytearray()
        self.steps = 0
        """Roughly how many it covers."""
        self.is_complete = False
        self.is_cut = False
        """Whether it ends only because it grew too long, so that the next may share its steps."""


def list_blocks(source: ItemSource) -> list[KeyBlock]:
    """Lists the items that the source has now, in blocks, oldest first."""
    block_items = BLOCK_ITEMS
    while True:
        blocks = _try_listing(source, block_items)
        if blocks is not None:
            return blocks
        block_items *= 2  # so that the listing ends, however fast items come and go


def _try_listing(source: ItemSource, block_items: int) -> list[KeyBlock] | None:
    """Returns None if it loses its place, because all the items that it has listed have left."""
    blocks: list[KeyBlock] = []
    is_seen = np.zeros(0, bool)  # by episode
    found = source.older_items(np.empty(0, np.int64), block_items)
    while found is not None:
        keys, episodes = found
        if len(keys):
            if episodes.max() >= len(is_seen):
                is_seen = np.pad(is_seen, (0, int(episodes.max()) + 1))
            ending_episodes = np.unique(episodes[~is_seen[episodes]])
            is_seen[ending_episodes] = True
            blocks.append(KeyBlock.of(keys[::-1], ending_episodes))
        if len(keys) < block_items:
            return blocks[::-1]
        for block in reversed(blocks):
            found = source.older_items(block.keys()[::-1], block_items)
            if found is not None:
                break
    return None


def make_records(held: HeldItems, last_places: Array, step_numbers: Array | int) -> Array:
    """Makes a `RECORD` of each item, which covers its rows from its anchor to its last place."""
    fields = held.fields
    records = np.zeros(len(fields["key"]), RECORD)
    records["key"], records["episode"] = fields["key"], fields["episode"]
    records["first_id"] = held.step_ids(fields["anchor"])
    records["last_id"] = held.step_ids(last_places)
    records["last_place"] = last_places
    records["step_number"] = step_numbers
    return records


def overlaps(earlier: Array, later: Array) -> Array:
    """Whether each later item starts within the earlier one."""
    start = later["first_id"]
    within: Array = (earlier["first_id"] <= start) & (start <= earlier["last_id"])
    return within


def continues(earlier: Array, later: Array) -> Array:
    """Whether each later item carries on the earlier one's episode, with no step missing."""
    next_number = (earlier["step_number"] + earlier["last_place"] + 1) % 2**32
    adjoins = (earlier["step_number"] >= 0) & (later["step_number"] == next_number)
    unbroken: Array = (earlier["episode"] == later["episode"]) & (
        overlaps(earlier, later) | adjoins
    )
    return unbroken


class StretchFinder:
    """Sorts items into stretches.

    Args:
        describe: Makes the records of some items.
        item_steps: The most steps that an item usually adds to its stretch.
        most_steps: A stretch that grows past about this many steps is cut, between two items.
    """

    def __init__(
        self, describe: Callable[[HeldItems], Array], item_steps: int, most_steps: int
    ) -> None:
        self._describe = describe
        self._item_steps = item_steps
        self._most_items = max(1, most_steps // item_steps)
        self._waiting: collections.deque[Stretch] = collections.deque()
        self._growing: dict[int, Stretch] = {}  # by episode
        self._newest_items = np.zeros(0, RECORD)  # one for each growing stretch

    def find(self, source: ItemSource, blocks: list[KeyBlock]) -> Iterator[Stretch]:
        """Yields the stretches in the order of their oldest items. It holds no item meanwhile."""
        for block in blocks:
            with source.hold(block.keys()) as held:
                records = self._describe(held)
            self._add(records, block.ending_episodes)
            while self._waiting and self._waiting[0].is_complete:
                yield self._waiting.popleft()

    def _add(self, new_records: Array, ending_episodes: Array) -> None:
        """Gives each new item to a growing stretch, or to a new one."""
        known = len(self._newest_items)
        records = np.concatenate([self._newest_items, new_records])
        if len(records) == 0:
            return
        ages = np.argsort(records["episode"], kind="stable")
        records = records.take(ages)  # several times as fast as indexing records
        is_new = ages >= known
        is_joined = np.append(False, continues(records[:-1], records[1:]))
        _rank_items(records, is_joined, self._most_items)

        # A group is the items of one stretch. The first may be the newest known one.
        firsts = np.flatnonzero(~is_joined | (records["rank"] == 0))
        ends = np.append(firsts[1:], len(records))
        episodes = records["episode"][firsts]
        is_followed = np.append(episodes[1:] == episodes[:-1], False)
        is_complete = is_followed | np.isin(episodes, ending_episodes)
        is_cut = np.append(is_joined[firsts[1:]], False)
        added_steps = np.minimum(records["last_place"] + 1, self._item_steps)
        steps = np.add.reduceat(added_steps * is_new, firsts)
        self._newest_items = records[ends[~is_complete] - 1]

        changed = np.flatnonzero(is_complete | (steps > 0))
        changed = changed[np.argsort(ages[firsts[changed]])]
        was_known = ~is_new[firsts]
        columns = (episodes, was_known, firsts + was_known, ends, steps, is_complete, is_cut)
        keys = records["key"].copy().data
        groups = zip(*(column[changed].tolist() for column in columns), strict=True)
        for episode, is_known, begin, end, new_steps, complete, cut in groups:
            if is_known:
                stretch = self._growing.pop(episode)
            else:
                stretch = Stretch()
                self._waiting.append(stretch)
            stretch.key_bytes += keys[begin:end]
            stretch.steps += new_steps
            stretch.is_complete, stretch.is_cut = complete, cut
            if not complete:
                self._growing[episode] = stretch


def _rank_items(records: Array, is_joined: Array, most_items: int) -> None:
    """Counts on from each item that joins no other, and starts again at `most_items`."""
    numbers = np.arange(len(records))
    unjoined = np.maximum.accumulate(np.where(is_joined, 0, numbers))
    records["rank"] = (records["rank"][unjoined] + numbers - unjoined) % most_items
