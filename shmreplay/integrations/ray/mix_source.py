"""A sharded table as one of the tables of a mix."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from shmreplay.data.formats import Format
from shmreplay.data.values import Array
from shmreplay.errors import DeadlineExceededError
from shmreplay.handle.mix_sources import MixSource
from shmreplay.replay_sample import ReplaySample

if TYPE_CHECKING:
    from shmreplay.integrations.ray.cluster_handle import ClusterHandle


class ClusterSource(MixSource):
    """Draws through a handle that is the mix's own."""

    def __init__(self, handle: ClusterHandle) -> None:
        self._handle = handle
        self.config = handle._config

    @property
    def format(self) -> Format:
        return self._handle._format

    def draw(
        self, most: int, timeout: float | None, while_waiting: Callable[[], None]
    ) -> ReplaySample:
        sampler = self._handle._sampler
        return sampler.draw(most, timeout, or_rest=True, while_waiting=while_waiting)[0]

    def timed_out(self, missing: int, timeout: float | None) -> DeadlineExceededError:
        return self._handle._sampler.timed_out(missing, timeout)

    def update_priorities(self, keys: Array, priorities: Array, timeout: float | None) -> int:
        return self._handle.update_priorities(keys, priorities, timeout=timeout) or 0
