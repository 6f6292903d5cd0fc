"""What is done to one shard of a table: by its actor, or directly by a process on its node."""

from __future__ import annotations

import bisect
import functools
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.common.arguments import Deadline
from shmreplay.common.log import logger
from shmreplay.data.attachment import Attachment
from shmreplay.data.field_updates import FieldUpdate
from shmreplay.data.values import Array
from shmreplay.data.views import View
from shmreplay.engine.config import KEY_SPAN
from shmreplay.errors import (
    DeadlineExceededError,
    ReplayError,
    ServerStoppedError,
    TableFinishedError,
)
from shmreplay.handle.info import counters_of
from shmreplay.handle.sources import LocalSource
from shmreplay.integrations.ray.parcels import Parcel
from shmreplay.integrations.ray.shard_reads import ShardReads

MOST_SHARDS = 1024
KEYS_PER_SHARD = KEY_SPAN // MOST_SHARDS
"""A key divided by this is the number of its shard."""
LEAST_KEY = 2**32
"""No shard's random first key is lower, so positions are never keys."""
_MOST_VIEWS_KEPT = 256

Change = tuple[str, tuple[Any, ...]]
"""An operation on given keys, with its arguments. It can be repeated."""


class Status(NamedTuple):
    size: int = 0
    """The items that can be drawn, which claimed ones cannot."""
    mass: float = 0.0
    """What the shard's share of a batch is proportional to."""
    credit: int = 0
    """How many samples its limiter allows now."""
    room: int = 0
    """How many inserts."""
    largest_batch: int = 0
    finished: bool = False
    claimed: int = 0
    awaits_claims: bool = False
    """Whether it is finished, but claimed items may yet come back."""
    replacements: int = 0
    floor: int | None = None


class _Sender(LocalSource):
    """A source whose batches have, for their data, what is sent."""

    def __init__(self, attachment: Attachment, random: _core.Random, reads: ShardReads) -> None:
        super().__init__(attachment, random)
        reads.shown.check(attachment.core)
        self._format = reads


class ShardTable:
    """The operations on one shard. None waits for the limiter, so none holds up the actor."""

    def __init__(self, attachment: Attachment) -> None:
        assert attachment.format
        self._core, self._config = attachment.core, attachment.config
        self._attachment, self._row = attachment, attachment.format.row
        self._random = _core.Random(secrets.randbits(64))
        self._source = LocalSource(attachment, self._random)
        reads_of = functools.partial(ShardReads, self._config, attachment.format)
        self._reads_of = functools.lru_cache(_MOST_VIEWS_KEPT)(reads_of)
        self.first_replacements = self._core.replacements()

    def serve(
        self, changes: list[Change], operation: str, arguments: tuple[Any, ...]
    ) -> tuple[tuple[Any, ...] | str, Any]:
        """Applies the changes, and then runs the operation.

        Returns the fields of a `Status` or why the shard is of no use, and the result or the error.
        """
        result = None
        try:
            for change in changes:
                self._apply(*change)
            try:
                result = getattr(self, operation)(*arguments)
            except (ServerStoppedError, DeadlineExceededError):
                raise
            except Exception as error:
                result = error
            return self._status(), result
        except (ServerStoppedError, DeadlineExceededError) as error:
            return str(error), result  # The server has ended, or a stopped process has its lock.

    def _apply(self, operation: str, arguments: tuple[Any, ...]) -> None:
        """Makes a change whose caller has already returned."""
        try:
            getattr(self, operation)(*arguments)
        except ValueError as error:
            logger().warning(
                "table %r refused a change that was kept: %s", self._config.name, error
            )

    def _status(self) -> tuple[Any, ...]:
        core = self._core
        finished, claimed = core.finished(), self._claimed()
        weight, size = core.total_weight(0), max(0, core.size() - claimed)
        mass = weight if self._config.sampler.has_weights else size
        credit, room = self._credit(), _most(core.can_insert)
        awaits_claims = finished and (claimed > 0 if credit else self._others_hold_claims())
        floor = None if self._config.version is None else core.counters().get("min_version")
        limits = credit, room, core.largest_batch()
        return size, mass, *limits, finished, claimed, awaits_claims, core.replacements(), floor

    def _claimed(self) -> int:
        return self._core.counters()["claimed"] if self._config.max_times_sampled == 1 else 0

    def _others_hold_claims(self) -> bool:
        """Asks a finished shard with nothing free whether this thread would have to wait."""
        if self._config.max_times_sampled != 1 or self._core.largest_batch() == 0:
            return False
        try:
            # A claim, so that an item which has just come back is put back again.
            self._core.claim(self._random, None, 1, 0, None)[0].abandon()
        except TableFinishedError:
            return False
        except DeadlineExceededError:
            pass
        return True

    def _credit(self) -> int:
        credit = _most(self._core.can_sample)
        if self._config.max_times_sampled:  # Any draw may be an item's last.
            free = self._core.size() - self._claimed()
            return max(0, min(credit, free - self._config.limiter.min_size_to_sample + 1))
        return credit

    def ping(self) -> bool:
        if not self._core.server_runs():  # which other calls may take a moment to notice
            raise ServerStoppedError("its server has ended")
        return True

    def give(self, view: View, known: Array | None, count: int, seed: int) -> tuple[int, Any]:
        """Draws up to `count` items. Returns how many were allowed, and what `ShardReads` sends."""
        allowed = self._credit()
        count = min(count, allowed)
        if not count:
            return allowed, []
        sender = _Sender(
            self._attachment, _core.Random(seed), self._reads_of(view).for_reader(known)
        )
        try:
            info, columns = sender.draw_piece(count, Deadline(0), lambda: None)
        except (DeadlineExceededError, TableFinishedError):  # Another learner was first.
            return 0, []
        return allowed if len(info.key) == count else len(info.key), columns

    def read(self, view: View, known: Array | None, _: int, keys: Array) -> Any:
        sender = _Sender(self._attachment, self._random, self._reads_of(view).for_reader(known))
        return sender.get(keys, 0)[0].data

    def live_keys(self, keys: Array) -> Array:
        return self._source.live_keys(keys, 0)

    def extend(self, sent: Parcel | bytes) -> tuple[Array, ReplayError | None]:
        """Inserts what fits. Returns those keys, and the error unless it is the limiter's."""
        packer, keys = self._row.list_packer(self._row.fixed), []
        try:
            for run in (Parcel.decompressed(sent) if isinstance(sent, bytes) else sent).runs():
                priorities = None if np.isnan(run.priorities[0]) else run.priorities
                items = (packer, run.fixed, (len(run),), run.blobs or None)
                keys.append(self._core.extend(self._random, *items, priorities, 0))
        except ReplayError as error:
            keys.append(np.array(error.keys, np.int64))
            return np.concatenate(keys), None if isinstance(error, DeadlineExceededError) else error
        return np.concatenate(keys), None

    def set_priorities(self, update: tuple[bytes, bytes]) -> int:
        keys, priorities = np.frombuffer(update[0], np.int64), np.frombuffer(update[1])
        return self._source.update_priorities(keys, priorities, 0)

    def update_fields(self, update: FieldUpdate) -> int:
        return self._source.update_fields(update, 0)

    def delete(self, keys: Array) -> int:
        return self._source.delete(keys, 0)

    def expire(self, below: int) -> int:
        return self._core.expire(below, 0)

    def counters(self) -> tuple[dict[str, int], bool]:
        self._core.check_server()
        return counters_of(self._core), self._core.finished()

    def finish(self) -> bool:
        self._core.finish(0)
        return True

    def reset(self) -> bool:
        self._core.reset(0)
        return True


def _most(allows: Callable[[int], bool]) -> int:
    if allows(_core.MAX_BATCH):
        return _core.MAX_BATCH
    return bisect.bisect(range(1, _core.MAX_BATCH), False, key=lambda count: not allows(count))
