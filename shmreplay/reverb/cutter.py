"""Applying configs to a run of steps, for `StructuredWriter` and `PatternDataset`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from shmreplay import _core
from shmreplay.data.nests import Nest, Path
from shmreplay.reverb.columns import TrajectoryColumn, column_of
from shmreplay.reverb.history import ColumnHistory, History, StepPlan
from shmreplay.reverb.leaves import Flattener
from shmreplay.reverb.patterns import Config, TdError


class Rule:
    """A config, with the step at which it last made an item."""

    def __init__(self, config: Config) -> None:
        self.table = config.table
        self.structure = _core.Structure(config.pattern_structure)
        self.conditions = tuple(config.conditions)
        self.selections = [
            (node.flat_source_index, node.offsets(), node.start is None) for node in config.flat
        ]
        self.applied_at = 0
        self._priority = config.priority

    def priority(self, columns: list[TrajectoryColumn]) -> float:
        if not isinstance(self._priority, TdError):
            return self._priority
        sources = [source for source, _, _ in self.selections]
        column = columns[sources.index(self._priority.flat_source_index)]
        errors = np.abs(column.numpy().astype(np.float64))
        weight = self._priority.max_priority_weight
        return float(weight * errors.max() + (1 - weight) * errors.mean())


class Cutter:
    """Keeps the steps that some configs need, and finds the items that are due."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self._rules = [Rule(config) for config in configs]
        self._depths: dict[int, int] = {}
        for rule in self._rules:
            for source, offsets, _ in rule.selections:
                self._depths[source] = max(self._depths.get(source, 1), -offsets[0])
            for condition in rule.conditions:
                if isinstance(condition.source, int):
                    self._depths.setdefault(condition.source, 1)
        self.history = History(1)
        self._flatten = Flattener(lambda _, paths: paths).flatten
        self._plan: StepPlan | None = None
        self._columns: dict[int, ColumnHistory] = {}
        self._leaf_count = 0
        # Steps with no value in any column that a config uses are not counted.
        self._steps = 0
        self._newest_counts = False

    def append(self, data: Nest, partial_step: bool) -> None:
        paths, leaves = self._flatten(data)
        if self._plan is None:
            self._plan = self._make_plan(paths)
        if len(leaves) != self._leaf_count:
            raise ValueError(
                f"the step has {len(leaves)} leaves, and the first had {self._leaf_count}; pass "
                "None for a leaf that has no value"
            )
        counted = self._newest_counts and self.history.step_is_open
        used = [leaves[source] for source in self._depths]
        self.history.append_leaves(self._plan, used, partial_step)
        self._newest_counts = counted or any(leaf is not None for leaf in used)
        if self._newest_counts and not counted:
            self._steps += 1

    def _make_plan(self, paths: list[Path]) -> StepPlan:
        if len(paths) <= max(self._depths):
            raise ValueError(
                f"the step has {len(paths)} leaves, and a config refers to leaf {max(self._depths)}"
            )
        for source, depth in self._depths.items():
            self.history.resize(paths[source], depth)
        numbers = list(range(len(self._depths)))
        plan = self.history.plan(numbers, [paths[source] for source in self._depths])
        self._columns = dict(zip(self._depths, plan.columns, strict=True))
        self._leaf_count = len(paths)
        return plan

    def due(self, episode_ends: bool) -> Iterator[tuple[Rule, list[TrajectoryColumn]]]:
        """Yields the items of the newest step that have not been made yet."""
        if not self._newest_counts:
            return
        for rule in self._rules:
            if rule.applied_at == self._steps:
                continue
            tests = rule.conditions
            if not all(test.holds(self._read(test.source, rule, episode_ends)) for test in tests):
                continue
            if columns := self._select(rule):
                rule.applied_at = self._steps
                yield rule, columns

    def _read(self, source: str | int, rule: Rule, episode_ends: bool) -> int | None:
        """Returns what a condition tests, or None for a leaf that is not one integer or bool."""
        if isinstance(source, int):
            found = self._columns[source]._last(range(-1, 0))
            usable = found and found[0].value.size == 1 and found[0].dtype.kind in "biu"
            return int(found[0].value.item()) if found and usable else None
        if source == "step_index":
            return self.history.episode_steps - (not self.history.step_is_open)
        return episode_ends if source == "is_end_episode" else self._steps - rule.applied_at

    def _select(self, rule: Rule) -> list[TrajectoryColumn] | None:
        columns = []
        for source, offsets, squeeze in rule.selections:
            references = self._columns[source]._last(offsets)
            if references is None:
                return None
            columns.append(column_of(references, squeeze))
        return columns

    def end_episode(self, clear_buffers: bool) -> None:
        self.history.end_episode(clear_buffers)
        self._newest_counts = False
