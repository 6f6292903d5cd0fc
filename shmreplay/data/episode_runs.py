"""Reading a sequence table's steps as runs of episodes, live or from a checkpoint.

The core lines the steps' rows up, run after run, and a *place* is a position in that line. An item
covers a range of places, and a run is items whose ranges overlap or adjoin.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.data.formats import Format, TransitionFormat
from shmreplay.data.plans import Pick, Plan, Read, Reading, Selection
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, fixed_bytes
from shmreplay.data.transition_layout import TransitionLayout
from shmreplay.data.values import Array
from shmreplay.engine.config import TableConfig

MOST_RUN_STEPS = 1 << 18
MOST_RUN_BYTES = 1 << 30

_BATCH_STEPS = 1 << 14
_BATCH_BYTES = 4 << 20
_FIELDS_OF_A_STEP = {"actions": "action", "rewards": "reward", "extras": "extras"}


class RunBatch(NamedTuple):
    """Some runs, end to end along the first axis of each leaf."""

    leaves: list[Any]
    lengths: Array


def check_has_episodes(config: TableConfig) -> None:
    if config.items is None:
        raise ValueError(
            f"table {config.name!r} has no items=, so it holds single items and no episodes; read "
            "them with get(keys()), or export them without --episodes"
        )


class RunReader:
    """Yields the runs in batches, oldest first. It holds no item between two batches."""

    def __init__(
        self,
        config: TableConfig,
        core: _core.Engine,
        item_format: Format,
        varying_bytes: int,
        timeout: float | None,
        *,
        unpickle: bool,
    ) -> None:
        """Lists the items now. `varying_bytes` is the mean size of a step's variable leaves."""
        assert config.items
        self._core, self._timeout, self._unpickle = core, timeout, unpickle
        self._items = config.items
        self.schema = item_format.row.schema
        """Of one step of a run."""
        if isinstance(item_format, TransitionFormat):
            self.schema = _run_schema(item_format.layout)
            reads = [_read_of(item_format.layout, *path) for path in self.schema.paths]
        else:
            reads = [Read(Selection(), leaf) for leaf in item_format.row.leaves]
        self._plan = Plan(item_format.row, self.schema, reads)
        self._step_bytes = max(1, sum(map(fixed_bytes, self.schema.specs)) + varying_bytes)

        most_steps = max(1, min(MOST_RUN_STEPS, MOST_RUN_BYTES // self._step_bytes))
        self._replacements = core.replacements()
        *lists, has_sums = _core.list_runs(core, most_steps, timeout)
        self._numbers, self._key_offsets, self._key_starts, self._line, *self._starts = lists
        if has_sums:
            raise ValueError(
                f"table {config.name!r} has items from an older checkpoint, which kept only the "
                f"sums of {config.items.length} rewards, so its steps cannot be read back; read "
                "its items with get(keys()), or export them without --episodes"
            )

    def __iter__(self) -> Iterator[RunBatch]:
        lows, uncut_lows = self._starts
        highs = np.append(lows[1:], np.uint32(len(self._line)))
        by_age = np.argsort(self._numbers[self._line[lows]])
        batch_steps = max(1, min(_BATCH_STEPS, _BATCH_BYTES // self._step_bytes))
        sizes = highs[by_age] - lows[by_age]
        batches = (np.cumsum(sizes, dtype=np.int32) - sizes.view(np.int32)) // batch_steps
        bounds = np.flatnonzero(np.diff(batches, prepend=-1, append=-1))
        del sizes, batches
        for start, stop in itertools.pairwise(bounds.tolist()):
            runs = by_age[start:stop]
            batch = self._read(*(each[runs].astype(np.int64) for each in (uncut_lows, lows, highs)))
            if batch:
                yield batch

    def _read(self, uncut_lows: Array, lows: Array, highs: Array) -> RunBatch | None:
        """Reads what is left of these runs. Where items have gone, one run makes several."""
        # An item from before a cut may reach past it. The parts of an episode do not overlap.
        are_parts = self._items.kind == "episodes"
        firsts = lows if are_parts else np.maximum(uncut_lows, lows - self._items.length + 1)
        places, runs = _ranges(firsts, highs), np.repeat(np.arange(len(lows)), highs - firsts)
        numbers = self._numbers[self._line[places]]
        begins, runs, numbers = (each[numbers > 0] for each in (places, runs, numbers))
        keys = numbers + self._key_offsets[self._key_starts.searchsorted(numbers, "right") - 1]
        ends = begins + self._items.length
        if are_parts:
            ends = np.append(np.where(runs[1:] == runs[:-1], begins[1:], highs.max()), highs[-1])
        begins, ends = np.maximum(begins, lows[runs]), np.minimum(ends, highs[runs])

        pinned = self._core.look_up(keys, self._timeout)
        try:
            is_left = np.isin(keys, pinned.info().key)
            # A load can bring the same keys, in other rows.
            if not is_left.any() or self._core.replacements() != self._replacements:
                return None
            begins, ends, runs = begins[is_left], ends[is_left], runs[is_left]
            is_break = (runs[1:] != runs[:-1]) | (begins[1:] > ends[:-1])
            begins, ends = begins[np.append(True, is_break)], ends[np.append(is_break, True)]
            rows = self._line[_ranges(begins, ends)]
            leaves = self._plan.gather(self._core, rows, unpickle=self._unpickle)
        finally:
            pinned.release()
        lengths = ends - begins
        if self._items.kind == "transitions":  # a run's last step counts as its episode's
            step, lasts = self.schema.unflatten(leaves), np.cumsum(lengths) - 1
            step["truncated"][lasts] = ~step["terminated"][lasts]
        return RunBatch(leaves, lengths)


def _ranges(begins: Array, ends: Array) -> Array:
    """Returns the numbers of all these ranges, end to end."""
    counts = ends - begins
    numbers: Array = np.repeat(ends - np.cumsum(counts), counts) + np.arange(counts.sum())
    return numbers


def _run_schema(layout: TransitionLayout) -> Schema:
    """A run of transitions has the arrays that a stream's `extend` takes."""
    step, flag = layout.written.schema.signature, Spec((), bool)
    run = {name: step[field] for name, field in _FIELDS_OF_A_STEP.items() if field in step}
    run["observations"] = run["next_observations"] = step["observation"]
    return Schema(run | {"rewards": layout.reward, "terminated": flag, "truncated": flag})


def _read_of(layout: TransitionLayout, name: Any, *path: Any) -> Read:
    """Says where a leaf of a run of transitions comes from."""
    if name in ("terminated", "truncated"):
        return Read(Selection(pick=Pick.departure), reading=getattr(Reading, name))
    if name in _FIELDS_OF_A_STEP:
        return Read(Selection((1,)), layout.leaves[(_FIELDS_OF_A_STEP[name], *path)])
    step = Selection((int(name == "next_observations"),))
    leaf = layout.leaves[("observation", *path)]
    return layout.read_observed(leaf, step) if leaf in layout.stack_axes else Read(step, leaf)
