"""The draws behind one iterator of a dataset."""

from __future__ import annotations

import numpy as np

from shmreplay import _core
from shmreplay.data.spec import Spec
from shmreplay.errors import DeadlineExceededError, TableFinishedError
from shmreplay.handle.table_handle import TableHandle
from shmreplay.replay_sample import ReplaySample, SampleInfo
from shmreplay.reverb import forms

INFO_SPEC = SampleInfo(*(Spec((), dtype) for dtype in SampleInfo.tf_dtypes()))

_KEY_DTYPE = np.dtype(np.uint64)
_new = tuple.__new__  # a namedtuple's own constructor is written in Python


class Sampler:
    """Draws for one iterator, under Reverb's rules for ending: a timeout, or `max_samples`."""

    def __init__(self, handle: TableHandle, timeout: float | None, most: int) -> None:
        self.attachment = handle._attached()
        self.random = handle._random
        self._timeout = timeout
        self._left = most

    def draw(self, most: int) -> _core.Pinned:
        """Draws from 1 to `most` items, or raises TableFinishedError at the dataset's end."""
        pinned = self._wait_for_some(min(most, self._left)) if self._left else None
        if pinned is None:
            self._left = 0
            raise TableFinishedError
        self._left -= len(pinned)
        return pinned

    def _wait_for_some(self, most: int) -> _core.Pinned | None:
        """Returns None if the dataset's timeout passes with no item."""
        return self._draw_some(most, self._timeout)

    def _draw_some(self, count: int, timeout: float | None) -> _core.Pinned | None:
        """Waits for that many items, and then makes do with fewer. None if there is not one."""
        core = self.attachment.core
        while count > 0:
            try:
                return forms.draw(core, self.random, count, timeout, piecewise=True)
            except DeadlineExceededError:
                count //= 2
                timeout = 0
        return None

    def read_if_ready(self, packer: _core.RowPacker, count: int) -> ReplaySample | None:
        """Reads exactly `count` items in one call, or returns None where `draw` is needed."""
        if count > self._left:
            return None
        table = (self.attachment.core, self.random, packer)
        try:
            batch = _core.sample_ready((table,), [count], None, 0, None)
        except DeadlineExceededError:  # the lock's holder is stopped; the timeout is for `draw`
            return None
        if batch is None:
            return None
        self._left -= count
        info, data = batch
        return _new(ReplaySample, (reverb_info(info), data))


def reverb_info(info: SampleInfo) -> SampleInfo:
    """Gives the keys Reverb's type."""
    key, probability, table_size, priority, times_sampled = info
    return _new(
        SampleInfo, (key.view(_KEY_DTYPE), probability, table_size, priority, times_sampled)
    )
