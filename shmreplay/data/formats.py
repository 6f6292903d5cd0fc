"""How each kind of table turns pinned items into the data of a batch."""

from __future__ import annotations

import abc
import itertools
from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.data import described
from shmreplay.data.fields import select_leaves
from shmreplay.data.nests import Nest
from shmreplay.data.ragged import Ragged
from shmreplay.data.row_format import NO_LEAVES, Payload, RowFormat, place_of, split_rows
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array, Lead
from shmreplay.engine.config import PLAIN_LEAVES, LeafOptions
from shmreplay.engine.items_config import ItemsConfig
from shmreplay.replay_sample import Padded, ReplaySample, SampleInfo

Source = _core.Source


class Format(abc.ABC):
    """`row` is what one row holds, and `output` what one sampled item looks like."""

    row: RowFormat
    output: Schema
    direct: _core.RowPacker | None = None
    """The packer of an item, if the core can write and read it with no help from Python."""
    batch_packer: _core.RowPacker | None = None
    """The packer of a sampled item, if the core can read a batch with no help from Python."""

    def payload(self, nest: Nest, lead: Lead = ()) -> Payload:
        return self.row.payload(nest, lead)

    @abc.abstractmethod
    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        """Copies the leaves of `output`, each with a batch axis; into `out`, if it is given."""

    def read(self, table: _core.Engine, pinned: _core.Pinned, *, unpickle: bool = True) -> Nest:
        """The data of a batch. Without `unpickle`, objects come as the bytes of their pickles."""
        return self.output.unflatten(self.gather(table, pinned, None, unpickle))

    def borrow(self, table: _core.Engine, pinned: _core.Pinned) -> list[ReplaySample]:
        """Returns an item each. A sequence's leaves are not contiguous, so they are copies."""
        leaves = self.gather(table, pinned, None, True)
        for leaf in leaves:
            _freeze(leaf)
        infos = zip(*(field.tolist() for field in pinned.info()), strict=True)
        return [
            ReplaySample(SampleInfo(*info), self.output.unflatten([leaf[row] for leaf in leaves]))
            for row, info in enumerate(infos)
        ]

    def _read_batches_natively(self, origins: list[tuple[Source, int | None]]) -> None:
        """Sets `batch_packer`, given each output leaf's source and the row's leaf that it is."""
        if self.row.variable:
            return
        output = self.output
        places = [
            place_of(spec, 0 if leaf is None else self.row.offsets[leaf], source)
            for spec, (source, leaf) in zip(output.specs, origins, strict=True)
        ]
        self.batch_packer = _core.RowPacker(output.numbers, places, output.flatten, output.coerce)

    def concatenate(self, batches: list[Nest]) -> Nest:
        columns = zip(*map(self.output.flatten, batches), strict=True)
        return self.output.unflatten([_concatenate(parts) for parts in columns])


class PlainFormat(Format):
    """An item is one row."""

    def __init__(self, schema: Schema, options: LeafOptions) -> None:
        self.row = RowFormat(schema, options)
        self.output = schema
        if self.row.fixed and not self.row.variable:
            self.batch_packer = self.row.packer
            self.direct = None if self.row.packed else self.row.packer

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        return self.row.gather(table, pinned.rows(), self.row.leaves, out, unpickle=unpickle)

    def borrow(self, table: _core.Engine, pinned: _core.Pinned) -> list[ReplaySample]:
        if self.row.viewable != self.row.fixed:
            return self._borrow_with_copies(table, pinned)
        samples = pinned.borrow(self.row.packer, bool(self.row.variable))
        if not self.row.variable:
            return samples
        return [
            ReplaySample(info, self.output.unflatten(self.row.join(*data)))
            for info, data in samples
        ]

    def _borrow_with_copies(self, table: _core.Engine, pinned: _core.Pinned) -> list[ReplaySample]:
        """Gives compressed and mutable leaves as read-only copies, and the others as views."""
        row = self.row
        copied = tuple(leaf for leaf in row.fixed if leaf not in row.viewable)
        copies = table.gather(row.list_packer(copied), pinned.rows(), None)
        for copy in copies:
            copy.flags.writeable = False
        samples = []
        borrowed = pinned.borrow(row.list_packer(row.viewable), True)
        for place, (info, (views, blob)) in enumerate(borrowed):
            values = dict(zip(row.viewable, views, strict=True))
            values.update(zip(copied, (copy[place, ...] for copy in copies), strict=True))
            leaves = row.join([values[leaf] for leaf in row.fixed], blob)
            samples.append(ReplaySample(info, self.output.unflatten(leaves)))
        return samples


class DescribedFormat(Format):
    """With no signature, an item is a blob that describes itself, and a batch is a list."""

    row = NO_LEAVES
    output = Schema(Spec((), object))

    def payload(self, nest: Nest, lead: Lead = ()) -> Payload:
        # A tuple is more likely a nest of batched leaves, which must not be taken for items.
        if lead and not isinstance(nest, list):
            raise TypeError(
                f"with no signature, extend takes a list of items, not a {type(nest).__name__}"
            )
        items, lead = split_rows(nest, lead, "the items")
        return Payload(self.row.packer, [], lead, [described.encode(item) for item in items])

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        return [described.decode_all(table.copy_blobs(pinned.rows()))]

    def borrow(self, table: _core.Engine, pinned: _core.Pinned) -> list[ReplaySample]:
        samples = pinned.borrow(self.row.packer, True)
        return [ReplaySample(info, described.decode(blob)) for info, (_, blob) in samples]


class WindowFormat(Format):
    def __init__(self, schema: Schema, items: ItemsConfig, options: LeafOptions) -> None:
        self.row = RowFormat(schema, options)
        self._items = items
        steps = _with_axis(schema, items.length)
        self.output = Schema(Padded(steps, Spec((items.length,), bool)) if items.pad else steps)
        origins: list[tuple[Source, int | None]] = [
            (Source.window, leaf) for leaf in self.row.leaves
        ]
        self._read_batches_natively([*origins, (Source.mask, None)] if items.pad else origins)

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        rows = pinned.window_rows()
        steps_out = out and out[: len(self.row.leaves)]
        leaves = self.row.gather(table, rows, self.row.leaves, steps_out, unpickle=unpickle)
        if self._items.pad:
            leaves.append(np.not_equal(rows, 0, out=out[-1] if out else None))
        return leaves


class EpisodeFormat(Format):
    def __init__(self, schema: Schema, options: LeafOptions) -> None:
        self.row = RowFormat(schema, options)
        self.output = Schema(_with_axis(schema, None))

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        rows, starts = pinned.episode_rows()
        steps = self.row.gather(table, rows, self.row.leaves, unpickle=unpickle)
        bounds = list(itertools.pairwise(starts.tolist()))
        return [
            Ragged([leaf[begin:end] for begin, end in bounds], spec)
            for leaf, spec in zip(steps, self.output.specs, strict=True)
        ]


class TransitionFormat(Format):
    """A row holds an observation, with the action and the extras of the step that led to it."""

    def __init__(self, schema: Schema, items: ItemsConfig, options: LeafOptions) -> None:
        step = schema.signature
        if not isinstance(step, dict) or set(step) - {"extras"} != {"observation", "action"}:
            raise ValueError(
                "the signature of a Transitions table is a dict of 'observation', 'action' and, "
                "optionally, 'extras'"
            )
        self.row = RowFormat(schema, options)
        observed = [leaf for leaf in self.row.leaves if schema.paths[leaf][0] == "observation"]
        stacked = _stacked_leaves(schema, observed, items)
        single = [leaf for leaf in observed if leaf not in stacked]
        acted = [leaf for leaf in self.row.leaves if schema.paths[leaf][0] != "observation"]
        specs = [
            Spec((items.frame_stack, *spec.shape), spec.dtype) if leaf in stacked else spec
            for leaf, spec in enumerate(schema.specs)
        ]
        step = schema.unflatten(specs)
        scalar = Spec((), "float32")
        self.output = Schema(
            {"observation": step["observation"], "action": step["action"]}
            | {"reward": scalar, "bootstrap_discount": scalar}
            | {"next_observation": step["observation"]}
            | step
        )
        places = {path: place for place, path in enumerate(self.output.paths)}
        self._scalar_places = (places["reward",], places["bootstrap_discount",])

        def part(leaves: list[int], field: str | None) -> tuple[tuple[int, ...], list[int]]:
            paths = [schema.paths[leaf] for leaf in leaves]
            return tuple(leaves), [places[(field or path[0], *path[1:])] for path in paths]

        # For each list of rows in gather(): the leaves to copy, and their places in the output.
        self._parts = {
            Source.observation_stack: part(sorted(stacked), "observation"),
            Source.observation: part(single, "observation"),
            Source.next_observation_stack: part(sorted(stacked), "next_observation"),
            Source.next_observation: part(single, "next_observation"),
            Source.action: part(acted, None),
        }
        origins: dict[int, tuple[Source, int | None]] = {
            places["reward",]: (Source.reward, None),
            places["bootstrap_discount",]: (Source.bootstrap_discount, None),
        }
        for source, (leaves, own_places) in self._parts.items():
            for leaf, place in zip(leaves, own_places, strict=True):
                origins[place] = (source, leaf)
        self._read_batches_natively([origins[place] for place in range(len(origins))])

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        now, later, actions, *scalars = pinned.transition_rows()
        result: list[Any] = [None] * len(self.output.specs)
        row_lists = (now, now[:, -1], later, later[:, -1], actions)
        for rows, (leaves, places) in zip(row_lists, self._parts.values(), strict=True):
            if leaves:
                targets = out and [out[place] for place in places]
                found = self.row.gather(table, rows, leaves, targets, unpickle=unpickle)
                for place, values in zip(places, found, strict=True):
                    result[place] = values
        for place, values in zip(self._scalar_places, scalars, strict=True):
            result[place] = values
            if out:
                out[place][...] = values
        return result


def make_format(
    schema: Schema | None, items: ItemsConfig | None, options: LeafOptions = PLAIN_LEAVES
) -> Format:
    if schema is None:
        return DescribedFormat()
    if items is None:
        return PlainFormat(schema, options)
    if items.kind == "episodes":
        return EpisodeFormat(schema, options)
    if items.kind == "windows":
        return WindowFormat(schema, items, options)
    return TransitionFormat(schema, items, options)


def _with_axis(schema: Schema, size: int | None) -> Nest:
    return schema.unflatten([Spec((size, *spec.shape), spec.dtype) for spec in schema.specs])


def _stacked_leaves(schema: Schema, observed: list[int], items: ItemsConfig) -> set[int]:
    if items.frame_stack is None or items.stacked is None:
        return set(observed) if items.frame_stack else set()
    return set(select_leaves(schema, items.stacked, "stacked", root=("observation",)))


def _concatenate(parts: tuple[Any, ...]) -> Any:
    if isinstance(parts[0], np.ndarray):
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        return np.concatenate(parts, out=_core.empty_batch(shape, parts[0].dtype))
    joined = list(itertools.chain.from_iterable(parts))
    return Ragged(joined, parts[0].spec) if isinstance(parts[0], Ragged) else joined


def _freeze(leaf: Any) -> None:
    if isinstance(leaf, Ragged):
        for part in leaf:
            _freeze(part)
    else:
        leaf.flags.writeable = False
