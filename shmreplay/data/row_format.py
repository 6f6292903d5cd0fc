"""How the leaves of a schema lie in a row and, if their size varies, in the row's blob."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

from shmreplay import _core
from shmreplay.data import nests
from shmreplay.data.blobs import BlobCodec, VaryingLeaves
from shmreplay.data.compression import load_libjpeg
from shmreplay.data.leaf_roles import find_roles
from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, fixed_bytes, is_fixed
from shmreplay.data.values import Array, Lead, check_size
from shmreplay.engine.config import PLAIN_LEAVES, LeafOptions

_CACHE_LINE = 64
_LONG_ROW = 1024


class Payload(NamedTuple):
    """Values in the form that the core's writes take, in the order of their arguments."""

    packer: _core.RowPacker
    values: Nest
    lead: Lead
    blobs: Sequence[Sequence[Any]] | None


class RowFormat:
    def __init__(self, schema: Schema, options: LeafOptions = PLAIN_LEAVES) -> None:
        self.schema = schema
        self.roles = find_roles(schema, options)
        self.leaves = tuple(range(len(schema.specs)))
        self.fixed = tuple(leaf for leaf in self.leaves if is_fixed(schema.specs[leaf]))
        self.variable = tuple(leaf for leaf in self.leaves if not is_fixed(schema.specs[leaf]))
        self.compresses = bool(options.compress)
        """Whether blobs are stored as `compression` describes."""
        compressed, mutable = set(self.roles.compressed), set(self.roles.mutable)
        self.packed = tuple(leaf for leaf in self.fixed if leaf in compressed)
        """The fixed leaves that are compressed, and so lie in the blob."""
        self.packed_sizes = [fixed_bytes(schema.specs[leaf]) for leaf in self.packed]
        frames = self.roles.frames
        self.jpeg_formats = [
            frames[leaf].format if leaf in frames else None for leaf in self.packed
        ]
        if frames:
            load_libjpeg()
            schema.frames = dict(frames)
        self.in_row = tuple(leaf for leaf in self.fixed if leaf not in compressed)
        self.viewable = tuple(leaf for leaf in self.in_row if leaf not in mutable)
        """The leaves whose bytes in a row never change while it is pinned."""
        self.copied = tuple(leaf for leaf in self.fixed if leaf in compressed or leaf in mutable)
        """The other fixed leaves, of which `borrow` and `reserve` give copies."""
        self.has_blobs = bool(self.variable or self.packed)
        self.offsets, self.row_bytes = _arrange(
            {leaf: schema.specs[leaf] for leaf in self.in_row}, last=mutable
        )
        self.mutable_bytes = max(
            (self.row_bytes - self.offsets[leaf] for leaf in mutable), default=0
        )
        self.offsets |= {leaf: _core.PACKED + number for number, leaf in enumerate(self.packed)}
        check_size(self.row_bytes + sum(self.packed_sizes), "the signature")
        if self.mutable_bytes > _core.MOST_MUTABLE_BYTES:
            raise ValueError(
                f"the mutable leaves take {self.mutable_bytes:,} bytes a step, and the limit is "
                f"{_core.MOST_MUTABLE_BYTES:,}; take some out of mutable"
            )
        self._lists_fields = not isinstance(options.compress, bool)
        self.codec = BlobCodec(
            [schema.specs[leaf] for leaf in self.variable],
            [schema.names[leaf] for leaf in self.variable],
        )
        self._list_packers: dict[tuple[tuple[int, ...], bool], _core.RowPacker] = {}
        self.packer = self.packer_as(schema.numbers, self.leaves)
        """Of the whole nest."""

    def to_core(self, chunk_bits: int, side_by_side: bool) -> _core.RowShape:
        """Describes these rows to the core."""
        version = None
        if self.roles.version is not None:
            dtype = self.schema.specs[self.roles.version].dtype
            version = (self.offsets[self.roles.version], dtype.itemsize, dtype.kind == "i")
        listed_sections = 0
        for leaf, section in zip(self.variable, self.codec.first_sections, strict=True):
            if self._lists_fields and leaf in self.roles.compressed:
                listed_sections |= 1 << min(section, 63)
        shape = _core.RowShape(
            self.row_bytes,
            chunk_bits,
            version,
            len(self.packed),
            listed_sections,
            self.mutable_bytes,
            side_by_side,
        )
        if self.roles.frames:
            _core.set_jpeg_formats(shape, list(self.jpeg_formats))
        return shape

    def packer_as(
        self, numbers: Nest, leaves: tuple[int, ...] | None = None, unpickle: bool = True
    ) -> _core.RowPacker:
        """Of some leaves, in a nest of their places. Writing needs the schema's own nest.

        By default they are the fixed ones. Without `unpickle`, objects are read as bytes.
        """
        # The functions must not refer to self: the collector cannot see a cycle through the core.
        schema, given = self.schema, self.fixed if leaves is None else leaves
        fixed = [leaf for leaf in given if leaf in self.offsets]
        specs = [(schema.specs[n].dtype, schema.specs[n].shape, self.offsets[n]) for n in fixed]

        def coerce(place: int, value: Any, lead: Lead) -> Array:
            return schema.coerce(fixed[place], value, lead)

        if len(fixed) == len(given):
            return _core.RowPacker(numbers, specs, schema.flatten, coerce)
        # The core numbers the fixed leaves first.
        order = sorted(range(len(given)), key=lambda place: given[place] not in self.offsets)
        renumbered = {place: number for number, place in enumerate(order)}

        def flatten(nest: Nest) -> list[Any]:
            values = schema.flatten(nest)
            return [values[place] for place in order]

        others = [given[place] for place in order[len(fixed) :]]
        places = [bisect.bisect_left(self.variable, leaf) for leaf in others]
        varying = VaryingLeaves(schema, self.codec, others, places, unpickle)
        numbers = nests.transform(numbers, lambda _, place: renumbered[place])
        return _core.RowPacker(numbers, specs, flatten, coerce, None, varying)

    def list_packer(self, leaves: tuple[int, ...], unpickle: bool = True) -> _core.RowPacker:
        """Of a list of these leaves."""
        packer = self._list_packers.get((leaves, unpickle))
        if packer is None:
            packer = self.packer_as(list(range(len(leaves))), leaves, unpickle)
            self._list_packers[leaves, unpickle] = packer
        return packer

    def payload(self, nest: Nest, lead: Lead = ()) -> Payload:
        """Encodes the variable leaves now, as a write with `packer` would. It checks no others."""
        if not self.variable:
            return Payload(self.packer, nest, lead, None)
        return Payload(self.list_packer(self.fixed), *self.packer.split(nest, lead))

    def gather(
        self,
        table: _core.Engine,
        rows: Array,
        leaves: tuple[int, ...],
        out: list[Array] | None = None,
        *,
        unpickle: bool = True,
    ) -> list[Any]:
        """Copies these leaves of pinned rows. Each has the rows' shape in front of its own."""
        found: list[Any] = table.gather(self.list_packer(leaves, unpickle), rows, out)
        return found


def _arrange(specs: dict[int, Spec], last: set[int]) -> tuple[dict[int, int], int]:
    """Each leaf's offset, and the size of a row. Long leaves start on a cache line."""

    def alignment(leaf: int) -> int:
        long = fixed_bytes(specs[leaf]) >= _LONG_ROW
        return _CACHE_LINE if long else specs[leaf].dtype.alignment

    offsets = {}
    end = 0
    for leaf in sorted(specs, key=lambda leaf: (leaf in last, -alignment(leaf))):
        offsets[leaf] = end + -end % alignment(leaf)
        end = offsets[leaf] + fixed_bytes(specs[leaf])
    return offsets, end + -end % max(map(alignment, specs), default=1)


NO_LEAVES = RowFormat(Schema([]))
"""For rows that are all blob, and for writes that carry no values."""
