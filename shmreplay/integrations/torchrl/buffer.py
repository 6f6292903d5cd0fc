"""The replay buffer."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import expand_as_right
from torchrl.envs.transforms import Compose

from shmreplay import _core
from shmreplay.common.arguments import real_number, seconds, whole_number
from shmreplay.data.spec import MOST_AXES
from shmreplay.data.values import Array
from shmreplay.handle.info import SelectorOptions
from shmreplay.handle.table_handle import TableHandle, attach
from shmreplay.integrations.torch.tensors import Device
from shmreplay.integrations.torchrl.tensordicts import to_nest, to_tensordict
from shmreplay.replay_sample import ReplaySample

_REDUCTIONS: dict[str, Any] = {"max": np.max, "min": np.min, "mean": np.mean, "median": np.median}
_USES_PRIORITIES = {"prioritized", "min_heap", "max_heap"}
_TABLE_FILE, _TRANSFORM_FILE = "table", "transform.pt"


class StorageInfo(NamedTuple):
    """What TorchRL's collectors and trainers read from a buffer's storage."""

    max_size: int
    device: torch.device | None


class ReplayBuffer:
    """Stands in for `TensorDictReplayBuffer` and its prioritized kind. The table holds all state.

    An index is an item's key. `item_ndim` is how many of a TensorDict's last batch dimensions an
    item keeps: 0 for steps, and 1 for trajectories. Writes flatten the dimensions before those.
    """

    shared = True
    """TorchRL's collectors ask this. Every copy, forked or pickled, is the same buffer."""

    def __init__(
        self,
        table: TableHandle | str,
        *,
        batch_size: int | None = None,
        item_ndim: int | None = None,
        priority_key: Any = "td_error",
        beta: float = 0.4,
        eps: float = 1e-8,
        reduction: str = "max",
        transform: Callable[[TensorDictBase], TensorDictBase] | None = None,
        device: Device | None = None,
        timeout: float | None = None,
    ) -> None:
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {list(_REDUCTIONS)}, not {reduction!r}")
        self.batch_size = None if batch_size is None else _core.batch_size(batch_size)
        self.priority_key, self.beta = priority_key, real_number("beta", beta)
        self._eps, self._reduction = real_number("eps", eps), reduction
        self._timeout = seconds(timeout)
        self.handle = table if isinstance(table, TableHandle) else attach(table)
        config = self.handle._attached().config
        if config.signature is None:
            raise ValueError(
                f"table {config.name!r} has no signature, so its items do not stack into a "
                "TensorDict; give it signature='infer'"
            )
        if item_ndim is not None:
            item_ndim = whole_number("item_ndim", item_ndim, 0, MOST_AXES)
        elif config.items and config.items.kind == "windows":
            item_ndim = 1
        self._item_ndim = item_ndim
        self._sampler_kind = config.sampler.kind
        self._has_priorities = bool({config.sampler.kind, config.remover.kind} & _USES_PRIORITIES)
        self.storage = self._storage = StorageInfo(
            config.max_size, None if device is None else torch.device(device)
        )
        self._transform = Compose()
        if transform is not None:
            self.append_transform(transform)

    def append_transform(self, transform: Any) -> ReplayBuffer:
        """It is applied to what is read, and a `Transform`'s inverse to what is written."""
        self._transform.append(transform)
        self._transform.eval()
        return self

    def add(self, data: TensorDictBase) -> Any:
        """Returns the item's index, or several for a vector environment's step."""
        keys = self._write(data, "add")
        return int(keys) if keys.ndim == 0 else keys

    def extend(self, data: TensorDictBase, *, update_priority: bool | None = None) -> torch.Tensor:
        """Returns the items' indices. Their priorities are those under `priority_key`, if any."""
        return self._write(data, "extend", update_priority is not False).reshape(-1)

    def _write(self, data: TensorDictBase, call: str, with_priority: bool = True) -> torch.Tensor:
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"{call} takes a TensorDict, not a {type(data).__name__}")
        lead = self._leading_shape(data, call)
        if len(self._transform):
            data = self._transform.inv(data.copy())
            if data is None:  # the transform holds these steps back
                return torch.zeros(0, dtype=torch.int64)
            lead = self._leading_shape(data, call)
        items = data.flatten(0, len(lead) - 1) if len(lead) > 1 else data
        items = items if lead else data.unsqueeze(0)
        priority = items.get(self.priority_key, None) if with_priority else None
        signature = self.handle.signature or {}
        notes = ("index", "priority_weight", self.priority_key)
        stored = items.exclude(*(key for key in notes if not _declares(signature, key)))
        priorities = None
        if priority is not None and self._has_priorities and len(items):
            priorities = self._priorities(_rows_for((len(items),), priority))
        keys = self.handle.extend(to_nest(stored), priorities, timeout=self._timeout)
        return torch.from_numpy(keys).reshape(lead)

    def _leading_shape(self, data: TensorDictBase, call: str) -> tuple[int, ...]:
        shape, kept = tuple(data.batch_size), self._item_ndim
        if kept is None and len(shape) != (1 if call == "extend" else 0):
            raise ValueError(
                f"{call} got a batch_size of {list(shape)}, which may be steps or trajectories; "
                "make the buffer with item_ndim=0 to store each step as an item, or item_ndim=1 to "
                "keep the last batch dimension within an item"
            )
        if len(shape) < (kept or 0):
            raise ValueError(f"item_ndim is {kept}, and {call} got a batch_size of {list(shape)}")
        return shape[: len(shape) - (kept or 0)]

    def _priorities(self, rows: Array) -> Array:
        """From a row of values for each item."""
        values: Array = _REDUCTIONS[self._reduction](rows, axis=1)
        return values + self._eps if self._sampler_kind == "prioritized" else values

    def update_priority(self, index: Any, priority: Any) -> None:
        """Every process sees it at once. The indices of items that have gone are passed over.

        All the values for one index, such as those of a trajectory's steps, are reduced to one.
        """
        keys = torch.as_tensor(index).cpu().numpy()
        if not self._has_priorities or not keys.size:
            return
        rows = _rows_for(keys.shape, priority)
        order = np.argsort(keys, axis=None)
        keys, starts, counts = np.unique(keys.ravel()[order], return_index=True, return_counts=True)
        priorities = np.empty(len(keys))
        for count in np.unique(counts):  # keys that occur equally often are reduced together
            alike = np.flatnonzero(counts == count)
            places = order[starts[alike, None] + np.arange(count)]
            priorities[alike] = self._priorities(rows[places].reshape(len(alike), -1))
        self.handle.update_priorities(keys, priorities, timeout=self._timeout)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """For a sample in which a loss has set `priority_key`."""
        if not self._has_priorities:
            return
        index, priority = data.get("index", None), data.get(self.priority_key, None)
        if index is None or priority is None:
            raise KeyError(f"the TensorDict needs both 'index' and {self.priority_key!r}")
        self.update_priority(index, priority)

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Waits for the rate limiter. Sets "index" and, if prioritized, "priority_weight"."""
        timeout = self._timeout if timeout is None else timeout
        batch = self.handle.sample(self._size(batch_size), timeout=timeout if wait else 0)
        data, info = self._deliver(batch, self._sampler_kind == "prioritized")
        return (data, info) if return_info else data

    def _size(self, batch_size: int | None) -> int:
        if (size := self.batch_size if batch_size is None else batch_size) is None:
            raise ValueError("there is no batch_size; give one to the buffer, or to sample()")
        return size

    def _deliver(self, batch: ReplaySample, weighted: bool) -> tuple[Any, dict[str, Any]]:
        data = to_tensordict(batch.data, self._batch_shape(batch))
        info = {"index": torch.from_numpy(batch.info.key)}
        if weighted:
            info["priority_weight"] = torch.from_numpy(batch.info.importance_weights(self.beta))
        for key, values in info.items():
            data.set(key, expand_as_right(values, data))
        if self._storage.device is not None:
            data = data.to(self._storage.device)
        return self._transform(data) if len(self._transform) else data, info

    def _batch_shape(self, batch: ReplaySample) -> tuple[int, ...]:
        item_format, kept = self.handle._attached().format, self._item_ndim or 0
        assert item_format
        shapes = {spec.shape[:kept] for spec in item_format.output.specs}
        if len(shapes) > 1 or any(len(shape) < kept or None in shape for shape in shapes):
            raise ValueError(
                f"item_ndim is {kept}, and the table's leaves do not share that many axes of a "
                f"fixed size: they start with {list(shapes)}"
            )
        return (len(batch.info.key), *shapes.pop())  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        """One pass for a `WithoutReplacement` table. Otherwise, until the table is finished."""
        size = self._size(None)
        if self._sampler_kind == "without_replacement":
            return (self.sample(min(size, left)) for left in range(len(self), 0, -size))
        weighted = self._sampler_kind == "prioritized"
        batches = self.handle.batches(size, timeout=self._timeout)
        return map(lambda batch: self._deliver(batch, weighted)[0], batches)  # noqa: C417

    def __getitem__(self, index: Any) -> Any:
        """A slice counts from the oldest item. Numbers are indices that this buffer gave out."""
        if isinstance(index, str) or (isinstance(index, tuple) and isinstance(index[0], str)):
            return self[:][index]
        if isinstance(index, slice):
            batch = self.handle.get(self.handle.keys()[index].copy())
            if batch.data is None:  # nothing has been written, so there is no signature yet
                return to_tensordict({}, (0,))
            return self._deliver(batch, False)[0]
        keys = torch.as_tensor(index).cpu()
        batch = self.handle.get(keys.reshape(-1))
        if len(batch.info.key) < keys.numel():
            raise IndexError(
                "an item has gone, or was never there: an index is a key that add, extend or "
                "sample gave out, and a slice such as buffer[:1] reads by position"
            )
        data = self._deliver(batch, False)[0]
        return data.reshape(*keys.shape, *data.shape[1:]) if keys.ndim else data[0]

    def __len__(self) -> int:
        return len(self.handle)

    @property
    def write_count(self) -> int:
        """The items that all processes have written."""
        return self.handle.info.num_inserted

    @property
    def sampler(self) -> SelectorOptions:
        return self.handle.info.sampler_options

    def share(self, shared: bool = True) -> ReplayBuffer:
        return self

    def empty(self, empty_write_count: bool = True) -> None:
        if empty_write_count:
            self.handle.reset()
        else:
            self.handle.delete(self.handle.keys())

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Saves the items, with their indices and priorities, into a folder."""
        folder = Path(path).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        self.handle.save(folder / _TABLE_FILE)
        if state := self._transform.state_dict():
            torch.save(state, folder / _TRANSFORM_FILE)

    def loads(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Replaces the table's contents, for every process."""
        folder = Path(path).expanduser()
        self.handle.load(folder / _TABLE_FILE, allow_pickle=allow_pickle)
        if self._transform.state_dict():
            state = torch.load(folder / _TRANSFORM_FILE, weights_only=not allow_pickle)
            self._transform.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        """The files of `dumps`, as tensors of bytes. For a large table, use `dumps` itself."""
        with tempfile.TemporaryDirectory() as folder:
            self.dumps(folder)
            files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            return {
                "names": [str(path.relative_to(folder)) for path in files],
                "files": {
                    str(number): torch.from_numpy(np.fromfile(path, np.uint8))
                    for number, path in enumerate(files)
                },
            }

    def load_state_dict(self, state_dict: dict[str, Any], *, allow_pickle: bool = False) -> None:
        if not {"names", "files"} <= state_dict.keys():
            raise ValueError("this is not the state_dict of a shmreplay buffer")
        with tempfile.TemporaryDirectory() as folder:
            for number, name in enumerate(state_dict["names"]):
                if Path(name).is_absolute() or ".." in Path(name).parts:
                    raise ValueError(f"the state_dict names a file outside itself: {name!r}")
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                state_dict["files"][str(number)].cpu().numpy().tofile(Path(folder, name))
            self.loads(folder, allow_pickle=allow_pickle)

    def __repr__(self) -> str:
        return f"ReplayBuffer({self.handle!r}, batch_size={self.batch_size})"


def _rows_for(shape: tuple[int, ...], priority: Any) -> Array:
    """A row of values for each index, from one number or a tensor that starts with their shape."""
    values = priority.detach().cpu() if torch.is_tensor(priority) else priority
    array = torch.as_tensor(values, dtype=torch.float64).numpy()
    if array.size == 1:
        array = np.full(shape, array.item())
    if array.shape[: len(shape)] != shape:
        raise ValueError(
            f"priorities of shape {list(array.shape)} do not fit indices of shape {list(shape)}"
        )
    return array.reshape(math.prod(shape), -1)


def _declares(signature: Any, key: Any) -> bool:
    for part in [key] if isinstance(key, str) else key:
        if not isinstance(signature, dict) or part not in signature:
            return False
        signature = signature[part]
    return True
