"""How each kind of table turns pinned items into the data of a batch."""

from __future__ import annotations

import abc
import copy
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.data import described
from shmreplay.data.nests import Nest, is_namedtuple
from shmreplay.data.plans import Origin, Plan, Read, Reading, Selection
from shmreplay.data.ragged import Ragged, concatenate, cut
from shmreplay.data.row_format import NO_LEAVES, Payload, RowFormat
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec
from shmreplay.data.transition_layout import TransitionLayout
from shmreplay.data.values import Array, Lead, split_rows
from shmreplay.engine.config import PLAIN_LEAVES, LeafOptions
from shmreplay.engine.items_config import ItemsConfig
from shmreplay.replay_sample import Padded, ReplaySample, SampleInfo

_WHOLE_EPISODE = Selection(())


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
    items: ItemsConfig | None = None
    reads: list[Read] | None = None
    """Where each leaf of a view comes from. For the plain sample, see `plain_reads`."""

    def __init__(self) -> None:
        self.views: dict[Any, Format] = {}
        """The formats of the latest views of a table that has this one: see `views.py`."""

    def plain_reads(self, n_step: int | None = None) -> list[Read]:
        """Says where each leaf of the plain sample comes from."""
        return [Read(Selection(), leaf) for leaf in self.row.leaves]

    def reading(self, output: Schema, reads: list[Read]) -> Format:
        """Returns a format of the same rows, whose samples have those leaves."""
        other = copy.copy(self)
        other.views, other.reads = {}, reads
        other._follow(output, reads)
        return other

    def with_horizon(self, n_step: int, discount: float) -> Format:
        """Returns a format of the same leaves, for transitions."""
        raise NotImplementedError

    def _follow(self, output: Schema, reads: list[Read]) -> None:
        raise NotImplementedError

    def check(self, table: _core.Engine) -> None:  # noqa: B027 (most can read any item)
        """Raises ValueError if the table has items that this cannot read, and so none is drawn."""

    @property
    def written(self) -> RowFormat:
        """An item or a step, as writes bring it."""
        return self.row

    def payload(self, nest: Nest, lead: Lead = ()) -> Payload:
        return self.row.payload(nest, lead)

    def bind_insert(
        self, table: _core.Engine, random: _core.Random, while_waiting: Callable[[], None]
    ) -> Callable[[Nest, Any, float | None], int]:
        """Returns a function that inserts an item, given it, a priority and a timeout."""
        return table.bind_insert(random, self.row.packer, while_waiting)

    @abc.abstractmethod
    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        """Copies the leaves of `output`, each with a batch axis; into `out`, if it is given."""

    def read(self, table: _core.Engine, pinned: _core.Pinned, *, unpickle: bool = True) -> Nest:
        """The data of a batch. Without `unpickle`, objects come as the bytes of their pickles."""
        if self.batch_packer and unpickle:
            return pinned.read(self.batch_packer)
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

    def concatenate(self, batches: list[Nest]) -> Nest:
        columns = zip(*map(self.output.flatten, batches), strict=True)
        return self.output.unflatten([concatenate(parts) for parts in columns])


class PlainFormat(Format):
    """An item is one row."""

    def __init__(self, schema: Schema, options: LeafOptions) -> None:
        super().__init__()
        self.row = row = RowFormat(schema, options)
        self.schema = self.output = schema
        self._show(row.leaves)
        if row.leaves:
            self.direct = self.batch_packer = row.packer

    def _follow(self, output: Schema, reads: list[Read]) -> None:
        self.output = output
        self._show(tuple(read.leaf or 0 for read in reads))
        self.batch_packer = self.row.packer_as(output.numbers, self._leaves)

    def _show(self, leaves: tuple[int, ...]) -> None:
        """Sets which leaves of the row those of `output` are, and works out how to borrow them."""
        row, shown = self.row, set(leaves)
        self._leaves = leaves
        self._viewed = tuple(leaf for leaf in row.viewable if leaf in shown)
        self._copied = tuple(leaf for leaf in row.copied if leaf in shown)
        places = {leaf: n for n, leaf in enumerate(self._viewed + row.variable + self._copied)}
        self._sources = [places[leaf] for leaf in leaves]

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        return self.row.gather(table, pinned.rows(), self._leaves, out, unpickle=unpickle)

    def borrow(self, table: _core.Engine, pinned: _core.Pinned) -> list[ReplaySample]:
        """Gives compressed and mutable leaves as read-only copies, and the others as views."""
        row, copies = self.row, []
        for leaf in row.gather(table, pinned.rows(), self._copied) if self._copied else ():
            leaf.flags.writeable = False
            copies.append(_core.split_array(leaf, np.empty((len(leaf), 0), np.int64)))
        packers = row.list_packer(self._viewed), row.codec.packer
        return pinned.borrow(self.output.structure, self._sources, *packers, copies, pickle.loads)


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

    def bind_insert(
        self, table: _core.Engine, random: _core.Random, while_waiting: Callable[[], None]
    ) -> Callable[[Nest, Any, float | None], int]:
        packer, insert_any = self.row.packer, table.insert_any

        def insert(item: Nest, priority: Any, timeout: float | None) -> int:
            blobs = [described.encode(item)]
            return insert_any(random, packer, (), blobs, priority, timeout, 0, (), while_waiting)

        return insert

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        return [_core.gather_described(table, pinned.rows(), described.describe)]

    def borrow(self, table: _core.Engine, pinned: _core.Pinned) -> list[ReplaySample]:
        return pinned.borrow_described(described.describe)


class PlannedFormat(Format):
    """An item has several rows, of which a plan reads a fixed number."""

    _horizon: tuple[int, float] | None = None

    def _follow(self, output: Schema, reads: list[Read]) -> None:
        self.output, self._plan = output, self._plan_for(output, reads)
        self.batch_packer = self._plan.packer

    def _plan_for(self, output: Schema, reads: list[Read]) -> Plan:
        return Plan(self.row, output, reads)

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        return self._plan.gather(
            table, pinned.rows(), pinned.seed(), out, unpickle=unpickle, horizon=self._horizon
        )


class WindowFormat(PlannedFormat):
    items: ItemsConfig

    def __init__(self, schema: Schema, items: ItemsConfig, options: LeafOptions) -> None:
        super().__init__()
        self.row = RowFormat(schema, options)
        self.schema, self.items = schema, items
        steps = _with_axis(schema, items.length)
        output = Schema(Padded(steps, Spec((items.length,), bool)) if items.pad else steps)
        self._follow(output, self.plain_reads())

    def plain_reads(self, n_step: int | None = None) -> list[Read]:
        window = Selection(range(self.items.length), zero_padding=True)
        mask = [Read(window, reading=Reading.mask)] * self.items.pad
        return [Read(window, leaf) for leaf in self.row.leaves] + mask


class EpisodeFormat(Format):
    """A leaf has all of an episode's steps, or in a view those that a plan reads."""

    def __init__(self, schema: Schema, items: ItemsConfig, options: LeafOptions) -> None:
        super().__init__()
        self.row = RowFormat(schema, options)
        self.schema, self.items = schema, items
        self._follow(Schema(_with_axis(schema, None)), self.plain_reads())

    def plain_reads(self, n_step: int | None = None) -> list[Read]:
        return [Read(_WHOLE_EPISODE, leaf) for leaf in self.row.leaves]

    def _follow(self, output: Schema, reads: list[Read]) -> None:
        self.output = output
        self._whole = {
            n: read.leaf or 0 for n, read in enumerate(reads) if read.selection == _WHOLE_EPISODE
        }
        others = [n for n in range(len(reads)) if n not in self._whole]
        planned = Schema([output.specs[n] for n in others]) if self._whole else output
        self._plan = Plan(self.row, planned, [reads[n] for n in others])
        self.batch_packer = None if self._whole else self._plan.packer

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        leaves = []
        if self._plan.outputs:
            leaves = self._plan.gather(table, pinned.rows(), 0, out, unpickle=unpickle)
        if not self._whole:
            return leaves
        rows, starts = pinned.episode_rows()
        lengths = (starts[1:] - starts[:-1]).view(np.int64)
        steps = self.row.gather(table, rows, tuple(self._whole.values()), unpickle=unpickle)
        for place, leaf in zip(self._whole, steps, strict=True):
            leaves.insert(place, cut(leaf, lengths, self.output.specs[place]))
        return leaves


class TransitionFormat(PlannedFormat):
    """`transition_layout` describes its rows."""

    items: ItemsConfig

    def __init__(self, schema: Schema, items: ItemsConfig, options: LeafOptions) -> None:
        super().__init__()
        self.schema, self.items = schema, items
        self.layout = TransitionLayout(schema, items, options)
        self.row = self.layout.row
        self.output = Schema(self._sampled_item())
        self._follow(self.output, self.plain_reads())

    def plain_reads(self, n_step: int | None = None) -> list[Read]:
        return [self._read_of(n_step or self.items.length, *path) for path in self.output.paths]

    def _plan_for(self, output: Schema, reads: list[Read]) -> Plan:
        single = (self.layout.reward_leaf, Reading.leaf)
        has_single = any((read.leaf, read.reading) == single for read in reads)
        return Plan(self.row, output, reads, self.items.length, self.items.discount, has_single)

    def with_horizon(self, n_step: int, discount: float) -> Format:
        other = object.__new__(TransitionFormat)  # this may run for each batch, and copy() is slow
        other.__dict__ = self.__dict__.copy()
        other._horizon = (n_step, discount)
        other.batch_packer = self.batch_packer and self.batch_packer.with_horizon(n_step, discount)
        return other

    def check(self, table: _core.Engine) -> None:
        packer = self.batch_packer or self._plan.list_packer_for(self._horizon)
        packer.check(table)

    @property
    def written(self) -> RowFormat:
        return self.layout.written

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

    def _read_of(self, n_step: int, field: Any, *path: Any) -> Read:
        """Says where a leaf of the sampled item comes from."""
        layout = self.layout
        # The row after an observation's has the step that leaves it.
        first_step = Selection((1,))
        horizon = Selection(origin=Origin.horizon)
        goal = Selection(origin=Origin.goal)
        if field == "bootstrap_discount":
            return Read(horizon, reading=Reading.bootstrap_discount)
        if field == "future_offset":
            return Read(goal, reading=Reading.goal_offset)
        if field == "reward" and n_step > 1:
            return Read(horizon, layout.reward_leaf, Reading.discounted_sum)
        observed = {
            "observation": Selection(),
            "next_observation": horizon if n_step > 1 else first_step,
            "future_observation": goal,
        }
        if field in observed:
            return layout.read_observed(layout.leaves[("observation", *path)], observed[field])
        return Read(first_step, layout.leaves[(field, *path)])


def make_format(
    schema: Schema | None, items: ItemsConfig | None, options: LeafOptions = PLAIN_LEAVES
) -> Format:
    if schema is None:
        return DescribedFormat()
    if items is None:
        return PlainFormat(schema, options)
    if items.kind == "episodes":
        return EpisodeFormat(schema, items, options)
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


def _freeze(leaf: Any) -> None:
    if isinstance(leaf, Ragged):
        for part in leaf:
            _freeze(part)
    else:
        leaf.flags.writeable = False
