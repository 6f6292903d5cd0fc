"""The files that hold one leaf of every row.

Text, bytes and objects pass through here as bytes, so nothing is ever unpickled.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from shmreplay.checkpoint.arrays import ArrayWriter, Digest, SavedArray, damaged
from shmreplay.data.blobs import BlobCodec
from shmreplay.data.row_format import RowFormat
from shmreplay.data.spec import MOST_ITEM_BYTES, Spec, is_boxed, is_fixed
from shmreplay.data.values import Array, object_array

DESCRIBED = Spec((None,), "uint8")
"""The column of the items that describe themselves. Other rows are empty in it."""
BLOBS_AT_ONCE = 4096

_PICKLED_NONE = b"N."


def piece_bytes(columns: int) -> int:
    """Returns how much to move at once: what the cache holds, but enough for each file."""
    return min(max(4 << 20, columns << 16), 64 << 20)


def raw_codec(row: RowFormat) -> BlobCodec:
    """Makes a codec for the blobs of these rows, which leaves text and objects as bytes."""
    specs = [row.schema.specs[leaf] for leaf in row.variable]
    return BlobCodec(
        [Spec(spec.shape, bytes) if is_boxed(spec.dtype) else spec for spec in specs],
        [row.schema.names[leaf] for leaf in row.variable],
    )


class ColumnWriter:
    """Writes one leaf of every row."""

    def __init__(self, stem: str, spec: Spec) -> None:
        self._spec = spec
        if is_fixed(spec):
            self._files = {"values": ArrayWriter(f"{stem}.npy", spec.dtype, spec.shape)}
            return
        boxed = is_boxed(spec.dtype)
        self._files = {
            "values": ArrayWriter(f"{stem}.npy", np.uint8 if boxed else spec.dtype),
            "shapes": ArrayWriter(f"{stem}.shapes.npy", np.int64, (len(spec.shape),)),
        }
        if boxed:
            self._files["lengths"] = ArrayWriter(f"{stem}.lengths.npy", np.int64)

    def append(self, values: Any) -> None:
        """Adds rows: an array for a fixed leaf, and otherwise a list with a value for each."""
        spec, files = self._spec, self._files
        if is_fixed(spec):
            files["values"].append(values)
            return
        shapes = [value.shape if spec.shape else () for value in values]
        files["shapes"].append(np.array(shapes, np.int64))
        if not is_boxed(spec.dtype):
            files["values"].append(np.concatenate([value.reshape(-1) for value in values]))
            return
        elements = [element for value in values for element in value.flat] if spec.shape else values
        if spec.dtype.kind == "O":  # a row with no blob has None there
            elements = [element or _PICKLED_NONE for element in elements]
        files["lengths"].append(np.array(list(map(len, elements)), np.int64))
        files["values"].append(np.frombuffer(b"".join(elements), np.uint8))

    def finish(self) -> dict[str, Any]:
        return {role: file.finish() for role, file in self._files.items()}


class FixedColumn:
    """Reads a leaf of numbers with a fixed shape."""

    def __init__(self, folder: str, entry: dict[str, Any], spec: Spec, rows: int) -> None:
        self.spec = spec
        self.values = SavedArray(folder, entry["values"], spec.dtype, (rows, *spec.shape))

    def bytes_before(self, row: int) -> int:
        return row * self.values.element_bytes

    def read(self, begin: int, end: int, digest: Digest | None = None) -> Any:
        return self.values.read(begin, end, digest)


class VariableColumn:
    """Reads a leaf whose size varies: by its shape, or as text, bytes or objects."""

    def __init__(self, folder: str, entry: dict[str, Any], spec: Spec, rows: int) -> None:
        self.spec = spec
        boxed = is_boxed(spec.dtype)
        self.values = SavedArray(
            folder, entry["values"], np.uint8 if boxed else spec.dtype, (None,)
        )
        self._shape_file = SavedArray(folder, entry["shapes"], np.int64, (rows, len(spec.shape)))
        self._length_file = (
            SavedArray(folder, entry["lengths"], np.int64, (None,)) if boxed else None
        )

    @functools.cached_property
    def _shapes(self) -> Array:
        shapes = self._shape_file.whole()
        declared = [(axis, size) for axis, size in enumerate(self.spec.shape) if size is not None]
        if (
            (shapes < 0).any()
            or any((shapes[:, axis] != size).any() for axis, size in declared)
            or (np.log2(np.maximum(shapes, 1)).sum(axis=1) > 56).any()
        ):
            raise damaged(self._shape_file.path, f"it holds a shape that does not fit {self.spec}")
        return shapes

    @functools.cached_property
    def _row_starts(self) -> Array:
        """Where each row starts, in elements."""
        elements = self.values if self._length_file is None else self._length_file
        return _starts(self._shapes.prod(axis=1), self._shape_file, elements)

    @functools.cached_property
    def _element_starts(self) -> Array:
        """Where each text, bytes or pickle starts, in bytes."""
        assert self._length_file is not None
        return _starts(self._length_file.whole(), self._length_file, self.values)

    def bytes_before(self, row: int) -> int:
        element = int(self._row_starts[row])
        if self._length_file is None:
            return element * self.values.element_bytes
        return int(self._element_starts[element])

    def read(self, begin: int, end: int, digest: Digest | None = None) -> Any:
        """Returns a list with a value for each row."""
        starts = self._row_starts[begin : end + 1]
        first, last = int(starts[0]), int(starts[-1])
        if self._length_file is None:
            flat = self.values.read(first, last, digest).copy()
        else:
            elements = self._read_elements(first, last, digest)
            if not self.spec.shape:
                return elements
            flat = object_array(elements)
        bounds = itertools.pairwise((starts - first).tolist())
        shapes = self._shapes[begin:end].tolist()
        return [flat[a:b].reshape(shape) for (a, b), shape in zip(bounds, shapes, strict=True)]

    def _read_elements(self, first: int, last: int, digest: Digest | None) -> list[bytes]:
        starts = self._element_starts[first : last + 1]
        data = self.values.read(int(starts[0]), int(starts[-1]), digest).tobytes()
        elements = [data[a:b] for a, b in itertools.pairwise((starts - starts[0]).tolist())]
        if self.spec.dtype.kind != "U":
            return elements
        try:
            for element in elements:
                as_text(element)
        except UnicodeDecodeError as error:
            raise damaged(self.values.path, f"it holds text that is not UTF-8 ({error})") from None
        return elements


Column = FixedColumn | VariableColumn


def open_column(folder: str, entry: dict[str, Any], spec: Spec, rows: int) -> Column:
    return (FixedColumn if is_fixed(spec) else VariableColumn)(folder, entry, spec, rows)


def as_text(element: bytes) -> str:
    return element.decode("utf-8", "surrogatepass")


def _starts(sizes: Array, source: SavedArray, parts: SavedArray) -> Array:
    """Returns where each of these sizes starts among the parts, and where the last ends."""
    starts: Array = np.concatenate([[0], np.cumsum(sizes)])
    if ((sizes < 0) | (sizes > MOST_ITEM_BYTES)).any() or starts[-1] != len(parts):
        raise damaged(source.path, f"its sizes do not add up to the length of {parts.path!r}")
    return starts
