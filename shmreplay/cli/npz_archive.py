"""An .npz that NumPy reads without pickle, written in bounded memory.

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

from shmreplay.cli import display
from shmreplay.data import nests
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, is_boxed
from shmreplay.data.values import Array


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

    def member(self, name: str) -> Member:
        return name, self, (self.rows, *self.row_shape)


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

    def members(self, prefix: str, suffix: str) -> Iterator[Member]:
        yield self.values.member(f"{prefix}data{suffix}")
        for axis, lengths in enumerate(self.lengths, 1):
            yield lengths.member(f"{prefix}lengths{axis}{suffix}")

    def dense_shape(self) -> tuple[int, ...] | None:
        """Returns the shape of one item, if they all have the same."""
        if self._uniform and len(self._first_lengths) == len(self.lengths):
            return (*self._first_lengths.values(), *self.values.row_shape)
        return None


def leaves_by_suffix(folder: str, schema: Schema) -> dict[str, Leaf]:
    specs = zip(schema.paths, schema.specs, strict=True)
    leaves = {_suffix(path): Leaf(folder, spec) for path, spec in specs}
    if len(leaves) < len(schema.paths):
        raise ValueError("two fields would get one name, as the keys 1 and '1' do; rename one")
    return leaves


def _bytes_of(value: str | bytes | None) -> Array:
    """Returns the bytes of a text or a pickle. None is an object in the padding of a window."""
    data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
    return np.frombuffer(data or b"", np.uint8)


def _suffix(path: nests.Path) -> str:
    """Writes a leaf's path for a member's name, so that it forms no path when it is unzipped."""
    special = re.compile(r"[%./\\\x00-\x1f\x7f-\x9f]")
    return "".join("." + special.sub(lambda m: f"%{ord(m[0]):02X}", str(key)) for key in path)


def write_archive(folder: str, path: Path, members: list[Member]) -> None:
    """Writes a draft in the folder, which then takes the path's place."""
    draft = Path(folder, "draft")
    with zipfile.ZipFile(draft, "w") as archive, display.progress_bar("Writing") as report:
        for done, (name, column, shape) in enumerate(members):
            report(done, len(members))
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": column.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                with open(column.path, "rb") as file:
                    shutil.copyfileobj(file, member)
            os.unlink(column.path)
    draft.replace(path)
