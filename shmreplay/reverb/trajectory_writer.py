"""Reverb's writer of items that are cut from recent steps, column by column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shmreplay.common.arguments import whole_number
from shmreplay.data.nests import Nest
from shmreplay.reverb.backlog import Backlog, may_flush_after
from shmreplay.reverb.columns import TrajectoryColumn, collect
from shmreplay.reverb.connection import Connection
from shmreplay.reverb.history import History
from shmreplay.reverb.leaves import Flattener, outline

__all__ = ["TrajectoryColumn", "TrajectoryWriter"]


class TrajectoryWriter:
    """Made by `Client.trajectory_writer`. It is for one thread at a time."""

    def __init__(self, connection: Connection, num_keep_alive_refs: int, validate: bool) -> None:
        self._history = History(whole_number("num_keep_alive_refs", num_keep_alive_refs, 1))
        self._backlog = Backlog(connection)
        self._flatten = Flattener(outline).flatten
        self._validate = validate
        self._closed = False

    @property
    def history(self) -> Any:
        """A nest like the steps. Index its leaves to select the columns of an item."""
        return self._history.nest()

    @property
    def episode_steps(self) -> int:
        """The steps of this episode, without one that is still open."""
        return self._history.episode_steps

    def configure(
        self, path: Sequence[int | str], *, num_keep_alive_refs: int, max_chunk_length: int | None
    ) -> None:
        """Sets how many steps one column keeps. There are no chunks, so their length is unused."""
        if not isinstance(path, tuple | list):
            raise TypeError(f"a path is a tuple of keys and positions, not {path!r}")
        keep = whole_number("num_keep_alive_refs", num_keep_alive_refs, 1)
        if max_chunk_length is not None:
            whole_number("max_chunk_length", max_chunk_length, 1, keep)
        self._history.resize(tuple(path), keep)

    def append(self, data: Nest, *, partial_step: bool = False) -> None:
        """Copies a step, which may omit fields or bring new ones.

        With `partial_step`, the next append adds to the same step.
        """
        if self._closed:
            raise RuntimeError("the writer is closed")
        self._history.append(data, partial_step)

    def create_item(self, table: str, priority: float, trajectory: Nest) -> None:
        """Inserts a nest of columns as soon as the rate limiter admits it.

        It waits only while the writer's backlog is full.
        """
        if self._closed:
            raise RuntimeError("the writer is closed")
        (structure, _), columns = self._flatten(trajectory)
        values, form, episodes = collect(columns)
        destination = self._backlog.destination(table)
        self._backlog.add(
            destination.make_item(structure, values, form, priority, episodes, self._validate)
        )

    def flush(self, block_until_num_items: int = 0, timeout_ms: float | None = None) -> None:
        """Waits until at most that many items are left in the backlog."""
        self._backlog.flush(block_until_num_items, timeout_ms)

    def end_episode(self, clear_buffers: bool = True, timeout_ms: float | None = None) -> None:
        """Flushes, and starts a new episode. If it times out, the episode goes on."""
        self._backlog.flush(0, timeout_ms)
        self._history.end_episode(clear_buffers)

    def close(self) -> None:
        """Takes no more steps or items. Those that wait for the rate limiter still go in."""
        self._closed = True
        self._backlog.close()

    def __enter__(self) -> TrajectoryWriter:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Flushes, and leaves the writer open."""
        if may_flush_after(error):
            self.flush()
