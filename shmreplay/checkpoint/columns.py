"""The files that hold one leaf of every row.

Text, bytes and objects pass through here as bytes, so nothing is ever unpickled.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.checkpoint.arrays import READ_AT_ONCE, ArrayWriter, SavedArray, damaged
from shmreplay.checkpoint.background import Background
from shmreplay.common.forks import lazy
from shmreplay.data.blobs import BlobCodec, Joined
from shmreplay.data.row_format import RowFormat
from shmreplay.data.spec import MOST_ITEM_BYTES, Spec, is_boxed, is_fixed
from shmreplay.data.values import Array

DESCRIBED = Spec((None,), "uint8")
"""The column of the items that describe themselves. Other rows are empty in it."""
BLOBS_AT_ONCE = 4096

_PICKLED_NONE = np.frombuffer(b"N.", np.uint8)
_MOST_SKIPPED_BYTES = 32 << 10  # reading them costs about as much as opening the file again


def leaf_name(leaf: int) -> str:
    return f"leaf{leaf}"


def bytes_at_once(columns: int) -> int:
    """Returns how much to move at once: what the cache holds, but enough for each file."""
    return min(max(4 << 20, columns << 16), 64 << 20)


def cut(sizes: Any, limit: int) -> Iterator[range]:
    """Cuts things of these sizes into ranges, each of which ends once it has `limit` bytes."""
    ends, begin = np.append(0, np.cumsum(sizes)), 0
    while begin < len(sizes):
        end = min(int(np.searchsorted(ends, ends[begin] + limit)), len(sizes))
        yield range(begin, end)
        begin = end


def raw_codec(row: RowFormat) -> BlobCodec:
    """Makes a codec for the blobs of these rows, which leaves text and objects as bytes."""
    specs = [row.schema.specs[leaf] for leaf in row.variable]
    return BlobCodec(
        [Spec(spec.shape, bytes) if is_boxed(spec.dtype) else spec for spec in specs],
        [row.schema.names[leaf] for leaf in row.variable],
    )


def column_path(stem: str, role: str) -> str:
    return f"{stem}.npy" if role == "values" else f"{stem}.{role}.npy"


class ColumnWriter:
    """Writes one leaf of every row."""

    def __init__(self, disk: Background, stem: str, spec: Spec) -> None:
        self._spec = spec
        kinds: dict[str, Any] = {"values": (spec.dtype, spec.shape)}
        if not is_fixed(spec):
            kinds = {"values": (spec.dtype,), "shapes": (np.int64, (len(spec.shape),))}
        if is_boxed(spec.dtype):
            kinds |= {"values": (np.uint8,), "lengths": (np.int64,)}
        self._files = {
            role: ArrayWriter(disk, column_path(stem, role), *kinds[role]) for role in kinds
        }

    def append(self, values: Any) -> None:
        """Adds rows: an array for a fixed leaf, and otherwise a `Joined` or a list of bytes."""
        spec, files = self._spec, self._files
        if is_fixed(spec):
            files["values"].append(values)
            return
        flat, shapes, lengths = Joined.of_bytes(values, spec) if type(values) is list else values
        if lengths is not None:
            if spec.dtype.kind == "O" and not lengths.all():  # a row with no blob has None there
                places = lengths.cumsum()[lengths == 0]
                size = len(_PICKLED_NONE)
                flat = np.insert(flat, places.repeat(size), np.tile(_PICKLED_NONE, len(places)))
                lengths = np.where(lengths, lengths, size)
            files["lengths"].append(lengths)
        files["shapes"].append(shapes)
        files["values"].append(flat)

    def finish(self) -> dict[str, Any]:
        return {role: file.finish() for role, file in self._files.items()}


class Column:
    """Reads a leaf of numbers with a fixed shape. `files` has its arrays, by their roles."""

    def __init__(self, folder: str, entry: dict[str, Any], spec: Spec, rows: int) -> None:
        self.values = SavedArray(folder, entry["values"], spec.dtype, (rows, *spec.shape))
        self.files = {"values": self.values}

    def bytes_before(self, row: Any) -> Any:
        """Returns where a row starts in `values`, or where each of an array of rows does."""
        return row * self.values.element_bytes

    def take(self, rows: Array | range) -> Any:
        """Reads these rows, which ascend."""
        if isinstance(rows, range):
            return self.values.read(rows.start, rows.stop)
        runs = self._neighbours(rows)
        found = [self.values.read(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs]
        return np.concatenate(found)

    def _neighbours(self, rows: Array) -> list[Array]:
        """Cuts rows into runs that are near enough to be read at once."""
        starts = self.bytes_before(rows)
        is_far = starts[1:] - self.bytes_before(rows[:-1] + 1) > _MOST_SKIPPED_BYTES
        is_far |= np.diff(starts // READ_AT_ONCE) > 0
        return np.split(rows, np.flatnonzero(is_far) + 1)


class VariableColumn(Column):
    """Reads a leaf whose size varies: by its shape, or as text, bytes or objects."""

    def __init__(self, folder: str, entry: dict[str, Any], spec: Spec, rows: int) -> None:
        self._spec, self._is_boxed = spec, is_boxed(spec.dtype)
        dtype = np.uint8 if self._is_boxed else spec.dtype
        self.values = SavedArray(folder, entry["values"], dtype, (None,))
        shapes = SavedArray(folder, entry["shapes"], np.int64, (rows, len(spec.shape)))
        self.files = {"values": self.values, "shapes": shapes}
        if self._is_boxed:
            self.files["lengths"] = SavedArray(folder, entry["lengths"], np.int64, (None,))

    @lazy
    def _shapes(self) -> Array:
        shapes, spec = self.files["shapes"].whole(), self._spec
        declared = [(axis, size) for axis, size in enumerate(spec.shape) if size is not None]
        if (
            (shapes < 0).any()
            or any((shapes[:, axis] != size).any() for axis, size in declared)
            or (np.log2(np.maximum(shapes, 1)).sum(axis=1) > 56).any()
        ):
            raise damaged(self.files["shapes"].path, f"it holds a shape that does not fit {spec}")
        return shapes

    @lazy
    def _row_starts(self) -> Array:
        """Where each row starts, in elements."""
        elements = self.files.get("lengths", self.values)
        return _starts(self._shapes.prod(axis=1), self.files["shapes"], elements)

    @lazy
    def _element_starts(self) -> Array:
        """Where each text, bytes or pickle starts, in bytes."""
        return _starts(self.files["lengths"].whole(), self.files["lengths"], self.values)

    def bytes_before(self, row: Any) -> Any:
        element = self._row_starts[row]
        return self._element_starts[element] if self._is_boxed else super().bytes_before(element)

    def take(self, rows: Array | range) -> Any:
        """Returns a list with a value for each of these rows, which ascend."""
        values: list[Any] = []
        runs = (
            [np.arange(rows.start, rows.stop)]
            if isinstance(rows, range)
            else self._neighbours(rows)
        )
        for run in runs:
            first, last = int(self._row_starts[run[0]]), int(self._row_starts[run[-1] + 1])
            flat = (self._read_elements if self._is_boxed else self.values.read)(first, last)
            starts = self._row_starts[run] - first
            if not self._spec.shape:
                values += flat[starts].tolist()
                continue
            views = _core.split_array(flat, self._shapes[run], starts)
            # Views would keep alive the rows that were skipped.
            values += views if len(views) > run[-1] - run[0] else map(np.copy, views)
        return values

    def _read_elements(self, first: int, last: int) -> Array:
        bounds = self._element_starts[first : last + 1]
        data = self.values.read(int(bounds[0]), int(bounds[-1]))
        lengths = np.diff(bounds)
        try:
            if self._spec.dtype.kind == "U" and data.max(initial=0) > 127:
                _core.split_elements(data, lengths, "U", None)
        except UnicodeDecodeError as error:
            raise damaged(self.values.path, f"it holds text that is not UTF-8 ({error})") from None
        return _core.split_elements(data, lengths, "S", None)


def as_text(element: bytes) -> str:
    return element.decode("utf-8", "surrogatepass")


def _starts(sizes: Array, source: SavedArray, parts: SavedArray) -> Array:
    """Returns where each of these sizes starts among the parts, and where the last ends."""
    starts = np.append(0, np.cumsum(sizes))
    if ((sizes < 0) | (sizes > MOST_ITEM_BYTES)).any() or starts[-1] != len(parts):
        raise damaged(source.path, f"its sizes do not add up to the length of {parts.path!r}")
    return starts
