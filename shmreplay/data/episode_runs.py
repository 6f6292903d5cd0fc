"""Reading a sequence table's steps as runs of episodes, live or from a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from shmreplay.data import stretches
from shmreplay.data.formats import Format, TransitionFormat
from shmreplay.data.run_formats import RunBatch, StepRuns, TransitionRuns
from shmreplay.data.spec import fixed_bytes
from shmreplay.data.stretches import ItemSource, KeyBlock, Stretch, StretchFinder
from shmreplay.data.values import Array
from shmreplay.engine.config import TableConfig

MOST_RUN_STEPS = 1 << 18
MOST_RUN_BYTES = 1 << 30

_BATCH_STEPS = 1 << 14
_BATCH_BYTES = 4 << 20


def check_has_episodes(config: TableConfig, item_format: Format | None) -> None:
    """Raises ValueError unless the table keeps whole steps."""
    if config.items is None:
        raise ValueError(
            f"table {config.name!r} has no items=, so it holds single items and no episodes; read "
            "them with get(keys()), or export them without --episodes"
        )
    if not isinstance(item_format, TransitionFormat):
        return
    if config.items.length > 1 and item_format.layout.reward_leaf is None:
        raise ValueError(
            f"table {config.name!r} keeps only the sums of {config.items.length} rewards, so its "
            "steps cannot be read back; declare it with Transitions(..., keep_rewards=True)"
        )


class RunReader:
    """Reads the runs of the items that were listed, and that the source still has at their turn.

    Args:
        blob_bytes: The mean size of a step's leaves of varying size.
    """

    def __init__(
        self, source: ItemSource, config: TableConfig, item_format: Format, blob_bytes: int
    ) -> None:
        assert config.items
        self._source = source
        self._runs: StepRuns | TransitionRuns
        if isinstance(item_format, TransitionFormat):
            self._runs, item_steps = TransitionRuns(item_format.layout), 1
        else:
            self._runs = StepRuns(item_format.row.schema)
            item_steps = min(config.items.stride, config.items.length)
        self.output = self._runs.output
        """The schema of one step of a run."""
        step_bytes = max(1, sum(map(fixed_bytes, self.output.specs)) + blob_bytes)
        self._batch_steps = min(_BATCH_STEPS, _BATCH_BYTES // step_bytes)
        most_steps = min(MOST_RUN_STEPS, MOST_RUN_BYTES // step_bytes)
        self._finder = StretchFinder(self._runs.describe, item_steps, most_steps)
        self._before_cuts: dict[int, Array] = {}  # by episode: the last item that was read

    def batches(self, blocks: list[KeyBlock]) -> Iterator[RunBatch]:
        """Yields the runs of the listed items, oldest first. It holds no item meanwhile."""
        for group in self._groups(self._finder.find(self._source, blocks)):
            batch = self._read(group)
            if batch and len(batch.lengths):
                yield batch

    def _groups(self, found: Iterable[Stretch]) -> Iterator[list[Stretch]]:
        """Groups the stretches that are read together. One that was cut ends its group."""
        group: list[Stretch] = []
        steps = 0
        for stretch in found:
            group.append(stretch)
            steps += stretch.steps
            if steps >= self._batch_steps or stretch.is_cut:
                yield group
                group, steps = [], 0
        if group:
            yield group

    def _read(self, group: list[Stretch]) -> RunBatch | None:
        """Reads what is left of the stretches. Where items have gone, one makes several runs."""
        keys = np.frombuffer(b"".join(stretch.key_bytes for stretch in group), np.int64)
        with self._source.hold(keys) as held:
            records = self._runs.describe(held)
            if len(records) == 0:
                return None
            is_joined = np.append(False, stretches.continues(records[:-1], records[1:]))
            lowest_ids = self._lowest_ids(records, is_joined)
            if group[-1].is_cut:
                self._before_cuts[int(records["episode"][-1])] = records[-1].copy()
            return self._runs.read(held, lowest_ids, records["last_place"], ~is_joined)

    def _lowest_ids(self, records: Array, is_joined: Array) -> Array:
        """Returns for each item the id of its first step that no earlier item has given."""
        lowest: Array = records["first_id"].copy()
        shares_steps = is_joined[1:] & stretches.overlaps(records[:-1], records[1:])
        lowest[1:][shares_steps] = records["last_id"][:-1][shares_steps] + 1
        if not self._before_cuts:
            return lowest
        for item in np.flatnonzero(~is_joined).tolist():
            before = self._before_cuts.pop(int(records["episode"][item]), None)
            if before is not None and stretches.overlaps(before, records[item]):
                lowest[item] = before["last_id"] + 1 - self._runs.shared_rows
        return lowest
