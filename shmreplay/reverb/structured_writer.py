"""Reverb's writer that makes items by itself, from patterns."""

from __future__ import annotations

from collections.abc import Sequence

from shmreplay.data.nests import Nest
from shmreplay.reverb.backlog import Backlog
from shmreplay.reverb.columns import collect
from shmreplay.reverb.connection import Connection
from shmreplay.reverb.cutter import Cutter
from shmreplay.reverb.patterns import Config, checked_configs


class StructuredWriter:
    """Creates items by itself as steps come, by the rules of its configs.

    `Client.structured_writer` makes it. It is for one thread at a time.

    Example:
        >>> from shmreplay import structured
        >>> last_two = structured.create_reference_step({"x": 0})["x"][-2:]
        >>> writer = client.structured_writer([structured.create_config(last_two, "queue")])
        >>> for step in range(3):
        ...     writer.append({"x": step})
        >>> writer.flush()
        >>> writer.end_episode()
        >>> [item.data for item in client.sample("queue", 2, emit_timesteps=False)]
        [[array([0, 1])], [array([1, 2])]]
    """

    def __init__(self, connection: Connection, configs: Sequence[Config]) -> None:
        configs = checked_configs(configs)
        if not all(config.table for config in configs):
            raise ValueError("each config needs the name of a table")
        self._cutter = Cutter(configs)
        self._backlog = Backlog(connection)

    @property
    def step_is_open(self) -> bool:
        """Whether the last append was of a partial step."""
        return self._cutter.history.step_is_open

    def append(self, data: Nest, *, partial_step: bool = False) -> None:
        """Copies a step, and creates the items that are then due.

        Args:
            data: A nest like the first step, with None for what it lacks.
            partial_step: Whether the next append adds to the same step.

        Raises:
            ValueError: The step's leaves differ from earlier ones in number, dtype or shape.
        """
        self._cutter.append(data, partial_step)
        self._create_items(False)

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
        """Creates the episode's last items, flushes, and starts a new episode.

        Args:
            clear_buffers: Whether to forget the steps, so that no item spans two episodes.
            timeout_ms: How long to wait for the flush. None waits for ever.

        Raises:
            DeadlineExceededError: The time ran out. The episode goes on.
        """
        self._create_items(True)
        self._backlog.flush(0, timeout_ms)
        self._cutter.end_episode(clear_buffers)

    def _create_items(self, episode_ends: bool) -> None:
        for rule, columns in self._cutter.due(episode_ends):
            values, form, episodes = collect(columns)
            destination = self._backlog.destination(rule.table)
            priority = rule.priority(columns)
            self._backlog.add(
                destination.make_item(rule.structure, values, form, priority, episodes, False)
            )
