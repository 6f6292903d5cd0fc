"""Reverb's writer that makes items by itself, from patterns. Also known as `structured`."""

from __future__ import annotations

from collections.abc import Sequence

from shmreplay.data.nests import Nest
from shmreplay.reverb.backlog import Backlog
from shmreplay.reverb.columns import collect
from shmreplay.reverb.connection import Connection
from shmreplay.reverb.cutter import Cutter
from shmreplay.reverb.patterns import (
    Condition,
    Config,
    Pattern,
    PatternTransform,
    ReferenceStep,
    checked_configs,
    constant_priority_fn,
    create_config,
    create_reference_step,
    infer_signature,
    pattern_from_transform,
    td_error,
    unpack_pattern,
)

__all__ = [
    "Condition",
    "Config",
    "Pattern",
    "PatternTransform",
    "ReferenceStep",
    "StructuredWriter",
    "constant_priority_fn",
    "create_config",
    "create_reference_step",
    "infer_signature",
    "pattern_from_transform",
    "td_error",
    "unpack_pattern",
]


class StructuredWriter:
    """Made by `Client.structured_writer`. It is for one thread at a time."""

    def __init__(self, connection: Connection, configs: Sequence[Config]) -> None:
        configs = checked_configs(configs)
        if not all(config.table for config in configs):
            raise ValueError("each config needs the name of a table")
        self._cutter = Cutter(configs)
        self._backlog = Backlog(connection)

    @property
    def step_is_open(self) -> bool:
        return self._cutter.history.step_is_open

    def append(self, data: Nest, *, partial_step: bool = False) -> None:
        """Copies a step, with None for what it lacks, and creates the items that are then due.

        With `partial_step`, the next append adds to the same step.
        """
        self._cutter.append(data, partial_step)
        self._create_items(False)

    def flush(self, block_until_num_items: int = 0, timeout_ms: float | None = None) -> None:
        """Waits until at most that many items are left in the backlog."""
        self._backlog.flush(block_until_num_items, timeout_ms)

    def end_episode(self, clear_buffers: bool = True, timeout_ms: float | None = None) -> None:
        """Creates the last items, flushes and starts a new episode, unless it times out."""
        self._create_items(True)
        self._backlog.flush(0, timeout_ms)
        self._cutter.end_episode(clear_buffers)

    def _create_items(self, episode_ends: bool) -> None:
        for rule, columns in self._cutter.due(episode_ends):
            values, form, episodes = collect(columns)
            destination, priority = self._backlog.destination(rule.table), rule.priority(columns)
            self._backlog.add(
                destination.make_item(rule.structure, values, form, priority, episodes, False)
            )
