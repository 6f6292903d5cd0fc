"""Iterating over a sharded table."""

from __future__ import annotations

import collections

from shmreplay.errors import DeadlineExceededError, TableFinishedError
from shmreplay.handle.batches import Batches
from shmreplay.integrations.ray.sampler import Sampler
from shmreplay.replay_sample import ReplaySample


class ClusterBatches(Batches):
    """Asks each shard for up to `at_once` batches, since a call costs more than a batch."""

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int,
        at_once: int,
        drop_last: bool,
        timeout: float | None,
    ) -> None:
        super().__init__(batch_size, drop_last, timeout)
        self._sampler, self._at_once = sampler, at_once
        self._ready: collections.deque[ReplaySample] = collections.deque()

    def _timed_out(self) -> DeadlineExceededError:
        return self._sampler.timed_out(self._batch_size, self._timeout)

    def _draw(self, timeout: float | None) -> ReplaySample:
        if self._ended:
            raise StopIteration
        try:
            return self._ready.popleft()
        except IndexError:
            pass
        try:
            first, *rest = self._sampler.draw(
                self._batch_size,
                timeout,
                most=self._at_once,
                or_rest=not self._drop_last,
                while_waiting=self._leave_if_closed,
            )
        except TableFinishedError:
            self._ended = True
            raise StopIteration from None
        self._ready.extend(rest)
        return first
