"""From the arrays of a batch to tensors that share their memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optree
import torch

from shmreplay import Padded, Ragged, ReplaySample, SampleInfo, _core
from shmreplay.data import nests
from shmreplay.data.nests import Nest, Path, is_namedtuple, name_of
from shmreplay.data.spec import is_boxed
from shmreplay.data.values import Array

Device = torch.device | str | int
Move = Callable[[torch.Tensor], torch.Tensor]


def to_tensors(batch: Nest, device: Device | None = None, *, fill: Any = None) -> Nest:
    """Replaces the arrays of numbers in a batch by tensors.

    On the CPU nothing is copied, except a borrowed view: torch has no read-only tensors.

    Args:
        batch: A `ReplaySample`, or any nest of arrays.
        device: Where the tensors go. A sample's info stays on the CPU.
        fill: The value with which a `Ragged` leaf is padded, to become a `Padded`. With None, it
            becomes a list of tensors. A nest like the data gives each leaf its own value, and may
            leave out the fields that need none.

    Returns:
        The same structure. Text and objects stay as they are.

    Raises:
        TypeError: torch lacks a leaf's dtype.
        ValueError: `fill` is a nest that does not fit the data.

    Example:
        >>> from shmreplay.integrations.torch import to_tensors
        >>> key = replay.insert({"obs": [1, 2, 3], "reward": 0.5})
        >>> to_tensors(replay.sample(1)).data["obs"]
        tensor([[1., 2., 3.]])
    """
    return convert(batch, fill, None if device is None else lambda tensor: tensor.to(device))


def usable_device(device: Device | None) -> torch.device | None:
    """Checks a device before any draw, whose items a failed copy would lose. It starts no GPU."""
    if device is None:
        return None
    found = torch.device(device)
    if found.type != "cuda":
        torch.empty(0, device=found)
    elif (found.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {device!r}, and torch finds {count or 'no'} CUDA device(s)")
    return found


def convert(nest: Nest, fill: Any, move: Move | None) -> Nest:
    """Does the work of `to_tensors`, and passes each tensor of the data through `move`."""
    if fill is not None and is_nest(fill):
        return _convert_parts(nest, fill, move, ())
    if move is None:
        return _core.map_arrays(
            nest, torch.from_numpy, lambda node: _convert_other(node, fill, None), None
        )
    return _core.map_arrays(
        nest,
        lambda array: move(torch.from_numpy(array)),
        lambda node: _convert_other(node, fill, move),
        SampleInfo,
    )


def is_nest(fill: Any) -> bool:
    return isinstance(fill, Mapping | list | tuple) or dataclasses.is_dataclass(fill)


def _convert_parts(nest: Nest, fill: Any, move: Move | None, path: Path) -> Nest:
    """Walks down the nest and its fill together, until the fill is one value for all below."""
    if not is_nest(fill):
        return convert(nest, fill, move)
    if nests.is_batch_dataclass(nest):
        return nests.close_dataclass(_convert_parts(nests.open_dataclass(nest), fill, move, path))
    # These two wrap the data, which is what a fill describes.
    if isinstance(nest, ReplaySample) and not isinstance(fill, ReplaySample):
        data = _convert_parts(nest.data, fill, move, path)
        return ReplaySample(convert(nest.info, None, None), data)
    if isinstance(nest, Padded) and not isinstance(fill, Padded):
        return Padded(_convert_parts(nest.steps, fill, move, path), convert(nest.mask, None, move))
    fills = _fills_of_children(nest, fill, path)
    children = nest.values() if isinstance(nest, Mapping) else nest
    parts = [
        _convert_parts(child, own, move, (*path, name))
        for child, (name, own) in zip(children, fills.items(), strict=True)
    ]
    if isinstance(nest, Mapping):
        return dict(zip(nest, parts, strict=True))
    return nest._make(parts) if is_namedtuple(nest) else type(nest)(parts)


def _fills_of_children(nest: Nest, fill: Any, path: Path) -> dict[Any, Any]:
    """Returns the fill of each of the nest's children, in their order, by name or by position."""
    owner = name_of(path)
    if not isinstance(nest, Mapping | list | tuple):
        raise ValueError(f"fill has a nest for {owner}, which takes one value")
    if is_namedtuple(fill):
        fill = fill._asdict()
    elif dataclasses.is_dataclass(fill):
        fill = {field.name: getattr(fill, field.name) for field in dataclasses.fields(fill)}
    has_names = isinstance(nest, Mapping) or is_namedtuple(nest)
    names = list(nest if isinstance(nest, Mapping) else getattr(nest, "_fields", range(len(nest))))
    if not isinstance(fill, Mapping):
        if isinstance(nest, Mapping) or len(fill) != len(nest):
            raise ValueError(f"fill lists {len(fill)} values for {owner}, which has {names}")
        return dict(zip(names, fill, strict=True))
    if not has_names:  # a list of like parts, such as the members of a group
        return dict.fromkeys(names, fill)
    for name in fill:
        if name not in names:
            raise ValueError(f"fill names {name!r}, and {owner} has the fields {names}")
    return {name: fill.get(name) for name in names}


def _convert_other(node: Any, fill: Any, move: Move | None) -> Any:
    """Converts a leaf that is no plain array, or a container that only optree knows."""
    if type(node) in (np.ndarray, Ragged):
        return _convert_leaf(node, fill, move)
    return optree.tree_map(
        lambda leaf: _convert_leaf(leaf, fill, move),
        node,
        is_leaf=lambda part: isinstance(part, SampleInfo),
    )


def _convert_leaf(leaf: Any, fill: Any, move: Move | None) -> Any:
    if isinstance(leaf, np.ndarray | np.generic) and not is_boxed(leaf.dtype):
        leaf = as_tensor(np.asarray(leaf))
    if isinstance(leaf, torch.Tensor):
        return move(leaf) if move else leaf
    if isinstance(leaf, SampleInfo):
        return SampleInfo(*convert(tuple(leaf), None, None))
    if nests.is_batch_dataclass(leaf):
        return nests.close_dataclass(convert(nests.open_dataclass(leaf), fill, move))
    if not isinstance(leaf, Ragged):
        return leaf
    if fill is None or is_boxed(leaf.spec.dtype):
        return convert(list(leaf), fill, move)
    return Padded(*convert(leaf.padded(fill), None, move))


def as_tensor(array: Array) -> torch.Tensor:
    """Returns a tensor on the array's memory or, where torch cannot have that, on a copy."""
    tensor: torch.Tensor = _core.map_arrays(array, torch.from_numpy, _as_unusual_tensor, None)
    return tensor


def _as_unusual_tensor(array: Array) -> torch.Tensor:
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.type.__module__ != "ml_dtypes":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(torch_dtype(array.dtype))


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """Returns torch's dtype of the same name, or raises TypeError."""
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"torch has no {dtype.name}; declare the leaf with another dtype")
    return found
