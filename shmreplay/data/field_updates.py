"""The arguments of `update`, checked once and then divided among shards, or a mix's tables."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.common.arguments import LARGEST_COUNT
from shmreplay.data.formats import Format
from shmreplay.data.nests import Nest
from shmreplay.data.updates import given_leaves, step_values
from shmreplay.data.values import Array
from shmreplay.engine.config import TableConfig


class FieldUpdate(NamedTuple):
    """New values for some steps of some items. A plain item or a transition has one step."""

    leaves: tuple[int, ...]
    keys: Array
    starts: Array
    lengths: Array
    """How many steps each key brings."""
    columns: list[Array]
    """For each leaf, all those steps end to end."""

    def part(self, own: Array) -> FieldUpdate:
        """Returns the update of the keys that the mask picks."""
        steps = own.repeat(self.lengths)
        columns = [column[steps] for column in self.columns]
        return FieldUpdate(
            self.leaves, self.keys[own], self.starts[own], self.lengths[own], columns
        )

    @contextlib.contextmanager
    def checking_ends(self) -> Iterator[FieldUpdate]:
        """Gives an update that writes nothing, and is refused if this one runs past an end."""
        try:
            yield self._replace(
                starts=self.starts + self.lengths,
                lengths=np.zeros_like(self.lengths),
                columns=[column[:0] for column in self.columns],
            )
        except ValueError as error:
            raise ValueError(
                "the steps given for a key run past the end of its episode; give fewer steps, or "
                "a lower start"
            ) from error

    def apply(self, core: _core.Engine, item_format: Format, timeout: float | None) -> int:
        """Writes it to a table on this machine. Returns how many keys were live."""
        leaves, keys, starts, lengths, columns = self
        packer = item_format.row.list_packer(leaves)
        return core.update(keys, starts, packer, columns, (int(lengths.sum()),), lengths, timeout)


def check_mutable(config: TableConfig) -> None:
    if not config.mutable:
        raise ValueError(
            f"table {config.name!r} has no mutable fields, so it cannot be updated; declare it "
            "with mutable=[...]"
        )


def read_update(
    config: TableConfig, item_format: Format, keys: Any, fields: Nest, start: Any
) -> FieldUpdate:
    """Raises for all that the table would refuse, except steps past the end of an episode."""
    check_mutable(config)
    row, items = item_format.row, config.items
    kind = items.kind if items else "plain"
    keys, starts, _, values, lead, lengths = step_values(row, kind, keys, fields, start)
    leaves, _ = given_leaves(row, fields)
    columns = []
    for leaf, value in zip(leaves, values, strict=True):
        array = row.schema.coerce(leaf, value, lead)
        lead = array.shape[: len(lead)]
        columns.append(
            array.reshape(math.prod(array.shape[: len(lead)]), *array.shape[len(lead) :])
        )
    if lengths is None:
        lengths = np.full(len(keys), lead[1] if kind == "windows" else 1, np.int64)
    item_length = items.length if items and kind == "windows" else 1
    _check_steps(starts, lengths, LARGEST_COUNT if kind == "episodes" else item_length)
    return FieldUpdate(leaves, _core.checked_keys(keys), starts, lengths, columns)


def _check_steps(starts: Array, lengths: Array, most_steps: int) -> None:
    if (starts < 0).any():
        raise ValueError(f"start must not be negative, and is {starts.min()}")
    (too_far,) = (starts > most_steps - lengths).nonzero()
    if len(too_far):
        raise ValueError(
            f"a key is given {lengths[too_far[0]]} steps from step {starts[too_far[0]]} on, and an "
            f"item has at most {most_steps:,}; give fewer steps, or a lower start"
        )
