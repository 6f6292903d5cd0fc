"""`shmreplay export`: an .npz that NumPy reads without pickle, written in bounded memory.

A zip file takes one array after another, and items come with all their leaves at once. So the
arrays grow side by side in a nameless spool file, and are then copied into the archive.
"""

from __future__ import annotations

import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from shmreplay.cli import display, text
from shmreplay.cli.reading import Batch, SavedItems, open_items
from shmreplay.data import nests
from shmreplay.data.spec import Spec, is_boxed
from shmreplay.data.values import Array

_BUFFERED_BYTES = 8 << 20


def run(target: str, saved_table: str | None, path: Path, force: bool) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"{str(path)!r} must name a file in a folder that exists")
    if os.path.lexists(path) and not force:
        raise FileExistsError(f"{str(path)!r} exists; --force replaces it")
    source = open_items(target, saved_table)
    if isinstance(source, SavedItems):
        with display.progress_bar("Checking") as report:
            source.table.verify(report)
    keys = source.keys()
    count = 0
    with tempfile.TemporaryFile(dir=path.parent) as file:
        spool = Spool(file)
        groups: dict[Any, Group] = {}
        with display.progress_bar("Reading") as report:
            for batch in source.batches(keys):
                form = (batch.self_described, *batch.schema.paths, *batch.schema.specs)
                if form not in groups:
                    groups[form] = Group(spool, batch, f"group{len(groups)}." * bool(groups))
                groups[form].add(batch)
                report(count := count + len(batch.info["key"]), len(keys))
        if not count:
            raise ValueError(f"{target!r} has no items to export")
        arrays = [array for group in groups.values() for array in group.arrays()]
        with display.progress_bar("Writing") as report:
            _write_archive(path, spool, arrays, report)
    text.say(f"Wrote {text.counted(count, 'item')} to {path} ({text.size(path.stat().st_size)}).")
    if len(groups) > 1:
        text.say(
            f"They have {len(groups)} structures: the others' arrays begin with group1. and on."
        )


class Column:
    """An array that grows along its first axis."""

    def __init__(self, spool: Spool, dtype: Any, row_shape: tuple[Any, ...] = ()) -> None:
        self._spool = spool
        self.dtype = np.dtype(dtype)
        self.row_shape = row_shape
        self.rows = 0
        self.extents: list[tuple[int, int]] = []

    def extend(self, values: Any) -> None:
        self.rows += len(values)
        self._spool.add(self, np.asarray(values, self.dtype).tobytes())


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._buffers: dict[Column, bytearray] = {}
        self._buffered = 0

    def add(self, column: Column, data: bytes) -> None:
        self._buffers.setdefault(column, bytearray()).extend(data)
        self._buffered += len(data)
        if self._buffered >= _BUFFERED_BYTES:
            self.flush()

    def flush(self) -> int:
        """Returns the bytes that it holds."""
        for column, data in self._buffers.items():
            column.extents.append((self._file.tell(), len(data)))
            self._file.write(data)
        self._buffers, self._buffered = {}, 0
        return self._file.tell()

    def read(self, column: Column) -> Iterator[bytes]:
        for offset, length in column.extents:
            self._file.seek(offset)
            yield self._file.read(length)


Member = tuple[str, Column, tuple[int, ...]]
"""An array of the archive: its name, its values and its shape."""


class Leaf:
    """Down to the last axis that varies, the lengths along each axis; then the values, end to end.

    The bytes of a text, or of a pickle, are one more axis.
    """

    def __init__(self, spool: Spool, spec: Spec) -> None:
        self._boxed = is_boxed(spec.dtype)
        shape = (*spec.shape, None) if self._boxed else spec.shape
        depth = max((axis + 1 for axis, size in enumerate(shape) if size is None), default=0)
        # NumPy alone has no bfloat16 or float8, and float32 holds each of them exactly.
        dtype = "uint8" if self._boxed else spec.dtype if spec.dtype.isbuiltin == 1 else "float32"
        self.values = Column(spool, dtype, shape[depth:])
        self.lengths = [Column(spool, np.int64) for _ in range(depth)]
        self._first_lengths: dict[int, int] = {}
        self._uniform = not self._boxed

    def add(self, parts: Any, axis: int = 0) -> None:
        if axis == len(self.lengths):
            self.values.extend(parts)
            return
        if self._boxed and axis == len(self.lengths) - 1:
            parts = [_bytes_of(part) for part in parts]
        lengths = [len(part) for part in parts]
        self.lengths[axis].extend(lengths)
        self._uniform &= all(n == self._first_lengths.setdefault(axis, n) for n in lengths)
        for part in parts:
            self.add(part, axis + 1)

    def dense_shape(self) -> tuple[int, ...] | None:
        """Of one item, if they all have the same."""
        known = self._uniform and len(self._first_lengths) == len(self.lengths)
        return (*self._first_lengths.values(), *self.values.row_shape) if known else None


class Group:
    """The items of one structure."""

    def __init__(self, spool: Spool, first: Batch, prefix: str) -> None:
        self._prefix = prefix
        self._self_described = first.self_described
        self._info = {name: Column(spool, values.dtype) for name, values in first.info.items()}
        self._leaves = {
            _suffix(path): Leaf(spool, spec)
            for path, spec in zip(first.schema.paths, first.schema.specs, strict=True)
        }
        if len(self._leaves) < len(first.schema.paths):
            raise ValueError("two fields would get one name, as the keys 1 and '1' do; rename one")

    def add(self, batch: Batch) -> None:
        for name, column in self._info.items():
            column.extend(batch.info[name])
        for leaf, values in zip(self._leaves.values(), batch.leaves, strict=True):
            leaf.add(values)

    def arrays(self) -> Iterator[Member]:
        def member(name: str, column: Column) -> Member:
            return self._prefix + name, column, (column.rows, *column.row_shape)

        yield from (member(f"info.{name}", column) for name, column in self._info.items())
        for suffix, leaf in self._leaves.items():
            # With no signature to say that an axis varies, it does only if it was seen to.
            if self._self_described and (shape := leaf.dense_shape()) is not None:
                yield f"{self._prefix}data{suffix}", leaf.values, (self._info["key"].rows, *shape)
                continue
            yield member(f"data{suffix}", leaf.values)
            for axis, lengths in enumerate(leaf.lengths, 1):
                yield member(f"lengths{axis}{suffix}", lengths)


def _bytes_of(value: str | bytes | None) -> Array:
    """None is an object in the padding of a window."""
    data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
    return np.frombuffer(data or b"", np.uint8)


def _suffix(path: nests.Path) -> str:
    """A member's name is a path to whoever unzips it, so a field's name may not form one."""
    special = re.compile(r"[%./\\\x00-\x1f\x7f-\x9f]")
    return "".join("." + special.sub(lambda m: f"%{ord(m[0]):02X}", str(key)) for key in path)


def _write_archive(
    path: Path, spool: Spool, members: list[Member], report: Callable[[int, int], None]
) -> None:
    done, total = 0, spool.flush()
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
        with zipfile.ZipFile(draft := Path(folder, "draft"), "w") as archive:
            for name, column, shape in members:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    header = {"descr": column.dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    for data in spool.read(column):
                        report(done := done + member.write(data), total)
        draft.replace(path)
