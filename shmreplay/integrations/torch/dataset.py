"""A table as an iterable of tensor batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shmreplay import _core
from shmreplay.common.arguments import seconds, whole_number
from shmreplay.handle.batches import Batches, PrefetchedBatches
from shmreplay.handle.table_handle import TableHandle, attach
from shmreplay.integrations.torch.tensors import Device, to_tensors
from shmreplay.integrations.torch.uploads import Uploads, receive
from shmreplay.replay_sample import ReplaySample

_CUDA_PREFETCH = 2


class ReplayDataset(IterableDataset[ReplaySample]):
    """Yields what `handle.batches` does, through `to_tensors`, until the table is finished.

    Iterate over it, or give it to `DataLoader(dataset, batch_size=None)`. `prefetch` is by default
    2 for a CUDA device, whose batches go through pinned memory on a stream of their own, else 0.
    """

    def __init__(
        self,
        table: TableHandle | str,
        batch_size: int,
        *,
        device: Device | None = None,
        prefetch: int | None = None,
        fill: Any = None,
        drop_last: bool = False,
        timeout: float | None = None,
    ) -> None:
        self._batch_size, self._timeout = _core.batch_size(batch_size), seconds(timeout)
        self._device = None if device is None else torch.device(device)
        self._on_cuda = self._device is not None and self._device.type == "cuda"
        if self._on_cuda and not torch.cuda.is_available():
            raise ValueError(f"device is {device!r}, and torch finds no CUDA device")
        if prefetch is None:
            prefetch = _CUDA_PREFETCH if self._on_cuda else 0
        self._prefetch = whole_number("prefetch", prefetch, 0)
        self._fill, self._drop_last = fill, drop_last
        self._handle = table if isinstance(table, TableHandle) else attach(table)

    def __iter__(self) -> TensorBatches:
        handle, device, fill = self._handle, self._device, self._fill
        if device is not None and device.type != "cpu" and get_worker_info() is not None:
            raise ValueError(
                f"a DataLoader worker cannot deliver to {device}; iterate over the dataset itself, "
                "which prefetches, or omit device= and use DataLoader(pin_memory=True)"
            )
        if device is None or not self._on_cuda:
            batches = handle.batches(
                self._batch_size,
                prefetch=self._prefetch,
                drop_last=self._drop_last,
                timeout=self._timeout,
            )
            return TensorBatches(batches, lambda batch: to_tensors(batch, device, fill=fill))
        uploads = Uploads(handle, self._batch_size, self._drop_last, self._timeout, device, fill)
        ahead = self._prefetch
        return TensorBatches(PrefetchedBatches(uploads, ahead) if ahead else uploads, receive)


class TensorBatches(Iterator[ReplaySample]):
    """Not a generator, which a timeout would end, and with it the items drawn so far."""

    def __init__(
        self, batches: Batches | PrefetchedBatches, deliver: Callable[[ReplaySample], ReplaySample]
    ) -> None:
        self._batches, self._deliver = batches, deliver

    def __next__(self) -> ReplaySample:
        return self._deliver(next(self._batches))

    def close(self) -> None:
        """Ends any prefetching, and drops what it has drawn."""
        self._batches.close()
