"""Finding and reading the steps of pinned transitions. See `transition_layout` for their rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.data.row_format import RowFormat
from shmreplay.data.transition_layout import TransitionLayout
from shmreplay.data.values import Array


def read_observations(
    layout: TransitionLayout,
    row: RowFormat,
    table: _core.Engine,
    stacks: Array,
    leaves: tuple[int, ...],
    out: list[Array] | None = None,
    *,
    unpickle: bool = True,
) -> list[Any]:
    """Copies these leaves of observations as samples have them, given [batch, frame_stack] rows."""
    targets = dict(zip(leaves, out, strict=True)) if out else {}
    single = tuple(leaf for leaf in leaves if leaf not in layout.stacked)
    joined = tuple(leaf for leaf in leaves if leaf in layout.stack_axes)
    stacked = () if joined else tuple(leaf for leaf in leaves if leaf in layout.stacked)
    found: dict[int, Any] = {}
    for part, rows in ((single, stacks[:, -1]), (stacked, stacks)):
        if part:
            own_targets = [targets[leaf] for leaf in part] if out else None
            values = row.gather(table, rows, part, own_targets, unpickle=unpickle)
            found.update(zip(part, values, strict=True))
    if joined:
        for leaf, frames in zip(joined, row.gather(table, stacks, joined), strict=True):
            found[leaf] = layout.join_frames(leaf, frames)
            if out:
                targets[leaf][...] = found[leaf]
    return [found[leaf] for leaf in leaves]


class LaterSteps:
    """The steps that follow each item's observation in its run."""

    def __init__(
        self, layout: TransitionLayout, row: RowFormat, table: _core.Engine, pinned: _core.Pinned
    ) -> None:
        self._layout, self._row, self._table, self._pinned = layout, row, table, pinned
        anchors, lengths = pinned.runs()
        self._anchors = anchors.astype(np.int64)[:, None]
        self._lengths = lengths.astype(np.int64)[:, None]

    def draw_offsets(self) -> Array:
        """Draws a number of steps for each item, from 1 to as many as its run has."""
        last = self._lengths - 1
        if self._layout.number_leaf is None:
            counts = last - self._anchors
        else:
            counts = self._read_numbers(last) - self._read_numbers(self._anchors)
        offsets: Array = np.random.default_rng(self._pinned.seed()).integers(
            1, np.maximum(counts[:, 0], 1), endpoint=True
        )
        return offsets

    def stack_rows(self, offsets: Array) -> Array:
        """Lists the rows of the observation that many steps after each item's own."""
        frames = self._layout.items.frame_stack or 1
        return self._pinned.rows_at(self._find(offsets[:, None]) + np.arange(1 - frames, 1))

    def sum_rewards(self) -> Array:
        """Adds up the discounted rewards in each item's rows."""
        items, leaf = self._layout.items, self._layout.reward_leaf
        assert leaf is not None
        most = min(items.length, int((self._lengths - 1 - self._anchors).max(initial=0)))
        rows = self._pinned.rows_at(self._find(np.arange(1, most + 1)))
        [rewards] = self._row.gather(self._table, rows, (leaf,))  # zeros after the run's end
        total = np.zeros((len(rows), *rewards.shape[2:]))
        weight = 1.0
        with np.errstate(all="ignore"):  # as in the core, which sums single numbers
            for step in range(most):
                total += weight * rewards[:, step].astype(np.float64)
                weight *= items.discount
            return total.astype(np.float32)

    def _find(self, offsets: Array) -> Array:
        """Returns the places of the observations that many steps on, which may be past the run."""
        places: Array = self._anchors + offsets
        if self._layout.number_leaf is None:
            return places
        # A step takes at least a row, so moving on by the steps that are missing never overshoots.
        wanted = self._read_numbers(self._anchors) + offsets.astype(np.uint32)
        while True:
            missing = np.where(places < self._lengths, wanted - self._read_numbers(places), 0)
            if not missing.any():
                return places
            places = places + missing

    def _read_numbers(self, places: Array) -> Array:
        assert self._layout.number_leaf is not None
        rows = self._pinned.rows_at(places)
        numbers: Array = self._row.gather(self._table, rows, (self._layout.number_leaf,))[0]
        return numbers
