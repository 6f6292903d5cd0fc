"""What a shard reads and sends for one view, and how the reader makes a batch of that."""

from __future__ import annotations

import copy
import pickle
from typing import TYPE_CHECKING, Any

import numpy as np

from shmreplay import _core
from shmreplay.data import nests
from shmreplay.data.formats import Format
from shmreplay.data.reads import At
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, fixed_bytes, is_fixed
from shmreplay.data.values import Array
from shmreplay.data.views import View
from shmreplay.engine.config import TableConfig
from shmreplay.integrations.ray.stored_leaves import StoredLeaves
from shmreplay.replay_sample import INFO_DTYPES, ReplaySample, SampleInfo

if TYPE_CHECKING:
    from shmreplay.integrations.ray.links import Call, Link

_INFO_BYTES = sum(np.dtype(dtype).itemsize for dtype in INFO_DTYPES)
_MOST_DICTIONARIES = 16_384
"""That a handle keeps of one shard. Each call lists them."""


class ShardReads(Format):
    """A batch's data is here a list: the view's leaves, each item's version, and its shard's era.

    By those two a reader finds the items that it holds, and that have since expired or been reset.
    """

    known: Array | None = None
    """On a shard, if stored leaves are to be sent: the ids of the reader's dictionaries."""

    def __init__(self, config: TableConfig, table: Format, view: View) -> None:
        self.shown = view.format_for(table)
        """The format of what the user gets."""
        self.request = view
        """The view that the shards are asked for."""
        if view.reads is not None:
            # A flat list has the same leaves, and no class of the user's that a shard may lack.
            leaves: list[Any] = []
            nests.transform(view.reads, lambda _, read: leaves.append(read))
            self.request = View.of(config, leaves, view.n_step, view.discount)
        self.items, self._versions, specs = config.items, None, [*self.shown.output.specs]
        if config.version is not None:
            version: Any = config.version
            if config.items and config.items.kind == "windows":
                version = At(version, range(config.items.length))
            self._versions = View.of(config, version, None, None).format_for(table)
            specs.append(Spec((), self._versions.output.specs[0].dtype))
        self.output = Schema([*specs, Spec((), "int64")])
        self._stored = StoredLeaves(table, view, self.shown) if config.compress else None
        fixed = sum(fixed_bytes(spec) for spec in specs if is_fixed(spec))
        self._item_bytes = _INFO_BYTES + (fixed // 8 if self._stored else fixed)
        """A guess, where it depends on the items."""
        self._varies = bool(self._stored) or not all(map(is_fixed, specs))

    def ask(self, link: Link, operation: str, count: int, which: Any) -> Call:
        """Begins to read so many items: those that a seed draws, or those of some keys."""
        held = link.dictionaries
        known = np.array(list(held), np.uint64) if self._stored and not link.attachment else None
        size = count * self._item_bytes
        call = link.start(operation, self.request, known, count, which, reply_bytes=size)
        call.dictionaries = held
        return call

    def for_reader(self, known: Array | None) -> ShardReads:
        other = self if known is None else copy.copy(self)
        other.known = known
        return other

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        """Gives the items' versions, if they have any."""
        if not self._versions:
            return []
        (steps,) = self._versions.gather(table, pinned, None, True)
        if self.items and self.items.kind != "transitions":
            return [np.array([own.min() for own in steps], self.output.specs[-2].dtype)]
        # Of a stacked observation, the newest frame is the transition's first step.
        return [steps if steps.ndim == 1 else steps[:, -1]]

    def read(self, table: _core.Engine, pinned: _core.Pinned, *, unpickle: bool = True) -> Any:
        """Returns what is sent: the info, the versions, and the leaves as they are or as stored."""
        info, versions = list(map(_sent, pinned.info())), self.gather(table, pinned, None, True)
        if self._stored and self.known is not None:
            return info, versions, self._stored.pack(table, pinned, self.known)
        return info, versions, list(map(_sent, self.shown.gather(table, pinned, None, True)))

    def decode(self, call: Call, sent: tuple[Any, ...]) -> ReplaySample:
        columns, versions, leaves = sent
        info, known = SampleInfo(*map(np.frombuffer, columns, INFO_DTYPES)), call.dictionaries
        count, before = len(info.key), len(known)
        if self._stored and isinstance(leaves, tuple):
            leaves = self._stored.unpack(leaves, count, known)
        else:
            leaves = [
                np.ndarray((count, *spec.shape), spec.dtype, it) if is_fixed(spec) else it  # type: ignore[arg-type]
                for it, spec in zip(leaves, self.shown.output.specs, strict=True)
            ]
        if len(known) > before and (
            len(known) > _MOST_DICTIONARIES
            or sum(map(len, list(known.values()))) > call.link.most_dictionary_bytes
        ):
            call.link.dictionaries = {}  # Many have left the table. Calls under way keep theirs.
        if self._varies and call.reply_bytes and count:
            self._item_bytes = int(1.25 * call.reply_bytes / count)
        return ReplaySample(info, [*leaves, *versions, np.full(count, call.era)])

    def show(self, batch: ReplaySample) -> ReplaySample:
        output = self.shown.output
        return ReplaySample(batch.info, output.unflatten(batch.data[: len(output.specs)]))


def _sent(leaf: Any) -> Any:
    """Arrays of numbers travel as bytes, which pickle several times faster."""
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return pickle.PickleBuffer(leaf.reshape(-1).view(np.uint8).data)
    return leaf
