"""How the leaves of a schema lie in a row and, if their size varies, in the row's blob."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from shmreplay import _core
from shmreplay.data.blobs import BlobCodec, Joined, Sections
from shmreplay.data.compression import load_libjpeg
from shmreplay.data.leaf_roles import find_roles
from shmreplay.data.nests import Nest
from shmreplay.data.ragged import Ragged
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, fixed_bytes, is_fixed
from shmreplay.data.values import Array, Lead, check_size, object_array, split_rows
from shmreplay.engine.config import PLAIN_LEAVES, LeafOptions
from shmreplay.errors import SignatureError

_CACHE_LINE = 64
_LONG_ROW = 1024


class Payload(NamedTuple):
    """Values in the form that the core's writes take, in the order of their arguments."""

    packer: _core.RowPacker
    values: Nest
    lead: Lead
    blobs: list[Sections] | None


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
        self._list_packers: dict[tuple[int, ...], _core.RowPacker] = {}
        self.packer = (
            self.list_packer(self.fixed) if self.variable else self.packer_as(schema.numbers)
        )
        """Of the whole nest if every leaf is fixed; otherwise of a list of the fixed leaves."""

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

    def packer_as(self, numbers: Nest, leaves: tuple[int, ...] | None = None) -> _core.RowPacker:
        """Of some fixed leaves, in a nest of their places. Writing needs the schema's own nest."""
        leaves = self.fixed if leaves is None else leaves
        return _make_packer(self.schema, leaves, self.offsets, numbers)

    def list_packer(self, leaves: tuple[int, ...]) -> _core.RowPacker:
        """Of a list of these fixed leaves."""
        if leaves not in self._list_packers:
            numbers = list(range(len(leaves)))
            self._list_packers[leaves] = _make_packer(self.schema, leaves, self.offsets, numbers)
        return self._list_packers[leaves]

    def payload(self, nest: Nest, lead: Lead = ()) -> Payload:
        """Encodes the variable leaves. The core checks the fixed ones as it reads them."""
        if not self.variable:
            return Payload(self.packer, nest, lead, None)
        values = self.schema.flatten(nest)
        columns = []
        for leaf in self.variable if lead else ():
            column, lead = split_rows(values[leaf], lead, self.schema.names[leaf])
            columns.append(column)
        try:
            if lead:
                blobs = self.codec.encode_rows(columns)
            else:
                blobs = [self.codec.encode([values[leaf] for leaf in self.variable])]
        except SignatureError as error:
            self.schema.explain(error)
            raise
        return Payload(self.packer, [values[leaf] for leaf in self.fixed], lead, blobs)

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
        if not self.variable or out is not None:
            found: list[Any] = table.gather(self.list_packer(leaves), rows, out)
            return found
        fixed = tuple(leaf for leaf in leaves if leaf in self.offsets)
        arrays = iter(table.gather(self.list_packer(fixed), rows, None) if fixed else ())
        wanted, specs = set(leaves), self.schema.specs
        places = {leaf: place for place, leaf in enumerate(self.variable) if leaf in wanted}
        found = self.codec.gather(table, rows, list(places.values())) if places else []
        joined = dict(zip(places, found, strict=True))
        return [
            _as_batch(joined[leaf], specs[leaf], rows.shape, unpickle)
            if leaf in joined
            else next(arrays)
            for leaf in leaves
        ]


def _as_batch(joined: Joined, spec: Spec, lead: tuple[int, ...], unpickle: bool) -> Any:
    if None not in spec.shape:
        return joined.elements(spec.dtype.kind, unpickle).reshape(*lead, *spec.shape)
    return stack(joined.rows(spec.dtype.kind, unpickle), spec, lead)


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


def _make_packer(
    schema: Schema, leaves: tuple[int, ...], offsets: dict[int, int], numbers: Nest
) -> _core.RowPacker:
    # The functions refer to the schema alone: the collector cannot see a cycle through the core.
    places = [
        (schema.specs[leaf].dtype, schema.specs[leaf].shape, offsets[leaf]) for leaf in leaves
    ]
    return _core.RowPacker(
        numbers,
        places,
        schema.flatten,
        lambda place, value, lead: schema.coerce(leaves[place], value, lead),
    )


NO_LEAVES = RowFormat(Schema([]))
"""For rows that are all blob, and for writes that carry no values."""
