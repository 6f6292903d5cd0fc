"""Compressed leaves, which cross the network as they are stored and are decoded by the reader."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import zstandard

from shmreplay import _core
from shmreplay.data import described
from shmreplay.data.blobs import BlobCodec, Joined, stack
from shmreplay.data.compression import load_codec
from shmreplay.data.formats import DescribedFormat, Format
from shmreplay.data.plans import Read, Reading, Selection
from shmreplay.data.ragged import cut
from shmreplay.data.row_format import RowFormat
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, is_boxed
from shmreplay.data.values import Array
from shmreplay.data.views import View

_WHOLE_EPISODE = Selection(())


class _Group:
    """Stored leaves that are read at the same steps. With none, it is a described item's blob."""

    def __init__(self, row: RowFormat, steps: list[Selection], leaves: list[int]) -> None:
        self.steps, specs = steps, row.schema.specs
        self.packed = [leaf for leaf in leaves if leaf in row.offsets]
        self.variable = [leaf for leaf in leaves if leaf not in row.offsets]
        self.parts = [row.offsets[leaf] - _core.PACKED for leaf in self.packed]
        self.packed_sizes = [row.packed_sizes[part] for part in self.parts]
        # What is sent of a plain blob is the blob of these leaves alone.
        self.codec = BlobCodec([specs[leaf] for leaf in self.variable], [])
        self.parts += [len(row.packed)] * bool(self.variable)
        for leaf, section in zip(row.variable, row.codec.first_sections, strict=True):
            sections = range(section, section + 1 + is_boxed(specs[leaf].dtype))
            self.parts += [len(row.packed) + it for it in sections if leaf in leaves]
        owners = [leaf for leaf in row.variable for size in specs[leaf].shape if size is None]
        self.sizes = [place for place, leaf in enumerate(owners) if leaf in leaves]


class StoredLeaves:
    """Divides a view's leaves into those that a shard reads as ever, and groups of stored ones.

    Each row of a group is sent and decoded once, however many stacks and items share it.
    """

    def __init__(self, table: Format, view: View, shown: Format) -> None:
        load_codec()
        self._row, self._specs = row, specs = table.row, shown.output.specs
        self._reads = reads = shown.reads or table.plain_reads()
        stored = {*row.packed, *row.variable}
        self._places: dict[int, list[int]] = {}
        self._others: list[int] = []
        for place, (_, leaf, reading, _) in enumerate(reads):
            if leaf in stored and reading == Reading.leaf:
                self._places.setdefault(leaf, []).append(place)
            else:
                self._others.append(place)
        alike: dict[tuple[Selection, ...], list[int]] = {}
        for leaf, places in sorted(self._places.items()):
            steps = tuple(dict.fromkeys(reads[place].selection for place in places))
            alike.setdefault(steps, []).append(leaf)
        if isinstance(table, DescribedFormat):
            alike = {(Selection(),): []}
        self._groups = [_Group(row, list(steps), leaves) for steps, leaves in alike.items()]

        # A plan of the other leaves lists the rows of the stored ones too.
        self._planned = [
            it for it in dict.fromkeys(itertools.chain(*alike)) if table.items and it.offsets
        ]
        listed = [(specs[place], reads[place]) for place in self._others]
        for it in self._planned:
            rows = Spec((len(it.offsets) * it.frames,), "uint32")
            listed.append((rows, Read(it, reading=Reading.rows)))
        self._rest = None
        if listed:
            self._rest = table.reading(Schema([it[0] for it in listed]), [it[1] for it in listed])
            if view.n_step is not None and view.discount is not None:
                self._rest = self._rest.with_horizon(view.n_step, view.discount)

    def __bool__(self) -> bool:
        return bool(self._groups)

    def pack(self, table: _core.Engine, pinned: _core.Pinned, known: Array) -> tuple[Any, ...]:
        """Reads the items. The reader has the dictionaries with the `known` ids."""
        found = self._rest.gather(table, pinned, None, True) if self._rest else []
        rows = dict(zip(self._planned, found[len(self._others) :], strict=True))
        sent, lengths = [], None
        for group in self._groups:
            if _WHOLE_EPISODE in group.steps:
                rows[_WHOLE_EPISODE], starts = pinned.episode_rows()
                lengths = np.diff(starts).astype(np.int64)
            listed = [rows.get(it, pinned.rows()).ravel() for it in group.steps]
            *parts, new = table.stored_parts(
                np.concatenate(listed), group.parts, group.sizes, known
            )
            new = {name: zstandard.compress(raw, 1) for name, raw in new.items()}
            sent.append((list(itertools.accumulate(map(len, listed))), new, *parts))
        return found[: len(self._others)], sent, lengths

    def unpack(self, packed: tuple[Any, ...], count: int, known: dict[int, bytes]) -> list[Any]:
        """Returns the view's leaves, and adds the dictionaries that came with them to `known`."""
        others, sent, episode_lengths = packed
        found = dict(zip(self._others, others, strict=True))
        for group, (ends, new, places, parts, lengths, ids) in zip(self._groups, sent, strict=True):
            known.update({name: zstandard.decompress(frame) for name, frame in new.items()})
            stored = np.frombuffer(parts, np.uint8)
            arrays, blobs = _core.decode_stored(stored, lengths, ids, known, group.packed_sizes, {})
            if not self._reads:  # Copies, since an item's arrays are views of its blob.
                copies = [np.array(blobs[place]) for place in places]
                return [_core.read_described(copies, described.describe)]
            rows_at = dict(zip(group.steps, np.split(places, ends[:-1]), strict=True))
            for number, leaf in enumerate(group.packed + group.variable):
                own = self._row.schema.specs[leaf]
                for place in self._places[leaf]:
                    read, spec = self._reads[place], self._specs[place]
                    rows, is_whole = rows_at[read.selection], read.selection == _WHOLE_EPISODE
                    shape: Any = (len(rows), *own.shape) if is_whole else (count, *spec.shape)
                    if number < len(arrays):
                        value = _frames(arrays[number], rows, read).view(own.dtype).reshape(shape)
                    else:
                        listed = [blobs[row] for row in rows]
                        (joined,) = group.codec.packer.join(listed, [number - len(arrays)])
                        lead = shape[: len(shape) - len(own.shape)]
                        value = stack(Joined(*joined).rows(own.dtype.kind), own, lead)
                    found[place] = cut(value, episode_lengths, spec) if is_whole else value
        return [found[place] for place in range(len(found))]


def _frames(decoded: Array, rows: Array, read: Read) -> Array:
    """Returns the bytes of a leaf in those rows, as stacks if that is how it is read."""
    frames = _core.empty_batch((len(rows), decoded.shape[1]), decoded.dtype)
    decoded.take(rows, 0, frames, mode="clip")  # which, unlike the default, needs no second copy
    if read.strips > 1:
        depth = read.selection.frames
        _core.join_stacks(frames.reshape(-1, depth * decoded.shape[1]), depth, read.strips)
    return frames.reshape(-1)
