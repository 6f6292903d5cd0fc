"""`shmreplay export`: an .npz that NumPy reads without pickle, written in bounded memory.

A zip file takes one array after another, and items come with all their leaves at once. So each
array grows in a temporary file of its own, and is then moved into the archive.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shmreplay.cli import display, text
from shmreplay.cli.item_sources import Batch, LiveItems, SavedItems, read_items
from shmreplay.data import nests
from shmreplay.data.spec import Spec, is_boxed
from shmreplay.data.values import Array


def run(target: str, saved_table: str | None, path: Path, force: bool) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"{str(path)!r} must name a file in a folder that exists")
    if os.path.lexists(path) and not force:
        raise FileExistsError(f"{str(path)!r} exists; --force replaces it")

    def export(source: LiveItems | SavedItems) -> None:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
            groups = _read_groups(source, folder)
            if not groups:
                raise ValueError(f"{target!r} has no items to export")
            draft = Path(folder, "draft")
            _write_archive(draft, [member for group in groups for member in group.members()])
            draft.replace(path)
        items = text.counted(sum(group.count for group in groups), "item")
        text.say(f"Wrote {items} to {path} ({text.size(path.stat().st_size)}).")
        if len(groups) > 1:
            text.say(
                f"They have {len(groups)} structures: the others' arrays begin with group1. and on."
            )

    read_items(target, saved_table, export)


def _read_groups(source: LiveItems | SavedItems, folder: str) -> list[Group]:
    if isinstance(source, SavedItems):
        with display.progress_bar("Checking") as report:
            source.table.verify(report)
    keys = source.keys()
    groups: dict[Any, Group] = {}
    done = 0
    with display.progress_bar("Reading") as report:
        for batch in source.batches(keys):
            structure = (batch.self_described, *batch.schema.paths, *batch.schema.specs)
            if structure not in groups:
                prefix = f"group{len(groups)}." if groups else ""
                groups[structure] = Group(folder, batch, prefix)
            groups[structure].add(batch)
            done += len(batch.info["key"])
            report(done, len(keys))
    return list(groups.values())


class Column:
    """An array that grows along its first axis. Its file is closed between writes."""

    def __init__(self, folder: str, dtype: Any, row_shape: tuple[Any, ...] = ()) -> None:
        descriptor, self.path = tempfile.mkstemp(dir=folder)
        os.close(descriptor)
        self.dtype = np.dtype(dtype)
        self.row_shape = row_shape
        self.rows = 0

    def extend(self, parts: list[Any]) -> None:
        """Appends the rows of each part."""
        with open(self.path, "ab") as file:
            for part in parts:
                self.rows += len(part)
                file.write(np.asarray(part, self.dtype).tobytes())


Member = tuple[str, Column, tuple[int, ...]]
"""An array of the archive: its name, its values and its shape."""


class Leaf:
    """The columns of a leaf: its values end to end, and the lengths along each axis.

    Lengths are kept down to the last axis that varies. The bytes of a text, or of a pickle, are
    one more axis.
    """

    def __init__(self, folder: str, spec: Spec) -> None:
        self._boxed = is_boxed(spec.dtype)
        shape = (*spec.shape, None) if self._boxed else spec.shape
        depth = max((axis + 1 for axis, size in enumerate(shape) if size is None), default=0)
        # NumPy alone has no bfloat16 or float8, and float32 holds each of them exactly.
        dtype = "uint8" if self._boxed else spec.dtype if spec.dtype.isbuiltin == 1 else "float32"
        self.values = Column(folder, dtype, shape[depth:])
        self.lengths = [Column(folder, np.int64) for _ in range(depth)]
        self._first_lengths: dict[int, int] = {}
        self._uniform = not self._boxed

    def add(self, items: Any) -> None:
        parts = [items]
        for axis, column in enumerate(self.lengths):
            parts = [element for part in parts for element in part]
            if self._boxed and column is self.lengths[-1]:
                parts = [_bytes_of(part) for part in parts]
            lengths = [len(part) for part in parts]
            column.extend([lengths])
            self._uniform &= all(n == self._first_lengths.setdefault(axis, n) for n in lengths)
        self.values.extend(parts)

    def dense_shape(self) -> tuple[int, ...] | None:
        """Returns the shape of one item, if they all have the same."""
        if self._uniform and len(self._first_lengths) == len(self.lengths):
            return (*self._first_lengths.values(), *self.values.row_shape)
        return None


class Group:
    """The items of one structure."""

    def __init__(self, folder: str, first: Batch, prefix: str) -> None:
        self.count = 0
        self._prefix = prefix
        self._self_described = first.self_described
        self._info = {name: Column(folder, values.dtype) for name, values in first.info.items()}
        self._leaves = {
            _suffix(path): Leaf(folder, spec)
            for path, spec in zip(first.schema.paths, first.schema.specs, strict=True)
        }
        if len(self._leaves) < len(first.schema.paths):
            raise ValueError("two fields would get one name, as the keys 1 and '1' do; rename one")

    def add(self, batch: Batch) -> None:
        self.count += len(batch.info["key"])
        for name, column in self._info.items():
            column.extend([batch.info[name]])
        for leaf, values in zip(self._leaves.values(), batch.leaves, strict=True):
            leaf.add(values)

    def members(self) -> Iterator[Member]:
        def member(name: str, column: Column) -> Member:
            return self._prefix + name, column, (column.rows, *column.row_shape)

        yield from (member(f"info.{name}", column) for name, column in self._info.items())
        for suffix, leaf in self._leaves.items():
            # With no signature to say that an axis varies, it does only if it was seen to.
            shape = leaf.dense_shape()
            if self._self_described and shape is not None:
                yield f"{self._prefix}data{suffix}", leaf.values, (self.count, *shape)
                continue
            yield member(f"data{suffix}", leaf.values)
            for axis, lengths in enumerate(leaf.lengths, 1):
                yield member(f"lengths{axis}{suffix}", lengths)


def _bytes_of(value: str | bytes | None) -> Array:
    """Returns the bytes of a text or a pickle. None is an object in the padding of a window."""
    data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
    return np.frombuffer(data or b"", np.uint8)


def _suffix(path: nests.Path) -> str:
    """Writes a leaf's path for a member's name, so that it forms no path when it is unzipped."""
    special = re.compile(r"[%./\\\x00-\x1f\x7f-\x9f]")
    return "".join("." + special.sub(lambda m: f"%{ord(m[0]):02X}", str(key)) for key in path)


def _write_archive(path: Path, members: list[Member]) -> None:
    with zipfile.ZipFile(path, "w") as archive, display.progress_bar("Writing") as report:
        for done, (name, column, shape) in enumerate(members):
            report(done, len(members))
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": column.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                with open(column.path, "rb") as file:
                    shutil.copyfileobj(file, member)
            os.unlink(column.path)
