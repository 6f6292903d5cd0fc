"""What a shard reads and sends for one view, and how the reader makes a batch of that."""

from __future__ import annotations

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
from shmreplay.replay_sample import INFO_DTYPES, ReplaySample, SampleInfo

if TYPE_CHECKING:
    from shmreplay.integrations.ray.links import Call, Link


class ShardReads(Format):
    """A batch's data is here a list: the view's leaves, each item's version, and its shard's era.

    By those two a reader finds the items that it holds, and that have since expired or been reset.
    """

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
        self._item_bytes = sum(np.dtype(dtype).itemsize for dtype in INFO_DTYPES)
        self._item_bytes += sum(fixed_bytes(spec) for spec in specs if is_fixed(spec))

    def ask(self, link: Link, operation: str, count: int, which: Any) -> Call:
        """Begins to read so many items: those that a seed draws, or those of some keys."""
        size = count * self._item_bytes
        return link.start(operation, self.request, count, which, reply_bytes=size)

    def gather(
        self, table: _core.Engine, pinned: _core.Pinned, out: list[Array] | None, unpickle: bool
    ) -> list[Any]:
        leaves = self.shown.gather(table, pinned, None, unpickle)
        if self._versions:
            (steps,) = self._versions.gather(table, pinned, None, True)
            if self.items and self.items.kind != "transitions":
                steps = np.array([own.min() for own in steps], self.output.specs[-2].dtype)
            # Of a stacked observation, the newest frame is the transition's first step.
            leaves.append(steps if steps.ndim == 1 else steps[:, -1].copy())
        return leaves

    def read(self, table: _core.Engine, pinned: _core.Pinned, *, unpickle: bool = True) -> Any:
        """Returns the columns of a batch. Arrays travel as bytes, which pickle much faster."""
        columns = [*pinned.info(), *self.gather(table, pinned, None, unpickle)]
        return [as_bytes(it) if _is_numbers(it) else it for it in columns]

    def decode(self, call: Call, columns: list[Any]) -> ReplaySample:
        info = SampleInfo(*map(np.frombuffer, columns, INFO_DTYPES))
        count = len(info.key)
        leaves = [
            np.ndarray((count, *spec.shape), spec.dtype, it) if is_fixed(spec) else it  # type: ignore[arg-type]
            for it, spec in zip(columns[len(info) :], self.output.specs, strict=False)
        ]
        return ReplaySample(info, [*leaves, np.full(count, call.era)])

    def show(self, batch: ReplaySample) -> ReplaySample:
        output = self.shown.output
        return ReplaySample(batch.info, output.unflatten(batch.data[: len(output.specs)]))


def as_bytes(array: Array) -> pickle.PickleBuffer:
    return pickle.PickleBuffer(array.reshape(-1).view(np.uint8))  # type: ignore[arg-type]


def _is_numbers(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject
