"""How each kind of table turns pinned items into the data of a batch."""

from __future__ import annotations

import abc
import itertools
from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core
from shmreplay.data import described
from shmreplay.data.nests import Nest, is_namedtuple
from shmreplay.data.ragged import Ragged
from shmreplay.data.row_format import NO_LEAVES, Payload, RowFormat, place_of, split_rows
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec
from shmreplay.data.transition_layout import TransitionLayout
from shmreplay.data.transition_steps import LaterSteps, read_observations
from shmreplay.data.values import Array, Lead
from shmreplay.engine.config import PLAIN_LEAVES, LeafOptions
from shmreplay.engine.items_config import ItemsConfig
from shmreplay.replay_sample import Padded, ReplaySample, SampleInfo

Source = _core.Source


class Origin(NamedTuple):
    """Where a leaf of a batch comes from."""

    source: Source
    leaf: int | None = None
    """Of the row, if it comes from rows."""
    stretches: int = 1
    """In how many stretches of memory each frame lies, if it is a stack."""


class Format(abc.ABC):
    """`schema` is what was declared, `row` what one row holds, and `output` a sampled item.

    Only in a `Transitions` table can the schema of a row differ from the declared one.
    """

    schema: Schema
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

    def _read_batches_natively(self, origins: list[Origin]) -> None:
        """Sets `batch_packer`, given the origin of each leaf of `output`."""
        if self.row.variable:
            return
        output = self.output
        places = [
            (*place_of(spec, 0 if leaf is None else self.row.offsets[leaf], source), stretches)
            for spec, (source, leaf, stretches) in zip(output.specs, origins, strict=True)
        ]
        self.batch_packer = _core.RowPacker(output.numbers, places, output.flatten, output.coerce)

    def concatenate(self, batches: list[Nest]) -> Nest:
        columns = zip(*map(self.output.flatten, batches), strict=True)
        return self.output.unflatten([_concatenate(parts) for parts in columns])


class PlainFormat(Format):
    """An item is one row."""

    def __init__(self, schema: Schema, options: LeafOptions) -> None:
        self.row = RowFormat(schema, options)
        self.schema = self.output = schema
        if self.row.fixed and not self.row.variable:
            self.batch_packer = self.row.packer
            self.direct = None if self.row.packed else self.row.packer

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        return self.row.gather(table, pinned.rows(), self.row.leaves, out, unpickle=unpickle)

    def borrow(self, table: _core.Engine, pinned: _core.Pinned) -> list[ReplaySample]:
        if self.row.copied:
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
        copies = table.gather(row.list_packer(row.copied), pinned.rows(), None)
        for copy in copies:
            copy.flags.writeable = False
        samples = []
        borrowed = pinned.borrow(row.list_packer(row.viewable), True)
        for place, (info, (views, blob)) in enumerate(borrowed):
            values = dict(zip(row.viewable, views, strict=True))
            values.update(zip(row.copied, (copy[place, ...] for copy in copies), strict=True))
            leaves = row.join([values[leaf] for leaf in row.fixed], blob)
            samples.append(ReplaySample(info, self.output.unflatten(leaves)))
        return samples


class DescribedFormat(Format):
    """With no signature, an item is a blob that describes itself, and a batch is a list."""

    row = NO_LEAVES
    schema = NO_LEAVES.schema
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
        self.schema = schema
        self._items = items
        steps = _with_axis(schema, items.length)
        self.output = Schema(Padded(steps, Spec((items.length,), bool)) if items.pad else steps)
        origins = [Origin(Source.window, leaf) for leaf in self.row.leaves]
        self._read_batches_natively([*origins, Origin(Source.mask)] if items.pad else origins)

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
        self.schema = schema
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
    """An item is a run of rows, which `transition_layout` describes."""

    def __init__(self, schema: Schema, items: ItemsConfig, options: LeafOptions) -> None:
        self.schema = schema
        self.layout = layout = TransitionLayout(schema, items, options)
        self.row = layout.row
        self.output = Schema(self._sampled_item())
        self._places = {path: place for place, path in enumerate(self.output.paths)}
        paths = layout.written.schema.paths
        self._sums_rows = items.length > 1 and not layout.runs_have_rewards
        reads_reward = items.length == 1 and not layout.runs_have_rewards
        acted = ("action", "extras", "reward") if reads_reward else ("action", "extras")
        # The leaves of the action's row are read together, so that an update is seen whole.
        self._acted = tuple(leaf for leaf, path in enumerate(paths) if path[0] in acted)
        self._acted_places = [self._places[paths[leaf]] for leaf in self._acted]
        self._observed = {
            name: (leaves, [self._places[(name, *paths[leaf][1:])] for leaf in leaves])
            for name, leaves in (
                ("observation", layout.observed),
                ("next_observation", layout.observed),
                ("future_observation", layout.future),
            )
        }
        # The core reads no value of a row to find other rows, or to add it up.
        if not self._sums_rows and not (items.future is not None and items.stack_axis is not None):
            self._read_batches_natively(self._origins())

    def _sampled_item(self) -> Nest:
        layout, written = self.layout, self.layout.written
        specs = [layout.sampled_spec(leaf) for leaf in written.leaves]
        step = written.schema.unflatten(specs)
        item = {"observation": step["observation"], "action": step["action"]}
        item |= {"reward": layout.reward, "bootstrap_discount": Spec((), "float32")}
        item |= {"next_observation": step["observation"]} | step
        if layout.items.future is not None:
            future = set(layout.future)
            chosen = [spec if leaf in future else None for leaf, spec in enumerate(specs)]
            goal = _only_specs(written.schema.unflatten(chosen)["observation"])
            item |= {"future_observation": goal, "future_offset": Spec((), "int32")}
        return item

    def _origins(self) -> list[Origin]:
        origins = {
            self._places[name,]: Origin(getattr(Source, name))
            for name in ("reward", "bootstrap_discount", "future_offset")
            if (name,) in self._places
        }
        for leaf, place in zip(self._acted, self._acted_places, strict=True):
            origins[place] = Origin(Source.action, leaf)
        for name, (leaves, places) in self._observed.items():
            for leaf, place in zip(leaves, places, strict=True):
                source = getattr(Source, f"{name}_stack" if leaf in self.layout.stacked else name)
                origins[place] = Origin(source, leaf, self.layout.stretches(leaf))
        return [origins[place] for place in range(len(origins))]

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        layout = self.layout
        now, later, actions, rewards, discounts = pinned.transition_rows()
        stacks = {"observation": now, "next_observation": later}
        computed = {"bootstrap_discount": np.abs(discounts)}  # a run may keep -0.0
        if layout.runs_have_rewards:
            computed["reward"] = rewards
        if self._sums_rows:
            computed["reward"] = LaterSteps(layout, self.row, table, pinned).sum_rewards()
        if layout.items.future is not None:
            steps = LaterSteps(layout, self.row, table, pinned)
            offsets = steps.draw_offsets()
            stacks["next_observation"] = steps.stack_rows(np.ones_like(offsets))
            stacks["future_observation"] = steps.stack_rows(offsets)
            computed["future_offset"] = offsets.astype(np.int32)

        found: dict[int, Any] = {}
        for name, rows in stacks.items():
            leaves, places = self._observed[name]
            targets = out and [out[place] for place in places]
            values = read_observations(
                layout, self.row, table, rows, leaves, targets, unpickle=unpickle
            )
            found.update(zip(places, values, strict=True))
        targets = out and [out[place] for place in self._acted_places]
        values = self.row.gather(table, actions, self._acted, targets, unpickle=unpickle)
        found.update(zip(self._acted_places, values, strict=True))
        for name, array in computed.items():
            place = self._places[name,]
            found[place] = array
            if out:
                out[place][...] = array
        return [found[place] for place in range(len(found))]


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


def _only_specs(nest: Nest) -> Nest:
    """Leaves out the parts of a nest that hold no spec. In a tuple or a list they become None."""
    if isinstance(nest, dict):
        children = {key: _only_specs(child) for key, child in nest.items()}
        return {key: child for key, child in children.items() if child is not None} or None
    if not isinstance(nest, tuple | list):
        return nest
    parts = [_only_specs(child) for child in nest]
    if all(part is None for part in parts):
        return None
    kind: Any = type(nest)
    return tuple.__new__(kind, parts) if is_namedtuple(nest) else kind(parts)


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
