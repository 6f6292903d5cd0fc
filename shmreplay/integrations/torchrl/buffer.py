"""TorchRL's replay buffer interface, on a table."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torchrl.data
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import expand_as_right
from torchrl.envs.transforms import Compose

from shmreplay import (
    Padded,
    ReplaySample,
    SignatureError,
    TableHandle,
    Windows,
    _core,
    attach,
    selectors,
)
from shmreplay.common.arguments import flag, real_number, seconds, whole_number
from shmreplay.common.forks import lazy
from shmreplay.common.sealed import Sealed
from shmreplay.data.nests import Nest
from shmreplay.data.spec import MOST_AXES
from shmreplay.data.values import Array
from shmreplay.integrations.torch.tensors import Device, usable_device
from shmreplay.integrations.torchrl.layouts import Layout, fit_layout, layout_of, to_tensordict
from shmreplay.integrations.torchrl.priorities import (
    REDUCTIONS,
    reduce_by_key,
    reduce_rows,
    rows_for,
)
from shmreplay.integrations.torchrl.tensordicts import (
    merge_lead_axes,
    schema_of,
    tensor_nest,
    to_nest,
)

_TABLE_FILE, _TRANSFORM_FILE = "table", "transform.pt"
_LAYOUT_NOTE = "torchrl"
_BY_PRIORITY = (selectors.Prioritized, selectors.MinHeap, selectors.MaxHeap)
_NO_SUCH_ITEM = (
    "an item has gone, or was never there: an index is a key that add, extend or sample gave out, "
    "and a slice such as buffer[:1] reads by position"
)


class StorageInfo(NamedTuple):
    """What TorchRL's collectors and trainers read from a buffer's storage."""

    max_size: int
    device: torch.device | None


class ReplayBuffer(Sealed):
    """Stands in for TorchRL's `TensorDictReplayBuffer` and its prioritized kind.

    The table holds the items and priorities, so every copy of the buffer, in any process, shares
    them. An index is an item's key. `batch_size`, `priority_key` and `beta` can be assigned.

    Args:
        table: A handle, or the name of a table. It needs a signature, which may be "infer".
        batch_size: The default of `sample`, and the size of the batches of an iteration.
        item_ndim: How many of a TensorDict's last batch dimensions an item keeps: 0 for steps,
            and 1 for trajectories. With None, `extend` takes only one batch dimension.
        priority_key: The entry of a TensorDict that holds its priorities. It is also stored if the
            signature has it. Under "infer", the first write decides, and "td_error" is left out.
        beta: The exponent of "priority_weight".
        eps: What is added to each priority, if the sampler is `Prioritized`.
        reduction: How an item's several priorities become one: "max", "min", "mean" or "median".
        transform: A first transform, as for `append_transform`.
        device: Where the batches go.
        timeout: The seconds that a call may wait. None waits for as long as it takes.

    Raises:
        ValueError: The table has no signature, or an argument is out of range.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from shmreplay.integrations.torchrl import ReplayBuffer
        >>> buffer = ReplayBuffer(replay, batch_size=4)
        >>> steps = TensorDict(obs=torch.zeros(3, 3), reward=torch.ones(3), batch_size=[3])
        >>> indices = buffer.extend(steps)
        >>> index = buffer.add(steps[0])
        >>> buffer.update_priority(index, 2.0)
        >>> batch = buffer.sample()
        >>> sorted(batch.keys())
        ['index', 'obs', 'priority_weight', 'reward']
        >>> batch["td_error"] = torch.rand(4)
        >>> buffer.update_tensordict_priority(batch)

        Saving and restoring:

        >>> buffer.dumps("saved")
        >>> state = buffer.state_dict()
        >>> buffer.empty()
        >>> buffer.loads("saved")
        >>> buffer.load_state_dict(state)
        >>> len(buffer.share())
        4

        Transforms:

        >>> buffer = buffer.append_transform(lambda batch: batch["reward"].sum())
        >>> buffer = buffer.insert_transform(0, lambda batch: batch.apply(torch.neg))
        >>> buffer.sample()
        tensor(-4.)
    """

    _instead = (
        "only batch_size, priority_key and beta can change; the table has the sampler's options"
    )

    handle: TableHandle
    storage: StorageInfo
    # Only what has a value here can be assigned.
    batch_size: int | None = None
    priority_key: Any = None
    beta: float = 0.0

    _written_layout: Layout | None = None
    """The layout of this buffer's first write, for a signature that does not carry one."""
    _layout: Layout | None = None
    """The layout of the batches, which the first read works out."""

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
        if reduction not in REDUCTIONS:
            raise ValueError(f"reduction must be one of {list(REDUCTIONS)}, not {reduction!r}")
        self.batch_size, self.priority_key, self.beta = batch_size, priority_key, beta
        self._eps, self._reduction = _not_negative("eps", eps), reduction
        self._timeout = seconds(timeout)
        handle = table if isinstance(table, TableHandle) else attach(table)
        declared = handle.table
        if declared.signature is None:
            raise ValueError(
                f"table {declared.name!r} has no signature, so its items do not stack into a "
                "TensorDict; give it signature='infer'"
            )
        if item_ndim is not None:
            item_ndim = whole_number("item_ndim", item_ndim, 0, MOST_AXES)
        elif isinstance(declared.items, Windows):
            item_ndim = _axes_of_time(handle, declared.items)
        self._item_ndim = item_ndim
        choosers = (declared.sampler, declared.remover)
        self._has_priorities = any(isinstance(one, _BY_PRIORITY) for one in choosers)
        self._storage = StorageInfo(declared.max_size, usable_device(device))
        vars(self).update(handle=handle, storage=self._storage)
        self._transform = Compose()
        if transform is not None:
            self.append_transform(transform)

    def __setattr__(self, name: str, value: Any) -> None:
        # Checked here, since a sample that failed later would have used up its items.
        if name == "batch_size" and value is not None:
            value = _core.batch_size(value)
        elif name == "beta":
            value = _not_negative(name, value)
        elif name == "priority_key":
            parts = value if isinstance(value, tuple) else (value,)
            if not parts or not all(isinstance(part, str) for part in parts):
                raise TypeError(f"priority_key must be a string or a tuple of them, not {value!r}")
        super().__setattr__(name, value)

    @lazy
    def _is_weighted(self) -> bool:
        return isinstance(self.handle.table.sampler, selectors.Prioritized)

    @property
    def shared(self) -> bool:
        """Always true: every copy, forked or pickled, is the same buffer."""
        return True

    def append_transform(self, transform: Any, *, invert: bool = False) -> ReplayBuffer:
        """Adds a transform, which is applied to what is read. Its inverse is applied to writes.

        Args:
            transform: A TorchRL `Transform`, or a function of a TensorDict.
            invert: Whether to swap the two, so that the transform itself is applied to writes.

        Returns:
            This buffer.
        """
        return self.insert_transform(len(self._transform), transform, invert=invert)

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> ReplayBuffer:
        """Adds a transform at a given place among the others.

        Args:
            index: The place, as for `list.insert`.
            transform, invert: As for `append_transform`.

        Returns:
            This buffer.
        """
        # TorchRL keeps private the classes that wrap a function and invert a transform.
        helper = torchrl.data.ReplayBuffer()
        helper.append_transform(transform, invert=flag("invert", invert))
        self._transform.insert(index, helper.transform.pop(0))
        self._transform.eval()
        return self

    def add(self, data: TensorDictBase) -> Any:
        """Writes one item or, with `item_ndim` set, one for each environment of a vector step.

        Args:
            data: The item. Its priority is the value under `priority_key`, if there is one.

        Returns:
            The item's index, or a tensor of several.

        Raises:
            SignatureError: The data does not fit the table's signature.
            ValueError: Its batch size does not fit `item_ndim`.
        """
        keys = self._write(data, "add")
        return int(keys) if keys.ndim == 0 else torch.from_numpy(keys)

    def extend(self, data: TensorDictBase, *, update_priority: bool | None = None) -> torch.Tensor:
        """Writes a batch of items, as fast as the rate limiter admits.

        Args:
            data: The items, along all the batch dimensions before those of `item_ndim`.
            update_priority: False ignores the values under `priority_key`. Items with no
                priority get the highest in the table.

        Returns:
            The items' indices, along one axis.

        Raises:
            SignatureError: The data does not fit the table's signature.
            ValueError: Its batch size does not fit `item_ndim`.
        """
        with_priority = update_priority is None or flag("update_priority", update_priority)
        keys = self._write(data, "extend", with_priority)
        return torch.from_numpy(keys.reshape(-1))

    def _write(self, data: TensorDictBase, call: str, with_priority: bool = True) -> Array:
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"{call} takes a TensorDict, not a {type(data).__name__}")
        lead = self._leading_shape(data, call)
        if len(self._transform):
            data = self._transform.inv(data.copy())
            if data is None:  # the transform holds these steps back
                return np.zeros(0, np.int64)
            lead = self._leading_shape(data, call)
        count = math.prod(lead)
        priorities = None
        if with_priority and self._has_priorities and count:
            priority = data.get(self.priority_key, None)
            if priority is not None:
                priorities = reduce_rows(rows_for(lead, priority), self._reduction) + self._offset()
        stored = self._without_annotations(data)
        if self._written_layout and len(lead) < 2 and (tensors := tensor_nest(stored)):
            if lead:
                return self.handle.extend(tensors, priorities, timeout=self._timeout)
            priority = None if priorities is None else priorities[0]
            return np.array(self.handle.insert(tensors, priority, timeout=self._timeout))
        nest = to_nest(stored, len(lead))
        items = nest if len(lead) == 1 else merge_lead_axes(nest, len(lead), count)
        layout = self._written_layout or layout_of(stored, nest, len(lead))
        if self._written_layout is None:
            self._infer_signature(items, layout, priorities)
        keys = self.handle.extend(items, priorities, timeout=self._timeout)
        if self._written_layout is None:
            self._written_layout, self._layout = layout, None
        return keys.reshape(lead)

    def _without_annotations(self, data: TensorDictBase) -> TensorDictBase:
        """Leaves out the entries that describe a draw, unless the signature declares them."""
        keys = ("index", "priority_weight", self.priority_key)
        is_flat = type(data) is TensorDict and isinstance(self.priority_key, str)
        if is_flat and data.keys().isdisjoint(keys):
            return data
        present = [key for key in keys if data.get(key, None) is not None]
        if not present:
            return data
        signature = self.handle.signature
        # Another key than the losses' own may be data too, such as the reward, so it is inferred.
        if signature is None and self.priority_key != "td_error":
            present = [key for key in present if key != self.priority_key]
        return data.exclude(*(key for key in present if not _declares(signature, key)))

    def _infer_signature(self, items: Nest, layout: Layout, priorities: Array | None) -> None:
        """Fixes a signature that is still open, with the layout, which every process then has."""
        if self.handle.signature is None and self.handle.table.items is None:
            schema = schema_of(items)
            schema.notes = {_LAYOUT_NOTE: layout}
            attachment = self.handle._attached()
            attachment.infer_signature(items, (None,), priorities, self._timeout, schema)

    def _leading_shape(self, data: TensorDictBase, call: str) -> tuple[int, ...]:
        """Returns the batch dimensions that count the items."""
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

    def _offset(self) -> float:
        """Returns what is added to each priority. A heap needs none to reach every item."""
        return self._eps if self._is_weighted else 0.0

    def update_priority(self, index: Any, priority: Any) -> None:
        """Sets the priorities of items, for every process at once.

        Args:
            index: Indices that the buffer gave out. Those of items that have gone are ignored.
            priority: One number, or a tensor whose shape starts with that of `index`. All the
                values for one index, such as those of a trajectory's steps, are reduced to one.

        Raises:
            TypeError: The indices are narrower than 64 bits.
            ValueError: The shapes do not fit, a priority is negative or not finite, or the buffer
                never gave out an index.
        """
        keys = torch.as_tensor(index).cpu().numpy()
        flat_keys = _core.checked_keys(keys)
        if not keys.size:
            return
        keys, reduced = reduce_by_key(flat_keys, rows_for(keys.shape, priority), self._reduction)
        priorities = reduced + self._offset()
        self.handle.update_priorities(keys, priorities, timeout=self._timeout)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Sets the priorities of a sample's items from the errors that a loss has written.

        Args:
            data: A sample, with "index" and `priority_key`.

        Raises:
            KeyError: The table uses priorities, and one of the two is missing.
        """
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
        include_info: bool | None = None,
        *,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Draws a batch, as soon as the rate limiter allows.

        Args:
            batch_size: By default the buffer's.
            return_info: Whether to return the info too: a dict of "index" and, if the sampler is
                `Prioritized`, "priority_weight".
            include_info: False leaves the info out of the TensorDict.
            wait: False raises in place of waiting.
            timeout: In seconds. By default the buffer's.

        Returns:
            A TensorDict, or the pair of it and the info.

        Raises:
            DeadlineExceededError: The time ran out, or `wait` is False and there is no batch.
            ValueError: There is no batch size.
        """
        return_info = flag("return_info", return_info)
        include_info = include_info is None or flag("include_info", include_info)
        timeout = self._timeout if timeout is None else seconds(timeout)
        timeout = timeout if flag("wait", wait) else 0
        batch = self.handle.sample(self._size(batch_size), timeout=timeout)
        data, info = self._deliver(batch, self._is_weighted, include_info)
        return (data, info) if return_info else data

    def _size(self, batch_size: int | None) -> int:
        size = self.batch_size if batch_size is None else batch_size
        if size is None:
            raise ValueError("there is no batch_size; give one to the buffer, or to sample()")
        return size

    def _deliver(
        self, batch: ReplaySample, weighted: bool, include_info: bool = True
    ) -> tuple[Any, dict[str, Any]]:
        """Returns the batch as a TensorDict, and its indices and weights."""
        data = self._to_tensordict(batch.data, len(batch.info.key))
        info = {"index": torch.from_numpy(batch.info.key)}
        if weighted:
            info["priority_weight"] = torch.from_numpy(batch.info.importance_weights(self.beta))
        if include_info:
            _set_info(data, info)
        if self._storage.device is not None:
            data = data.to(self._storage.device)
        if len(self._transform):
            shape = data.batch_size
            data = self._transform(data)
            # A transform that selects some keys drops these, which TorchRL sets only afterwards.
            if include_info and isinstance(data, TensorDictBase) and data.batch_size == shape:
                _set_info(data, {key: info[key] for key in info.keys() - set(data.keys())})
        return data, info

    def _to_tensordict(self, data: Nest, count: int) -> Any:
        if self._layout is None:
            self._layout = self._find_layout()
        if not isinstance(data, Padded):
            return to_tensordict(data, self._layout, count)
        steps = to_tensordict(data.steps, self._layout, count)
        # This is where TorchRL's own padding has the mask.
        return steps.set(("collector", "mask"), torch.from_numpy(data.mask))

    def _find_layout(self) -> Layout:
        output = self.handle._source().output
        assert output
        signature = output.signature
        if isinstance(signature, Padded):
            signature = signature.steps
        notes = output.notes or {}
        written = notes.get(_LAYOUT_NOTE, self._written_layout)
        return fit_layout(written, signature, self._item_ndim or 0)

    def __iter__(self) -> Iterator[Any]:
        """Yields batches: one pass under `WithoutReplacement`, or else until it is finished."""
        size = self._size(None)
        if self.sampler.without_replacement:
            return self._one_pass(size)
        batches = self.handle.batches(size, timeout=self._timeout)
        return map(lambda batch: self._deliver(batch, self._is_weighted)[0], batches)  # noqa: C417

    def _one_pass(self, batch_size: int) -> Iterator[Any]:
        """Yields as many items as the table has. A trainer makes its iterator before it writes."""
        drawn, total = 0, len(self)
        while drawn < total:
            count = min(batch_size, total - drawn)
            yield self.sample(count)
            drawn += count
            total = max(total, len(self))

    def __getitem__(self, index: Any) -> Any:
        """Reads items by the indices that the buffer gave out, or by a slice from the oldest."""
        if isinstance(index, str) or (isinstance(index, tuple) and isinstance(index[0], str)):
            return self[:][index]
        if isinstance(index, slice):
            batch = self.handle.get(self._keys()[index].copy(), timeout=self._timeout)
            if batch.data is None:  # nothing has been written, so there is no signature yet
                return TensorDict({}, (0,))
            return self._deliver(batch, False)[0]
        keys = torch.as_tensor(index).cpu()
        try:
            batch = self.handle.get(keys.reshape(-1), timeout=self._timeout)
        except SignatureError:
            raise
        except ValueError as error:  # the table never gave out such a key
            raise IndexError(_NO_SUCH_ITEM) from error
        if len(batch.info.key) < keys.numel():
            raise IndexError(_NO_SUCH_ITEM)
        data = self._deliver(batch, False)[0]
        return data.reshape(*keys.shape, *data.shape[1:]) if keys.ndim else data[0]

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(
            "other processes may be reading a stored item, so it cannot be assigned to. To change "
            "some of its fields, declare them with Table(mutable=['reward']), and call "
            "buffer.handle.update(index, {'reward': values}); for priorities, call update_priority"
        )

    def _keys(self) -> Array:
        return self.handle.keys(timeout=self._timeout)

    def __len__(self) -> int:
        return len(self.handle)

    @property
    def write_count(self) -> int:
        """The items that all processes have written."""
        return self.handle.info.num_inserted

    @property
    def sampler(self) -> Any:
        """The options of the table's sampler."""
        return self.handle.info.sampler_options

    def share(self, shared: bool = True) -> ReplayBuffer:
        """Returns this buffer, which is always shared.

        Args:
            shared: Must be True.
        """
        if not flag("shared", shared):
            raise ValueError("every copy of this buffer shares its table; for its own, use another")
        return self

    def empty(self, empty_write_count: bool = True) -> None:
        """Removes all items, for every process.

        Args:
            empty_write_count: Whether to zero the table's counters too.
        """
        if flag("empty_write_count", empty_write_count):
            self.handle.reset(timeout=self._timeout)
        else:
            self.handle.delete(self._keys(), timeout=self._timeout)

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Saves the items, with their indices and priorities, and the transforms' state.

        Args:
            path: A folder, which is made if it is not there.
        """
        folder = Path(path).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        self.handle.save(folder / _TABLE_FILE, timeout=self._timeout)
        state = self._transform.state_dict()
        if state:
            torch.save(state, folder / _TRANSFORM_FILE)

    def loads(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Replaces the table's contents with what `dumps` saved, for every process.

        Args:
            path: The folder.
            allow_pickle: Whether to accept Python objects, whose pickles can run any code.

        Raises:
            CheckpointError: The folder is damaged, does not fit the table or needs `allow_pickle`.
        """
        folder = Path(path).expanduser()
        state, allow_pickle = None, flag("allow_pickle", allow_pickle)
        if self._transform.state_dict():  # first, so that the table stays as it is if this fails
            state = torch.load(folder / _TRANSFORM_FILE, weights_only=not allow_pickle)
        self.handle.load(folder / _TABLE_FILE, allow_pickle=allow_pickle, timeout=self._timeout)
        if state is not None:
            self._transform.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        """Returns the files of `dumps` as tensors of bytes. For a large table, use `dumps`."""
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
        """Replaces the table's contents with what `state_dict` returned, for every process.

        Args:
            state_dict: The state.
            allow_pickle: As for `loads`.

        Raises:
            CheckpointError: As for `loads`.
            ValueError: It is the state of another kind of buffer.
        """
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


def _axes_of_time(handle: TableHandle, windows: Windows) -> int:
    """Returns 1, unless the handle is a view whose leaves are not all whole windows."""
    output = handle._source().output
    return int(all(spec.shape[:1] == (windows.length,) for spec in output.specs)) if output else 1


def _not_negative(name: str, value: Any) -> float:
    number = real_number(name, value.item() if torch.is_tensor(value) else value)
    if number < 0:
        raise ValueError(f"{name} must be at least 0, not {number}")
    return number


def _set_info(data: TensorDictBase, info: dict[str, torch.Tensor]) -> None:
    for key, values in info.items():
        data.set(key, values if data.batch_dims == 1 else expand_as_right(values, data))


def _declares(signature: Any, key: Any) -> bool:
    """Whether the signature has this key of a TensorDict, which may be nested."""
    for part in [key] if isinstance(key, str) else key:
        if not isinstance(signature, dict) or part not in signature:
            return False
        signature = signature[part]
    return True
