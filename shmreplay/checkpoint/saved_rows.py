"""The rows of a saved table: all of them in portions, for a load, or just some, for a batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.checkpoint import columns, compressed
from shmreplay.checkpoint.arrays import damaged
from shmreplay.checkpoint.columns import as_text, leaf_name
from shmreplay.checkpoint.parts import Group, OpenList
from shmreplay.common.forks import lazy
from shmreplay.data.blobs import stack
from shmreplay.data.compression import decode_stored
from shmreplay.data.described import describe
from shmreplay.data.row_format import RowFormat
from shmreplay.data.spec import Spec, fixed_bytes, is_fixed
from shmreplay.data.values import Array, blank
from shmreplay.engine.config import TableConfig
from shmreplay.errors import CheckpointError

if TYPE_CHECKING:
    from shmreplay.checkpoint.saved_table import SavedTable

_NO_BYTES = np.empty(0, np.uint8)
_ROWS_MEASURED = 64
_DECODED_AT_ONCE = 32 << 20


class Portion(NamedTuple):
    """Some rows of a saved table."""

    rows: Any
    """Their numbers, which in `portions` are a range."""
    leaves: dict[int, Any]
    """By number: an array for a fixed leaf; otherwise a list, with text and objects as bytes."""
    described: list[Array] | None
    """For each row, the bytes of an item that describes itself, or none."""
    stored: compressed.Stored | None = None
    """If this is given, `leaves` and `described` may lack what it holds."""


class SavedRows:
    """Reads the rows of a table's entry in the manifest."""

    def __init__(
        self, table: SavedTable, entry: dict[str, Any], row: RowFormat, open_list: OpenList
    ) -> None:
        self._table = table
        self.row = self._stored = row
        if len(entry["leaves"]) != len(row.leaves):
            raise ValueError(f"it lists {len(entry['leaves'])} leaves, not {len(row.leaves)}")
        self._compresses = bool(table.config.compress)
        self._plain = row.in_row if self._compresses else row.leaves
        self._specs = specs = {leaf_name(leaf): row.schema.specs[leaf] for leaf in self._plain}
        names = [name for group in entry["groups"] for name in group["columns"]]
        if self._compresses:
            specs |= compressed.BLOB_COLUMNS
        elif "described" in names:
            specs["described"] = columns.DESCRIBED
        if sorted(names) != sorted(specs):
            raise ValueError(f"a table has the columns {names}, not {list(specs)}")
        self.groups = [
            Group(table.path, group, specs, table.rows, open_list) for group in entry["groups"]
        ]
        self._parts = [part for group in self.groups for part in group.parts]
        self._dictionaries = compressed.Dictionaries(self._parts)
        self.can_describe_items = self._compresses or "described" in specs
        self._fixed_bytes = sum(fixed_bytes(row.schema.specs[leaf]) for leaf in row.in_row)

    @lazy
    def _varying_sizes(self) -> Any:
        return sum(group.varying_sizes() for group in self.groups)

    def bytes_in(self, rows: range) -> int:
        """Returns the size of these rows, as they are stored."""
        sizes = self._varying_sizes
        varying = int(sizes[rows.start : rows.stop].sum()) if np.ndim(sizes) else 0
        return varying + len(rows) * self._fixed_bytes

    def varying_bytes(self) -> int:
        """Returns the size of the variable leaves; if they are compressed, roughly."""
        count = self._table.rows
        if not (self._stored.variable and count):
            return 0
        if not self._compresses:
            return int(self._varying_sizes.sum())
        rows = np.unique(np.linspace(0, count - 1, _ROWS_MEASURED, dtype=np.int64))
        average = sum(map(compressed.raw_size, self._read(["blob"], rows)["blob"])) // len(rows)
        return count * max(0, average - sum(self._stored.packed_sizes))

    @lazy
    def is_described(self) -> Array:
        """Says of each row whether its item describes itself."""
        table = self._table
        if table.config.items or not table.schema:
            return np.broadcast_to(not table.schema, table.rows)
        return np.asarray(table.field("form") == _core.FOREIGN)

    def is_stored_as(self, row: RowFormat, config: TableConfig) -> bool:
        """Says whether a table with such rows would store these as they are saved."""
        own, other = (
            [(r.schema.paths[leaf], leaf in r.roles.frames) for leaf in r.roles.compressed]
            for r in (self._stored, row)
        )
        return own == other and self._compresses == bool(config.compress)

    def _read(self, names: Iterable[str], rows: Array | range) -> dict[str, Any]:
        return {n: values for group in self.groups for n, values in group.take(names, rows).items()}

    def _path_of(self, name: str, row: int) -> str:
        return next(group.path_of(name, row) for group in self.groups if name in group.specs)

    def _ranges_to_read(self) -> Iterator[range]:
        count, limit = self._table.rows, columns.bytes_at_once(len(self._specs))
        if np.ndim(self._varying_sizes):
            least = max(self._fixed_bytes, limit // columns.BLOBS_AT_ONCE)
            return columns.cut(self._varying_sizes + least, limit)
        step = -(-limit // max(1, self._fixed_bytes))
        return (range(begin, min(count, begin + step)) for begin in range(0, count, step))

    def portions(self, *, keep_stored: bool = False) -> Iterator[Portion]:
        """Yields every row, in portions. Checksums are compared only after the last.

        With `keep_stored`, compressed data comes as it is stored. The caller must then check that
        the packed leaves decode.
        """
        for rows in self._ranges_to_read():
            values = self._read(self._specs, rows)
            leaves = {leaf: values[leaf_name(leaf)] for leaf in self._plain}
            if not self._compresses:
                yield self._checked(Portion(rows, leaves, values.get("described")))
                continue
            # The core cannot tell whether what it decodes is sound text, or a sound description.
            has_text = self._stored.variable or self.is_described[rows].any()
            if keep_stored and not has_text:
                yield Portion(rows, leaves, None, self._join(rows, values))
                continue
            least = sum(self._stored.packed_sizes)
            sizes = [min(max(least, compressed.raw_size(blob)), 2**40) for blob in values["blob"]]
            for some in columns.cut(sizes, _DECODED_AT_ONCE):
                within = slice(some.start, some.stop)
                blobs = {name: column[within] for name, column in values.items()}
                portion = self._decode(rows[within], blobs, keep_files=not keep_stored)
                portion.leaves.update({leaf: column[within] for leaf, column in leaves.items()})
                yield self._checked(portion if keep_stored else portion._replace(stored=None))
        for part in self._parts:
            part.verify()

    def _join(self, rows: Array | range, values: dict[str, Any]) -> compressed.Stored:
        try:
            return self._dictionaries.join(values["blob"], values["blob_dictionary"])
        except KeyError as error:
            row = int(rows[values["blob_dictionary"].tolist().index(error.args[0])])
            path = self._path_of("blob_dictionary", row)
            raise damaged(path, f"the dictionary of row {row} is missing") from None

    def undecodable(self, rows: Iterable[int], fault: object) -> CheckpointError:
        """Returns the error for a fault that lies somewhere in the blobs of these rows."""
        first, *others = dict.fromkeys(self._path_of("blob", row) for row in rows)
        elsewhere = f" (or else one of {others} is)" if others else ""
        return damaged(first, f"a row cannot be decoded: {fault}{elsewhere}")

    def _decode(
        self, rows: Array | range, values: dict[str, Any] | None = None, *, keep_files: bool = False
    ) -> Portion:
        """Returns what lies in these rows' stored blobs."""
        values = values or self._read(compressed.BLOB_COLUMNS, rows)
        row, stored = self._stored, self._join(rows, values)
        describes_itself = self.is_described[rows]
        try:
            counts = np.where(describes_itself, 0, len(row.packed))
            if list(map(compressed.count_packed_leaves, values["blob"])) != counts.tolist():
                raise ValueError("it has the wrong number of compressed leaves")
            packed, blobs = decode_stored(row, *stored, keep_files=keep_files)
            pairs = list(zip(blobs, describes_itself.tolist(), strict=True))
            leaves: dict[int, Any] = dict(zip(row.packed, packed, strict=True))
            if row.variable:
                fitting = [None if own else blob for blob, own in pairs]
                for leaf, joined in zip(row.variable, row.codec.join(fitting), strict=True):
                    if row.schema.specs[leaf].dtype.kind == "U":
                        joined.elements("U")  # checks the text
                    leaves[leaf] = joined.rows("S")
        except ValueError as error:
            raise self.undecodable(rows, error) from None
        described = [blob if own and blob is not None else _NO_BYTES for blob, own in pairs]
        return Portion(rows, leaves, described if describes_itself.any() else None, stored)

    def _checked(self, portion: Portion) -> Portion:
        if portion.described:
            self._check_described(portion.rows, portion.described)
        return portion

    def _check_described(self, rows: range, blobs: list[Array]) -> None:
        try:
            if [len(blob) > 0 for blob in blobs] != self.is_described[rows].tolist():
                raise ValueError("it has data only if it does not fit the signature")
            _core.read_described([blob for blob in blobs if len(blob)], describe)
        except ImportError:
            raise
        except Exception as error:  # bytes from outside can make a parser raise anything
            for place in range(len(rows)) if len(rows) > 1 else ():  # to name the item
                self._check_described(rows[place : place + 1], [blobs[place]])
            path = self._path_of("blob" if self._compresses else "described", rows[0])
            raise damaged(path, f"item {rows[0]} cannot be decoded ({error})") from None

    def take_described(self, row: int) -> Array:
        """Reads the blob of an item that describes itself."""
        rows = range(row, row + 1)
        blobs = self._read(["described"], rows).get("described") or self._decode(rows).described
        assert blobs
        self._check_described(rows, blobs)
        return blobs[0]

    def take(self, rows: Array, leaves: tuple[int, ...]) -> list[Any]:
        """Reads some leaves of these rows, which ascend, as a portion has them."""
        found = self._read(list(map(leaf_name, leaves)), rows)
        if len(found) < len(leaves):
            found |= {leaf_name(leaf): values for leaf, values in self._decode(rows).leaves.items()}
        return [found[leaf_name(leaf)] for leaf in leaves]

    def gather(self, rows: Array, leaves: tuple[int, ...]) -> list[Any]:
        """Reads these leaves, each with the rows' shape in front of its own. Row -1 is blank."""
        wanted = np.union1d(rows, [-1])
        order = np.searchsorted(wanted, rows)
        found = []
        for leaf, values in zip(leaves, self.take(wanted[1:], leaves), strict=True):
            spec = self.row.schema.specs[leaf]
            if is_fixed(spec):
                found.append(np.concatenate([blank(spec, (1,)), values])[order])
            else:
                values = [blank(spec), *_as_sampled(spec, values)]
                found.append(stack([values[place] for place in order.flat], spec, order.shape))
        return found


def _as_sampled(spec: Spec, values: list[Any]) -> list[Any]:
    """Decodes a variable leaf if it is text. Raises ValueError if that is unsound."""
    if spec.dtype.kind != "U":
        return values
    return list(map(np.frompyfunc(as_text, 1, 1) if spec.shape else as_text, values))
