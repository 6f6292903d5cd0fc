"""Sampled items as Reverb shows them: flat lists of arrays, with its time axes."""

from __future__ import annotations

from typing import Any, NamedTuple

from shmreplay import _core
from shmreplay.data.attachment import Attachment
from shmreplay.data.ragged import Ragged
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, is_boxed
from shmreplay.data.values import Array
from shmreplay.reverb import forms, leaves


class StoredItem(NamedTuple):
    """An item's leaves, as they were stored."""

    columns: list[Array]
    form: int

    def whole(self) -> list[Array]:
        if self.form == forms.ONE_STEP:
            return [column[None] for column in self.columns]
        return self.columns

    def steps(self) -> list[list[Array]]:
        if self.form in (forms.UNTIMED, forms.ONE_STEP):
            return [self.columns]
        if self.form == forms.MIXED or len(set(map(len, self.columns))) > 1:
            raise ValueError(
                f"an item whose columns differ in length, with shapes "
                f"{[column.shape for column in self.columns]}, cannot be split into steps; use "
                "emit_timesteps=False or a TrajectoryDataset"
            )
        length = len(self.columns[0])
        return [[column[row, ...] for column in self.columns] for row in range(length)]


def has_steps(attachment: Attachment) -> bool:
    """Says whether the table itself gives every item a time axis."""
    items = attachment.config.items
    return items is not None and items.kind != "transitions"


def item_schema(attachment: Attachment) -> Schema | None:
    """Returns the schema of a sampled item, or None if the table has no signature yet."""
    return attachment.format.output if attachment.schema and attachment.format else None


def read_items(attachment: Attachment, pinned: _core.Pinned) -> list[StoredItem]:
    batch = forms.read_pinned(attachment, pinned, unpickle=True)
    item_forms = [forms.STEPS] * len(pinned) if has_steps(attachment) else pinned.forms().tolist()
    items = []
    row = 0
    for place, form in enumerate(item_forms):
        if place in batch.described:
            item = batch.described[place]
            items.append(StoredItem([leaves.as_value(leaf) for leaf in item.leaves], item.form))
        else:
            items.append(StoredItem([_row(leaf, row) for leaf in batch.fitting_leaves], form))
            row += 1
    return items


def gather_alike(
    attachment: Attachment, pinned: _core.Pinned, specs: list[Spec]
) -> list[Array] | None:
    """Reads the items as one batch, if they are numbers, agree in size and fit these specs."""
    schema = item_schema(attachment)
    if not schema or len(schema.specs) != len(specs) or not forms.all_fit(pinned):
        return None
    if any(is_boxed(spec.dtype) for spec in schema.specs):
        return None
    assert attachment.format
    columns = attachment.format.gather(attachment.core, pinned, None, True)
    for place, (column, spec) in enumerate(zip(columns, specs, strict=True)):
        if isinstance(column, Ragged):
            rows = list(column)
            if isinstance(rows[0], Ragged) or len({row.shape for row in rows}) > 1:
                return None
            columns[place] = leaves.stack_alike(rows)
        if not leaves.fits(columns[place].dtype, columns[place].shape[1:], spec):
            return None
    return columns


def _row(leaf: Any, row: int) -> Array:
    value = leaf[row] if isinstance(leaf, Ragged) else leaf[row, ...]
    if isinstance(value, Ragged):  # the steps of a window or an episode, which vary in size
        return leaves.stack([_row(value, step) for step in range(len(value))], "a leaf's steps")
    return leaves.as_value(value)
