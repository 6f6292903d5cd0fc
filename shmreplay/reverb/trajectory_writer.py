"""Reverb's writer of items that are cut from recent steps, column by column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shmreplay.common.arguments import whole_number
from shmreplay.data.nests import Nest
from shmreplay.reverb.backlog import Backlog, may_flush_after
from shmreplay.reverb.columns import collect
from shmreplay.reverb.connection import Connection
from shmreplay.reverb.history import History
from shmreplay.reverb.leaves import Flattener, outline


class TrajectoryWriter:
    """Keeps recent steps, and writes items that are cut from them, column by column.

    `Client.trajectory_writer` makes it. It is for one thread at a time. Leaving a `with` block
    flushes it.

    Example:
        >>> writer = client.trajectory_writer(num_keep_alive_refs=3)
        >>> for step in range(3):
        ...     writer.append({"obs": step, "action": -step})
        >>> history = writer.history
        >>> item = {"obs": history["obs"][-3:], "action": history["action"][-1]}
        >>> writer.create_item("queue", priority=1.0, trajectory=item)
        >>> writer.flush()
        >>> writer.end_episode()
        >>> writer.close()
        >>> next(client.sample("queue", emit_timesteps=False)).data
        [array(-2), array([0, 1, 2])]
    """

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
        """Sets how many steps one column keeps.

        Args:
            path: The keys and positions that lead to the column's leaf in a step.
            num_keep_alive_refs: How many of its last steps an item can refer to.
            max_chunk_length: Only checked, as there are no chunks.

        Example:
            >>> writer = client.trajectory_writer(num_keep_alive_refs=3)
            >>> writer.configure(("reward",), num_keep_alive_refs=100, max_chunk_length=None)
        """
        if not isinstance(path, tuple | list):
            raise TypeError(f"a path is a tuple of keys and positions, not {path!r}")
        keep = whole_number("num_keep_alive_refs", num_keep_alive_refs, 1)
        if max_chunk_length is not None:
            whole_number("max_chunk_length", max_chunk_length, 1, keep)
        self._history.resize(tuple(path), keep)

    def append(self, data: Nest, *, partial_step: bool = False) -> None:
        """Copies a step into the history.

        Args:
            data: A nest, which may omit fields or bring new ones.
            partial_step: Whether the next append adds to the same step.

        Raises:
            ValueError: A field has changed its dtype or shape, or is set twice in one step.
                Nothing has changed.
        """
        if self._closed:
            raise RuntimeError("the writer is closed")
        self._history.append(data, partial_step)

    def create_item(self, table: str, priority: float, trajectory: Nest) -> None:
        """Inserts an item as soon as the rate limiter admits it.

        The call itself waits only while the writer's backlog is full.

        Args:
            table: The table's name.
            priority: The item's priority.
            trajectory: A nest of `TrajectoryColumn`s, taken from `history`.

        Raises:
            SignatureError: The item does not fit the table, and the writer validates items.
            ValueError: A column is empty, or refers to a step that has expired.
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
        """Waits for the items that rate limiters have held back.

        Args:
            block_until_num_items: How many may still be left.
            timeout_ms: How long to wait. None waits for ever.

        Raises:
            DeadlineExceededError: The time ran out. The items stay queued.
        """
        self._backlog.flush(block_until_num_items, timeout_ms)

    def end_episode(self, clear_buffers: bool = True, timeout_ms: float | None = None) -> None:
        """Flushes, and starts a new episode.

        Args:
            clear_buffers: Whether to forget the steps, so that no item spans two episodes.
            timeout_ms: How long to wait for the flush. None waits for ever.

        Raises:
            DeadlineExceededError: The time ran out. The episode goes on.
        """
        self._backlog.flush(0, timeout_ms)
        self._history.end_episode(clear_buffers)

    def close(self) -> None:
        """Refuses further steps and items. Those that wait for a rate limiter still go in."""
        self._closed = True
        self._backlog.close()

    def __enter__(self) -> TrajectoryWriter:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Flushes, and leaves the writer open."""
        if may_flush_after(error):
            self.flush()
