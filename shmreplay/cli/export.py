"""`shmreplay export`: a table's items, or its steps, as an .npz file."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shmreplay.cli import display, text
from shmreplay.cli.item_sources import Batch, LiveItems, SavedItems, read_items
from shmreplay.cli.npz_archive import Column, Member, leaves_by_suffix, write_archive
from shmreplay.data.episode_runs import RunBatch
from shmreplay.data.schema import Schema


class Export(NamedTuple):
    members: list[Member]
    contents: str
    note: str = ""


def run(
    target: str, saved_table: str | None, path: Path, force: bool, episodes: bool = False
) -> None:
    if path.suffix.lower() not in (".npz", ""):
        raise ValueError(
            f"export writes only NumPy's .npz format, and {path.name!r} names another; "
            f"write {path.with_suffix('.npz').name!r}"
        )
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise ValueError(f"{str(path)!r} must name a file in a folder that exists")
    if os.path.lexists(path) and not force:
        raise FileExistsError(f"{str(path)!r} exists; --force replaces it")

    def export(source: LiveItems | SavedItems) -> None:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
            members, contents, note = (_read_steps if episodes else _read_items)(source, folder)
            if not members:
                raise ValueError(f"{target!r} has no {'steps' if episodes else 'items'} to export")
            write_archive(folder, path, members)
        text.say(f"Wrote {contents} to {path} ({text.size(path.stat().st_size)}).")
        if note:
            text.say(note)

    read_items(target, saved_table, export)


def _read_steps(source: LiveItems | SavedItems, folder: str) -> Export:
    reader = source.runs()
    source.verify()
    assert source.config.items
    schema = reader.schema if reader else Schema([])
    runs = Runs(folder, schema, source.config.items.kind == "transitions")
    for batch in reader or ():
        runs.add(batch)
    contents = f"{text.counted(runs.steps, 'step')} in {text.counted(runs.count, 'run')}"
    return Export(list(runs.members()) if runs.steps else [], contents)


def _read_items(source: LiveItems | SavedItems, folder: str) -> Export:
    source.verify()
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
    members = [member for group in groups.values() for member in group.members()]
    note = f"They have {len(groups)} structures: the others' arrays begin with group1. and on."
    return Export(members, text.counted(done, "item"), note if len(groups) > 1 else "")


class Group:
    """The items of one structure."""

    def __init__(self, folder: str, first: Batch, prefix: str) -> None:
        self.count = 0
        self._prefix = prefix
        self._self_described = first.self_described
        self._info = {name: Column(folder, values.dtype) for name, values in first.info.items()}
        self._leaves = leaves_by_suffix(folder, first.schema)

    def add(self, batch: Batch) -> None:
        self.count += len(batch.info["key"])
        for name, column in self._info.items():
            column.extend([batch.info[name]])
        for leaf, values in zip(self._leaves.values(), batch.leaves, strict=True):
            leaf.add(values)

    def members(self) -> Iterator[Member]:
        for name, column in self._info.items():
            yield column.member(f"{self._prefix}info.{name}")
        for suffix, leaf in self._leaves.items():
            # With no signature to say that an axis varies, it does only if it was seen to.
            shape = leaf.dense_shape()
            if self._self_described and shape is not None:
                yield f"{self._prefix}data{suffix}", leaf.values, (self.count, *shape)
            else:
                yield from leaf.members(self._prefix, suffix)


class Runs:
    """The runs of a table's episodes, end to end.

    Of the next observations of transitions it keeps only each run's last, since the others are the
    observations of the following steps.
    """

    def __init__(self, folder: str, schema: Schema, are_transitions: bool) -> None:
        self.steps = self.count = 0
        self._lengths = Column(folder, np.int64)
        self._ends = Column(folder, bool)
        self._leaves = leaves_by_suffix(folder, schema)
        self._is_final = [
            are_transitions and path[0] == "next_observations" for path in schema.paths
        ]

    def add(self, batch: RunBatch) -> None:
        last_steps = np.cumsum(batch.lengths) - 1
        ends = np.zeros(last_steps[-1] + 1, bool)
        ends[last_steps] = True
        self.steps += len(ends)
        self.count += len(last_steps)
        self._lengths.extend([batch.lengths])
        self._ends.extend([ends])
        parts = zip(self._leaves.values(), self._is_final, batch.leaves, strict=True)
        for leaf, is_final, values in parts:
            if not is_final:
                leaf.add(values)
            elif isinstance(values, np.ndarray):
                leaf.add(values[last_steps])
            else:
                leaf.add([values[step] for step in last_steps.tolist()])

    def members(self) -> Iterator[Member]:
        yield self._lengths.member("episode_lengths")
        yield self._ends.member("ends")
        for (suffix, leaf), is_final in zip(self._leaves.items(), self._is_final, strict=True):
            name = suffix.replace(".next_observations", ".final_observations", 1)
            yield from leaf.members("", name if is_final else suffix)
