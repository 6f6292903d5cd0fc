"""What to read of each item of a sequence table. `steps/plan.cpp` carries a plan out."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.data.row_format import RowFormat
from shmreplay.data.schema import Schema
from shmreplay.data.values import Array

Origin = _core.Origin
Pick = _core.Pick
Reading = _core.Reading

_UNIFORM = -1.0


class Selection(NamedTuple):
    """Some rows for each item: see `steps/plan.hpp`."""

    offsets: tuple[int, ...] | range = (0,)
    origin: Origin = Origin.item
    zero_padding: bool = False
    frames: int = 1
    pick: Pick = Pick.own
    draw: tuple[int, float | None] = (0, None)
    """A goal's number and discount. Selections with the same one share their draw."""


class Read(NamedTuple):
    """Where one leaf of a batch comes from."""

    selection: Selection
    leaf: int | None = None
    """Of the row, unless the reading needs none."""
    reading: Reading = Reading.leaf
    strips: int = 1
    """In how many strips of memory each frame lies, if it is a stack."""


class Plan:
    """Reads the leaves of `output`, each as its `Read` says."""

    def __init__(
        self,
        row: RowFormat,
        output: Schema,
        reads: list[Read],
        n_step: int = 0,
        discount: float = 1.0,
        reads_single_rewards: bool = False,
    ) -> None:
        self._row = row
        self.n_step, self.discount = n_step, discount
        self.reads_single_rewards = reads_single_rewards
        selections = _numbered(read.selection for read in reads)
        draws = _numbered(each.draw for each in selections if each.origin == Origin.goal)
        self.selections = [(each, draws.get(each.draw, 0)) for each in selections]
        self.goals = [_UNIFORM if each is None else each for _, each in draws]
        self.outputs: list[tuple[Reading, int, int]] = []
        # The core gives a leaf that it does not hold in the row as its rows: one of varying size,
        # or a checkpoint's. For each list of rows, in each shape, this has the places and leaves.
        self._variable: dict[tuple[int, tuple[Any, ...]], list[tuple[int, int]]] = {}
        self._stacks: list[tuple[int, Read, Any]] = []  # those that are yet to be joined
        places = []
        for place, (spec, read) in enumerate(zip(output.specs, reads, strict=True)):
            selection = selections[read.selection]
            if read.leaf is None or read.leaf in row.offsets:
                offset = 0 if read.leaf is None else row.offsets[read.leaf]
                places.append((spec.dtype, spec.shape, offset))
                self.outputs.append((read.reading, selection, read.strips))
            else:
                axes: Any = spec.shape[: len(spec.shape) - len(row.schema.specs[read.leaf].shape)]
                if math.prod(axes) < len(read.selection.offsets) * read.selection.frames:
                    self._stacks.append((place, read, spec.shape))
                    axes = (*axes, read.selection.frames)
                places.append((np.dtype(np.uint32), axes, 0))
                self.outputs.append((Reading.rows, selection, 1))
                lists = self._variable.setdefault((selection, axes), [])
                lists.append((place, read.leaf))

        def make_packer(numbers: Any) -> _core.RowPacker:
            return _core.RowPacker(numbers, places, output.flatten, output.coerce, self)

        self._list_packer = make_packer(list(range(len(places))))
        self.packer = None if self._variable else make_packer(output.numbers)
        """Of the whole nest, if the core can read it with no help from Python."""

    def list_packer_for(self, horizon: tuple[int, float] | None) -> _core.RowPacker:
        return self._list_packer.with_horizon(*horizon) if horizon else self._list_packer

    def gather(
        self,
        table: _core.Engine,
        items: Array,
        seed: int = 0,
        out: list[Array] | None = None,
        *,
        unpickle: bool = True,
        horizon: tuple[int, float] | None = None,
    ) -> list[Any]:
        """Copies the leaves of the pinned items in these rows; into `out`, if it is given."""
        leaves: list[Any] = table.gather(self.list_packer_for(horizon), items, out, seed)
        for wanted in self._variable.values():
            places, row_leaves = zip(*wanted, strict=True)
            values = self._row.gather(table, leaves[places[0]], row_leaves, unpickle=unpickle)
            for place, value in zip(places, values, strict=True):
                leaves[place] = value
        for place, read, shape in self._stacks:
            sizes = (len(items) * len(read.selection.offsets), read.selection.frames, read.strips)
            strips = leaves[place].reshape(*sizes, leaves[place].size // max(1, math.prod(sizes)))
            leaves[place] = strips.swapaxes(1, 2).reshape(len(items), *shape)
        return leaves


def _numbered(values: Iterable[Any]) -> dict[Any, int]:
    return {value: number for number, value in enumerate(dict.fromkeys(values))}
