"""What a mix needs of each of its tables, and how a table on this machine provides it."""

from __future__ import annotations

import abc
from collections.abc import Callable

from shmreplay import _core
from shmreplay.data.formats import Format
from shmreplay.data.values import Array
from shmreplay.engine.config import TableConfig
from shmreplay.errors import DeadlineExceededError
from shmreplay.handle.batches import TableBatches
from shmreplay.handle.table_handle import TableHandle
from shmreplay.replay_sample import ReplaySample, SampleInfo


class MixSource(abc.ABC):
    """One table of a mix. It stays usable when the handle that it was made from is closed."""

    config: TableConfig

    @property
    @abc.abstractmethod
    def format(self) -> Format | None:
        """None until the first insert has fixed a signature that is inferred."""

    @abc.abstractmethod
    def draw(
        self, most: int, timeout: float | None, while_waiting: Callable[[], None]
    ) -> ReplaySample:
        """Draws from 1 to `most` items. Raises TableFinishedError if the table is drained."""

    @abc.abstractmethod
    def timed_out(self, missing: int, timeout: float | None) -> DeadlineExceededError:
        """Makes the error that says why the table did not give so many items."""

    @abc.abstractmethod
    def update_priorities(self, keys: Array, priorities: Array, timeout: float | None) -> int:
        """Does as a handle's call does."""

    def is_ready(self, count: int) -> bool:
        """Whether it is known, without waiting, that `draw_into` could draw so many now."""
        return False

    def draw_into(self, count: int, leaves: list[Array]) -> SampleInfo | None:
        """Draws all the items straight into the arrays, without waiting, or else none."""
        return None


class LocalSource(MixSource):
    def __init__(self, handle: TableHandle, seed: int | None) -> None:
        self.attachment = handle._attached()
        self._core = self.attachment.core
        self._random = handle._random if seed is None else _core.Random(seed)
        self.config = self.attachment.config

    @property
    def format(self) -> Format | None:
        return self.attachment.format

    def draw(
        self, most: int, timeout: float | None, while_waiting: Callable[[], None]
    ) -> ReplaySample:
        pinned = self._core.draw(
            self._random, most, timeout, piecewise=True, while_waiting=while_waiting
        )
        assert self.format  # the first insert may have fixed it during the wait
        return ReplaySample(pinned.info(), self.format.read(self._core, pinned))

    def timed_out(self, missing: int, timeout: float | None) -> DeadlineExceededError:
        return TableBatches(self.attachment, self._random, missing, False, timeout)._timed_out()

    def update_priorities(self, keys: Array, priorities: Array, timeout: float | None) -> int:
        return self._core.mutate(None, keys, priorities, timeout)

    def is_ready(self, count: int) -> bool:
        return count <= self._core.largest_batch() and self._core.can_sample(count)

    def draw_into(self, count: int, leaves: list[Array]) -> SampleInfo | None:
        item_format = self.attachment.format
        if item_format is None or item_format.batch_packer is None:
            return None
        out = item_format.output.unflatten(leaves)
        batch = self._core.sample(self._random, item_format.batch_packer, count, out, 0, None)
        return batch and batch.info
