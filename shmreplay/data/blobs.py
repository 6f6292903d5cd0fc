"""How leaves of variable size are written into one blob of the arena, and read back.

A blob is a run of sections, each of which starts at a multiple of 16 bytes. The first holds, as
int64, the size of every varying dimension of every leaf. Then comes each leaf: numbers as one
section, in C order; text, bytes and objects as the int64 length of each element, and then all the
elements. The core writes and reads them a batch at a time; here, other values become arrays.
"""

from __future__ import annotations

import itertools
import math
import pickle
from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.common.forks import delaying_forks
from shmreplay.data.ragged import Ragged, concatenate
from shmreplay.data.schema import Schema
from shmreplay.data.spec import MOST_ITEM_BYTES, Spec, is_boxed
from shmreplay.data.values import Array, Lead, check_size, coerce, object_array, split_rows
from shmreplay.errors import SignatureError

Sections = list[Any]
"""Bytes and C-contiguous arrays, which the core copies into a blob."""


class Joined(NamedTuple):
    """One leaf of many rows, end to end, which is also how a checkpoint holds it."""

    values: Array
    """With one axis. For text, bytes and objects, the bytes of all the elements."""
    shapes: Array
    """Of each row's value."""
    lengths: Array | None
    """For text, bytes and objects, those of the elements."""

    @classmethod
    def of_bytes(cls, parts: list[Any], spec: Spec) -> Joined:
        """From bytes or arrays of uint8, for a leaf that is bytes or has one axis of uint8."""
        values = np.frombuffer(b"".join(parts), np.uint8)
        lengths = np.fromiter(map(len, parts), np.int64, len(parts))
        if spec.shape:
            return cls(values, lengths[:, None], None)
        return cls(values, np.empty((len(parts), 0), np.int64), lengths)

    def elements(self, kind: str, unpickle: bool = True) -> Array:
        """Decodes text, bytes or objects, by the kind of their dtype, into a flat object array."""
        assert self.lengths is not None
        loads = pickle.loads if unpickle else None
        return _core.split_elements(self.values, self.lengths, kind, loads)

    def rows(self, kind: str, unpickle: bool = True) -> list[Any]:
        """Returns each row's value. Arrays of numbers are views of `values`."""
        flat = self.values if self.lengths is None else self.elements(kind, unpickle)
        return _core.split_array(flat, self.shapes) if self.shapes.shape[1] else flat.tolist()


class BlobCodec:
    """Encodes and decodes the blobs of some leaves. A `prefix` is a section before all others."""

    def __init__(self, specs: list[Spec], names: list[str], prefix: bytes = b"") -> None:
        self._specs, self._names = specs, names
        leaves = [(s.dtype.kind if is_boxed(s.dtype) else s.dtype, s.shape) for s in specs]
        self.packer = _core.BlobPacker(leaves, prefix, MOST_ITEM_BYTES, check_size)
        counts = [2 if is_boxed(spec.dtype) else 1 for spec in specs]
        self.first_sections = list(itertools.accumulate(counts, initial=2 if prefix else 1))[:-1]
        """The number of each leaf's first section."""

    def encode(self, values: list[Any]) -> Sections:
        """Checks one value for each leaf, and returns the sections of their blob."""
        sections: Sections = self.packer.pack(values, self.convert)
        return sections

    def encode_rows(self, columns: list[list[Any]]) -> list[Sections]:
        """Does so for many rows, given a list of values for each leaf."""
        return self.packer.pack_rows(columns, self.convert)

    def convert(self, leaf: int, value: Any) -> Any:
        """Puts a value that the core does not take into a form that it does."""
        spec, name = self._specs[leaf], self._names[leaf]
        if spec.dtype.kind == "O" and not spec.shape:
            return _pickled(value, name)
        array = coerce(value, spec, name)
        if spec.dtype.kind not in "SO":
            return array
        elements = [bytes(e) if spec.dtype.kind == "S" else _pickled(e, name) for e in array.flat]
        return object_array(elements).reshape(array.shape)

    def join(self, blobs: list[Array | None]) -> list[Joined]:
        """Copies each leaf out of the blobs. A row with no blob has blanks.

        Raises ValueError if a blob is too short for its sizes.
        """
        return list(map(Joined._make, self.packer.join(blobs, range(len(self._specs)))))


class VaryingLeaves:
    """What a `RowPacker` needs for some leaves of a schema, which lie in these places of a blob.

    The core calls the methods. Each takes a leaf by its number among the given ones.
    """

    def __init__(
        self, schema: Schema, codec: BlobCodec, leaves: list[int], places: list[int], unpickle: bool
    ) -> None:
        self._schema, self._codec, self._leaves, self._unpickle = schema, codec, leaves, unpickle
        self.packer = codec.packer
        self.wanted = list(dict.fromkeys(places))
        self._reads = [
            (self.wanted.index(place), schema.specs[leaf])
            for leaf, place in zip(leaves, places, strict=True)
        ]

    def convert(self, number: int, value: Any) -> Any:
        try:
            return self._codec.convert(number, value)
        except SignatureError as error:
            self._schema.explain(error)
            raise

    def split(self, number: int, value: Any, lead: Lead) -> tuple[list[Any], Lead]:
        return split_rows(value, lead, self._schema.names[self._leaves[number]])

    def finish(self, wanted: list[Any], lead: tuple[int, ...]) -> list[Any]:
        """Makes each leaf's batch, given the fields of a `Joined` for each wanted place."""
        batches = []
        for number, spec in self._reads:
            joined, kind = tuple.__new__(Joined, wanted[number]), spec.dtype.kind
            if None in spec.shape:
                batches.append(stack(joined.rows(kind, self._unpickle), spec, lead))
            else:
                batches.append(joined.elements(kind, self._unpickle).reshape(lead + spec.shape))
        return batches

    def join(self, tables: list[list[Any]]) -> list[Any]:
        """Joins what `finish` has made for each of several tables."""
        return [concatenate(parts) for parts in zip(*tables, strict=True)]


def stack(values: list[Any], spec: Spec, lead: tuple[int, ...]) -> Any:
    """The batch of a variable leaf: an object array if its shape is fixed, and otherwise Ragged."""
    if None not in spec.shape:
        elements = [element for value in values for element in value.flat] if spec.shape else values
        return object_array(elements).reshape(*lead, *spec.shape)
    if len(lead) == 1:
        return Ragged(values, spec)
    size = math.prod(lead[1:])
    parts = [stack(values[row * size : (row + 1) * size], spec, lead[1:]) for row in range(lead[0])]
    return Ragged(parts, Spec((*lead[1:], *spec.shape), spec.dtype))


def _pickled(element: Any, name: str) -> bytes:
    with delaying_forks():
        import cloudpickle

    try:
        pickled: bytes = cloudpickle.dumps(element)
    except Exception as error:  # a __reduce__ can raise anything
        raise SignatureError(f"{name} cannot be pickled: {error}") from error
    return pickled
