"""The source of batches behind one iterator of a dataset, and the iterator of its batches."""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from shmreplay import _core
from shmreplay.common import forks
from shmreplay.common.arguments import Deadline
from shmreplay.data.nests import Nest
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array
from shmreplay.errors import DeadlineExceededError, TableFinishedError
from shmreplay.handle.batches import Batches
from shmreplay.handle.sources import LocalSource, PartialBatch
from shmreplay.replay_sample import ReplaySample, SampleInfo
from shmreplay.reverb import forms, leaves, reading
from shmreplay.reverb.dataset import DatasetIterator

if TYPE_CHECKING:
    from shmreplay.reverb.sampling_datasets import SampleDataset

INFO_SPEC = SampleInfo(*(Spec((), dtype) for dtype in SampleInfo.tf_dtypes()))
UNLIMITED = sys.maxsize

_KEY_DTYPE = np.dtype(np.uint64)
_new = tuple.__new__  # a namedtuple's own constructor is written in Python
# The part of a batch that a dropped iterator had drawn from a queue, for its dataset's next one.
# It is no attribute, so that no pickle of the dataset has it.
_leftovers: weakref.WeakKeyDictionary[SampleDataset, list[Any]] = weakref.WeakKeyDictionary()


class Sampler(LocalSource):
    """Draws items of any form, with the dataset's structure and specs.

    It ends by Reverb's rules, at a timeout or at `max_samples`, and then raises TableFinishedError.
    """

    def __init__(self, dataset: SampleDataset) -> None:
        handle = dataset._connection.table(dataset._table)
        super().__init__(handle._attached(), handle._random, _leftovers.setdefault(dataset, []))
        self._dataset, self._left = dataset, dataset._most
        self._structure = _core.Structure(dataset._numbers)

    def close(self) -> None:
        # Otherwise a remainder was dropped on request, or max_samples has counted these items.
        if self._left and self._dataset._most == UNLIMITED:
            super().close()
        self._left = 0

    def pin_some(self, most: int) -> _core.Pinned:
        """Draws from 1 to `most` items."""
        try:
            pinned = self._wait_for_some(min(most, self._left)) if self._left else None
        except TableFinishedError:
            pinned = None
        if pinned is None:
            self._left = 0
            raise TableFinishedError
        self._left -= len(pinned)
        return pinned

    def _wait_for_some(self, most: int) -> _core.Pinned | None:
        """Returns None if the dataset's timeout passes with no item."""
        return self._pin_up_to(most, self._dataset._timeout)

    def _pin_up_to(self, count: int, timeout: float | None) -> _core.Pinned | None:
        """Waits for that many items, and then makes do with fewer. None if there is not one."""
        while count > 0:
            try:
                return self.pin_piece(count, timeout, fitting_only=False)
            except DeadlineExceededError:
                count, timeout = count // 2, 0
        return None

    def read_if_ready(self, count: int) -> ReplaySample | None:
        """The usual case, and so the short way: a whole batch in one call, or None."""
        if count > self._left or not self._for_core or self._held.count or self._leftovers:
            return None
        try:
            batch = _core.sample_ready((self._for_core,), [count], None, 0, None)
        except DeadlineExceededError:  # the lock's holder is stopped, and so it takes a wait
            return None
        if batch is None:
            return None
        self._left -= count
        (key, probability, size, priority, times), data = batch
        info = _new(SampleInfo, (key.view(_KEY_DTYPE), probability, size, priority, times))
        return _new(ReplaySample, (info, data))

    def draw_piece(self, most: int, deadline: Deadline, while_waiting: Any = None) -> ReplaySample:
        pinned = self.pin_some(most)
        if self._for_core and forms.all_fit(pinned):
            data = self._core.gather(self._for_core[2], pinned.rows(), None)
        else:
            data = self._structure.unflatten(self._read(pinned))
        return ReplaySample(reverb_info(pinned), data)

    def _read(self, pinned: _core.Pinned) -> list[Array]:
        attachment, dataset = self.attachment, self._dataset
        if columns := reading.gather_alike(attachment, pinned, dataset._specs):
            item_format = attachment.format
            if item_format and item_format.direct and not item_format.row.variable:
                # From now on, the core can build a batch's data alone.
                packer = item_format.row.packer_as(dataset._numbers)
                self._for_core = (self._core, self._random, packer)
            return columns
        items = [dataset._elements(item)[0] for item in reading.read_items(attachment, pinned)]
        return list(map(leaves.stack, zip(*items, strict=True), dataset._names))

    def _concatenate(self, data: list[Nest]) -> Nest:
        columns = zip(*map(self._structure.flatten, data), strict=True)
        try:
            return self._structure.unflatten(list(map(np.concatenate, columns)))
        except ValueError:  # their shapes differ, so these pieces will never make a batch
            self._held = PartialBatch()
            raise


class TrajectoryBatches(Batches, DatasetIterator):
    """The handle's iterator, which also goes on after a fork."""

    def __init__(
        self, sampler: Sampler, size: int, drop_remainder: bool, timeout: float | None = None
    ) -> None:
        self._sampler, self._size = sampler, size
        self._arguments = (sampler, size, 0, drop_remainder, timeout)
        super().__init__(*self._arguments)

    def __next__(self) -> ReplaySample:
        if forks.pid != self._reader.pid:  # the lock and the pieces are the parent's
            self._sampler._held = PartialBatch()
            super().__init__(*self._arguments)
        with self._reader.in_use:
            return self._sampler.read_if_ready(self._size) or super().__next__()


def reverb_info(pinned: _core.Pinned) -> SampleInfo:
    """Gives the keys Reverb's type."""
    key, *others = pinned.info()
    return _new(SampleInfo, (key.view(_KEY_DTYPE), *others))
