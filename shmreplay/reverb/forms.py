"""The forms of Reverb's items: which leaves have a time axis, and whether they fit the signature.

Reverb's writers may store a *foreign* item, which does not fit. It describes itself, as every item
does in a table with no signature, and its blob holds the pair (its form, the item). The other
layers know only that mark, and the handle's calls refuse to read such an item.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.data import described
from shmreplay.data.attachment import Attachment
from shmreplay.data.blobs import Sections
from shmreplay.data.nests import Nest
from shmreplay.data.values import Array

# Checkpoints hold these numbers.
UNTIMED = 0
"""No leaf has a time axis: the item came from the handle, or from squeezed columns."""
ONE_STEP = 1
"""Stored as UNTIMED is, and shown with a time axis of 1."""
STEPS = 3
"""The first axis of every leaf is time."""
MIXED = 4
"""Only some leaves have a time axis."""


class DescribedItem(NamedTuple):
    """An item that was read from its own description. Its arrays are views of the blob."""

    item: Nest
    leaves: list[Any]
    form: int


class MixedBatch(NamedTuple):
    """The items of a batch, in two groups. A place is an item's position in the batch."""

    fitting_places: Array
    fitting_leaves: list[Any]
    """The leaves of the format's `output`, each with a row for each of `fitting_places`."""
    described: dict[int, DescribedItem]
    """The other items, by place."""


def encode_foreign(item: Nest, form: int) -> tuple[Sections, int]:
    """Returns the blob and the stored form of an item that does not fit its table's signature."""
    return described.encode((np.uint8(form), item)), _core.FOREIGN


def decode_item(blob: Array, stored_form: int) -> DescribedItem:
    schema, leaves = described.decode_flat(blob)
    if stored_form != _core.FOREIGN:
        return DescribedItem(schema.unflatten(leaves), leaves, stored_form)
    form, item = schema.unflatten(leaves)
    return DescribedItem(item, leaves[1:], int(form))


def all_fit(pinned: _core.Pinned) -> bool:
    return _core.FOREIGN not in pinned.forms().tobytes()


def read_pinned(attachment: Attachment, pinned: _core.Pinned, *, unpickle: bool) -> MixedBatch:
    """Copies pinned items of a live table, whether or not they fit its signature."""
    core, item_format = attachment.core, attachment.format
    assert item_format
    if attachment.schema is not None and all_fit(pinned):
        leaves = item_format.gather(core, pinned, None, unpickle)
        return MixedBatch(np.arange(len(pinned)), leaves, {})
    forms, rows = pinned.forms(), pinned.rows()  # only items that are single rows get this far
    alone = (forms == _core.FOREIGN) | (attachment.schema is None)
    items = map(decode_item, core.copy_blobs(rows[alone]), forms[alone].tolist())
    row = item_format.row
    leaves = [] if alone.all() else row.gather(core, rows[~alone], row.leaves, unpickle=unpickle)
    places = np.flatnonzero(alone).tolist()
    return MixedBatch(np.flatnonzero(~alone), leaves, dict(zip(places, items, strict=True)))
