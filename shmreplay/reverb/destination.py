"""How the flat leaves that Reverb's writers gather become an item of one table."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.data import described
from shmreplay.data.blobs import Sections
from shmreplay.data.formats import Format
from shmreplay.data.row_format import NO_LEAVES
from shmreplay.data.spec import Spec
from shmreplay.data.values import as_array, object_array
from shmreplay.errors import SignatureError
from shmreplay.handle.table_handle import TableHandle
from shmreplay.reverb import forms, leaves
from shmreplay.reverb.leaves import Value


class Item(NamedTuple):
    """An item that is checked and encoded, so that only its table's state can keep it out."""

    destination: Destination
    packer: _core.RowPacker
    values: list[Value]
    blobs: list[Sections] | None
    priority: float
    form: int
    episodes: Sequence[_core.EpisodeToken]

    def insert(self, timeout: float | None) -> None:
        to, packer, values, blobs, priority, form, episodes = self
        to.core.insert_any(to.random, packer, values, blobs, priority, timeout, form, episodes)

    def insert_once(self, keys: list[int], timeout: float) -> None:
        """Inserts the item and appends its key to `keys`, unless a key is there already."""
        if keys:
            return
        to, packer, values, blobs, priority, form, episodes = self
        arguments = (to.random, packer, values, blobs, priority, timeout, form, episodes)
        # One call into C does both, so that Ctrl-C cannot come between them.
        keys.extend(itertools.starmap(to.core.insert_any, [arguments]))

    def size(self) -> int:
        parts = [*self.values, *(self.blobs[0] if self.blobs else ())]
        return sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)


class Episode:
    """One episode of one writer. Each table knows it by a token of its own."""

    __slots__ = ("_tokens",)

    def __init__(self) -> None:
        self._tokens: dict[Destination, _core.EpisodeToken] = {}

    def token(self, destination: Destination) -> _core.EpisodeToken:
        if destination not in self._tokens:
            self._tokens[destination] = _core.EpisodeToken()
        return self._tokens[destination]


class Destination:
    """Makes the items of one table from the leaves that a writer has gathered."""

    def __init__(self, handle: TableHandle) -> None:
        self.handle = handle
        self.attachment = handle._attached()
        self.core = self.attachment.core
        self.name = self.attachment.config.name
        if items := self.attachment.config.items:
            raise ValueError(
                f"table {self.name!r} holds {items.kind}, so it takes steps through "
                "handle.stream(), not from Reverb's writers"
            )
        self.random = handle._random
        self._fixed_kinds: list[tuple[Any, Any]] | None = None
        self._fixed_packer = NO_LEAVES.packer

    def make_item(
        self,
        structure: _core.Structure,
        values: list[Value],
        form: int,
        priority: Any,
        episodes: Sequence[Episode],
        validate: bool,
    ) -> Item:
        """Encodes an item. Without `validate`, one that does not fit becomes a foreign item."""
        if type(priority) is not float:
            priority = as_priority(priority)
        self.core.check_priorities(priority, 1)
        tokens = [episode.token(self) for episode in episodes]
        if [(value.dtype, value.shape) for value in values] == self._fixed_kinds:
            fields = (self, self._fixed_packer, values, None, priority, form, tokens)
            return tuple.__new__(Item, fields)  # the usual case, without Item's Python constructor
        item_format = self._format(structure, values, priority)
        fault = self.misfit(values)
        if self.attachment.schema is None:
            blob = described.encode(structure.unflatten(values))
        elif fault is None:
            return Item(self, *_encode(item_format, values), priority, form, tokens)
        elif validate:
            raise SignatureError(fault)
        else:
            blob, form = forms.encode_foreign(structure.unflatten(values), form)
        return Item(self, NO_LEAVES.packer, [], [blob], priority, form, tokens)

    def _format(self, structure: _core.Structure, values: list[Value], priority: float) -> Format:
        item_format = self.attachment.format or self.attachment.infer_signature(
            structure.unflatten(values), (), priority, None
        )
        if self._fixed_kinds is None and item_format.row.fixed and not item_format.row.variable:
            self._fixed_packer = item_format.row.list_packer(item_format.row.fixed)
            self._fixed_kinds = [(spec.dtype, spec.shape) for spec in item_format.row.schema.specs]
        return item_format

    def misfit(self, values: list[Value], steps: int | None = None) -> str | None:
        """Says why Reverb would refuse these leaves. With `steps`, a spec may have that axis."""
        schema = self.attachment.schema
        if schema is None:
            return None
        if len(values) != len(schema.specs):
            return (
                f"the item has {len(values)} leaves, and the signature of table {self.name!r} has "
                f"{len(schema.specs)}: {schema.signature}"
            )
        for value, spec, name in zip(values, schema.specs, schema.names, strict=True):
            shapes = [value.shape] if steps is None else [value.shape, (steps, *value.shape)]
            if not any(leaves.fits(value.dtype, shape, spec) for shape in shapes):
                return (
                    f"{name} is {leaves.describe((value.dtype, value.shape))}, and the signature "
                    f"of table {self.name!r} has {spec}; Reverb's calls match leaves by position "
                    "(dict keys sorted), and never cast"
                )
        return None

    def make_item_of_steps(
        self,
        structure: _core.Structure,
        steps: Sequence[list[Value]],
        priority: Any,
        episodes: Sequence[Episode],
    ) -> Item:
        """Encodes whole steps as an item. The signature may describe a step, or the item."""
        if len(steps) == 1:
            try:
                return self.make_item(structure, steps[0], forms.ONE_STEP, priority, episodes, True)
            except SignatureError:
                if not self.misfit(steps[0]):
                    raise
        if fault := self.misfit(steps[0], len(steps)):
            raise SignatureError(fault)
        columns = [
            leaves.stack(column, f"leaf {number} of the steps")
            for number, column in enumerate(zip(*steps, strict=True))
        ]
        return self.make_item(structure, columns, forms.STEPS, priority, episodes, False)


def _encode(
    item_format: Format, values: list[Value]
) -> tuple[_core.RowPacker, list[Value], list[Sections] | None]:
    row = item_format.row
    variable = [_unbox(values[leaf], row.schema.specs[leaf]) for leaf in row.variable]
    blobs = [row.codec.encode(variable)] if variable else None
    return row.list_packer(row.fixed), [values[leaf] for leaf in row.fixed], blobs


def _unbox(value: Value, spec: Spec) -> Any:
    """Gives a value the type that its spec declares. Writers hold strings as arrays of bytes."""
    if spec.dtype.kind == "U":
        try:
            value = object_array([text.decode() for text in value.flat]).reshape(value.shape)
        except UnicodeDecodeError as error:
            raise SignatureError(f"a leaf declared as {spec} holds no text: {error}") from None
    return value[()] if value.dtype.hasobject else value


def as_priority(priority: Any) -> float:
    if isinstance(priority, float | int | np.floating):
        return float(priority)
    array = as_array(priority)
    if array.size != 1 or not np.can_cast(array.dtype, np.float64):
        raise TypeError(f"a priority is one real number, not {priority!r}")
    return float(array.item())
