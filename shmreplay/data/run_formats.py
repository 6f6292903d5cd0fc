"""How each kind of sequence table turns held items into runs of steps.

`describe` tells which steps each item covers. `read` takes, for each item, the id and the place
between which its rows are still to be given, and whether it starts a run.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec
from shmreplay.data.stretches import HeldItems, make_records
from shmreplay.data.transition_layout import TransitionLayout, has_terminated
from shmreplay.data.values import Array


class RunBatch(NamedTuple):
    """Some runs, end to end along the first axis of each leaf."""

    leaves: list[Any]
    lengths: Array


class StepRuns:
    """A run of a `Windows` or `Episodes` table has the structure of a step."""

    shared_rows = 0
    """How many rows a run has in common with one that carries it on."""

    def __init__(self, schema: Schema) -> None:
        self.output = schema

    def describe(self, held: HeldItems) -> Array:
        return make_records(held, held.fields["length"] - 1, _step_numbers(held.fields))

    def read(
        self, held: HeldItems, lowest_ids: Array, last_places: Array, starts_run: Array
    ) -> RunBatch:
        rows, counts = held.rows(lowest_ids, last_places)
        lengths = np.add.reduceat(counts, np.flatnonzero(starts_run))
        leaves = held.gather(rows, tuple(range(len(self.output.specs))))
        return RunBatch(leaves, lengths[lengths > 0])


def _step_numbers(fields: dict[str, Array]) -> Array:
    """Reads what `number_window`, in storage/item_shape.hpp, has written. -1 if it is absent."""
    with np.errstate(invalid="ignore"):  # a checkpoint may hold anything there
        low, high = (fields[name].astype(np.int64) for name in ("reward", "bootstrap_discount"))
    return np.where(low > 0, (high - 1) * 2**16 + low - 1, -1)


class TransitionRuns:
    """A run of a `Transitions` table has the arrays that a stream's `extend` takes.

    See `transition_layout` for the rows.
    """

    shared_rows = 1

    def __init__(self, layout: TransitionLayout) -> None:
        self._layout = layout
        self._frames = layout.items.frame_stack or 1
        step = layout.written.schema.signature
        run = {
            "observations": step["observation"],
            "actions": step["action"],
            "rewards": layout.reward,
            "next_observations": step["observation"],
            "terminated": Spec((), bool),
            "truncated": Spec((), bool),
        }
        self.output = Schema(run | ({"extras": step["extras"]} if "extras" in step else {}))
        self._paths = layout.written.schema.paths
        self._acted = tuple(leaf for leaf in layout.written.leaves if leaf not in layout.observed)

    def describe(self, held: HeldItems) -> Array:
        # With `future`, an item's rows go on to its episode's end. Only the item of the last step
        # tells how that ended, so each stands for its own step alone.
        if self._layout.items.future is None:
            return make_records(held, held.fields["length"] - 1, -1)
        return make_records(held, self._next_observation_places(held), -1)

    def _next_observation_places(self, held: HeldItems) -> Array:
        anchors, number_leaf = held.fields["anchor"], self._layout.number_leaf
        if number_leaf is None or len(anchors) == 0:
            return np.asarray(anchors + 1)
        farthest = np.minimum(anchors + self._frames, held.fields["length"] - 1)
        rows, counts = held.rows(held.step_ids(anchors), farthest)
        [numbers] = held.gather(rows, (number_leaf,))
        firsts = np.cumsum(counts) - counts
        is_before_next = numbers == np.repeat(numbers[firsts], counts)
        places: Array = np.minimum(anchors + np.add.reduceat(is_before_next, firsts), farthest)
        return places

    def read(
        self, held: HeldItems, lowest_ids: Array, last_places: Array, starts_run: Array
    ) -> RunBatch:
        # A run's first item brings all its rows, for the older frames of the first stacks.
        rows, counts = held.rows(np.where(starts_run, 0, lowest_ids), last_places)
        item_of_row = np.repeat(np.arange(len(counts)), counts)
        run_of_row = (np.cumsum(starts_run) - 1)[item_of_row]
        item_ends = np.cumsum(counts)
        run_starts = (item_ends - counts)[starts_run]
        first_observations = (item_ends - held.rows(lowest_ids, last_places)[1])[starts_run]

        # From here on, a row is known by its position in `rows`.
        is_observation = np.arange(len(rows)) >= first_observations[run_of_row]
        if self._layout.number_leaf is not None:
            [numbers] = held.gather(rows, (self._layout.number_leaf,))
            is_observation[1:] &= numbers[1:] != numbers[:-1]
            is_observation[first_observations] = True
        observations = np.flatnonzero(is_observation)
        is_step = run_of_row[observations[1:]] == run_of_row[observations[:-1]]
        before, after = observations[:-1][is_step], observations[1:][is_step]
        runs, items = run_of_row[after], item_of_row[after]

        is_last = np.diff(runs, append=-1) != 0
        terminated = is_last & has_terminated(held.fields["bootstrap_discount"][items])
        found = {
            ("rewards",): held.fields["reward"][items],
            ("terminated",): terminated,
            ("truncated",): is_last & ~terminated,
            **self._read_actions(held, rows[before + 1]),
            **self._read_observations(held, "observations", rows, before, run_starts[runs]),
            **self._read_observations(held, "next_observations", rows, after, run_starts[runs]),
        }
        lengths = np.diff(np.flatnonzero(is_last), prepend=-1)
        return RunBatch([found[path] for path in self.output.paths], lengths)

    def _read_actions(self, held: HeldItems, rows: Array) -> dict[Any, Any]:
        """Returns, by their paths in a run, the actions, extras and any rewards that rows have."""
        names: dict[Any, str] = {"action": "actions", "reward": "rewards", "extras": "extras"}
        paths = [(names[self._paths[leaf][0]], *self._paths[leaf][1:]) for leaf in self._acted]
        return dict(zip(paths, held.gather(rows, self._acted), strict=True))

    def _read_observations(
        self, held: HeldItems, name: str, rows: Array, positions: Array, run_starts: Array
    ) -> dict[Any, Any]:
        """Returns the leaves of the observations at these positions, as a stream takes them."""
        layout = self._layout
        single = tuple(leaf for leaf in layout.observed if leaf not in layout.stack_axes)
        values = dict(zip(single, held.gather(rows[positions], single), strict=True))
        if layout.stack_axes:
            frames = positions[:, None] + np.arange(1 - self._frames, 1)
            stacks = rows[np.maximum(frames, run_starts[:, None])]
            if layout.items.zero_padding:
                stacks[frames < run_starts[:, None]] = 0
            joined = tuple(layout.stack_axes)
            for leaf, stacked in zip(joined, held.gather(stacks, joined), strict=True):
                values[leaf] = layout.join_frames(leaf, stacked)
        return {(name, *self._paths[leaf][1:]): value for leaf, value in values.items()}
