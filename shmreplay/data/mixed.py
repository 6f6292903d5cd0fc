"""Reading a batch in which some items describe themselves.

In a table with no signature, every item does. In one with a signature, a *foreign* item does:
Reverb's writers may store an item that does not fit. Its blob holds the pair (its form, the item).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.data import described
from shmreplay.data.attachment import Attachment
from shmreplay.data.blobs import Pieces
from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema
from shmreplay.data.values import Array

_FOREIGN = int(_core.Form.foreign)  # NumPy compares with a plain int much faster


class DescribedItem(NamedTuple):
    """An item that was read from its own description. Its arrays are views of the blob."""

    item: Nest
    leaves: list[Any]
    form: int
    """Which leaves have a time axis in Reverb's calls. It is never `foreign`."""


class MixedBatch(NamedTuple):
    """The items of a batch, in two groups. A place is an item's position in the batch."""

    fitting_places: Array
    fitting_leaves: list[Any]
    """The leaves of the format's `output`, each with a row for each of `fitting_places`."""
    described: dict[int, DescribedItem]
    """The other items, by place."""


def describes_itself(schema: Schema | None, forms: Any) -> Any:
    """Says which items of these forms describe themselves, in a table with this schema."""
    return (forms == _FOREIGN) | (schema is None)


def encode_foreign(item: Nest, form: int) -> Pieces:
    """Makes the blob of an item that does not fit its table's signature."""
    return described.encode((np.uint8(form), item))


def decode_item(blob: Array, form: int) -> DescribedItem:
    """Reads an item that describes itself, given the form that the table keeps for it."""
    schema, leaves = described.decode_flat(blob)
    item = schema.unflatten(leaves)
    if form != _FOREIGN:
        return DescribedItem(item, leaves, form)
    own_form, item = item
    return DescribedItem(item, leaves[1:], int(own_form))


def read_pinned(attachment: Attachment, pinned: _core.Pinned, *, unpickle: bool) -> MixedBatch:
    """Copies pinned items of a live table, whether or not they fit its signature."""
    core, item_format = attachment.core, attachment.format
    if item_format is None:  # nothing has been inserted yet
        return MixedBatch(np.arange(0), [], {})
    forms = pinned.forms()
    if attachment.schema is not None and _FOREIGN not in forms.tobytes():
        leaves = item_format.gather(core, pinned, None, unpickle)
        return MixedBatch(np.arange(len(forms)), leaves, {})
    alone = describes_itself(attachment.schema, forms)
    places = np.flatnonzero(alone)
    fitting_places = np.flatnonzero(~alone)
    rows = pinned.rows()  # only a table whose items are single rows gets this far
    items = map(decode_item, core.copy_blobs(rows[places]), forms[places].tolist())
    leaves = []
    if len(fitting_places):
        row = item_format.row
        leaves = row.gather(core, rows[fitting_places], row.leaves, unpickle=unpickle)
    return MixedBatch(fitting_places, leaves, dict(zip(places.tolist(), items, strict=True)))
