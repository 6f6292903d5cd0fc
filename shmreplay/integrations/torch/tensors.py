"""From the arrays of a batch to tensors that share their memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import optree
import torch

from shmreplay.data.nests import Nest
from shmreplay.data.ragged import Ragged
from shmreplay.data.spec import is_boxed
from shmreplay.data.values import Array
from shmreplay.replay_sample import Padded, SampleInfo

Device = torch.device | str | int
Move = Callable[[torch.Tensor], torch.Tensor]


def to_tensors(batch: Nest, device: Device | None = None, *, fill: Any = None) -> Nest:
    """Replaces the arrays of numbers in a batch by tensors.

    On the CPU nothing is copied, except a borrowed view: torch has no read-only tensors.

    Args:
        batch: A `ReplaySample`, or any nest of arrays.
        device: Where the tensors go. A sample's info stays on the CPU.
        fill: The value with which a `Ragged` leaf is padded, to become a `Padded`. With None, it
            becomes a list of tensors.

    Returns:
        The same structure. Text and objects stay as they are.

    Raises:
        TypeError: torch lacks a leaf's dtype.

    Example:
        >>> from shmreplay.integrations.torch import to_tensors
        >>> key = replay.insert({"obs": [1, 2, 3], "reward": 0.5})
        >>> to_tensors(replay.sample(1)).data["obs"]
        tensor([[1., 2., 3.]])
    """
    return convert(batch, fill, None if device is None else lambda tensor: tensor.to(device))


def convert(nest: Nest, fill: Any, move: Move | None) -> Nest:
    """Does the work of `to_tensors`, and passes each tensor of the data through `move`."""
    return optree.tree_map(
        lambda leaf: _convert_leaf(leaf, fill, move),
        nest,
        is_leaf=lambda node: isinstance(node, SampleInfo),
    )


def _convert_leaf(leaf: Any, fill: Any, move: Move | None) -> Any:
    if isinstance(leaf, np.ndarray | np.generic) and not is_boxed(leaf.dtype):
        leaf = as_tensor(np.asarray(leaf))
    if isinstance(leaf, torch.Tensor):
        return move(leaf) if move else leaf
    if isinstance(leaf, SampleInfo):
        return SampleInfo(*convert(tuple(leaf), None, None))
    if not isinstance(leaf, Ragged):
        return leaf
    if fill is None or is_boxed(leaf.spec.dtype):
        return convert(list(leaf), fill, move)
    return Padded(*convert(leaf.padded(fill), None, move))


def as_tensor(array: Array) -> torch.Tensor:
    """Returns a tensor on the array's memory or, where torch cannot have that, on a copy."""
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
