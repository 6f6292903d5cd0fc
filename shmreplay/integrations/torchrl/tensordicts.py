"""Between TensorDicts and the nests that a table takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor

from shmreplay.data.nests import Nest, is_namedtuple
from shmreplay.data.ragged import Ragged
from shmreplay.data.spec import is_boxed
from shmreplay.data.values import as_array, object_array
from shmreplay.integrations.torch.tensors import as_tensor
from shmreplay.replay_sample import Padded


def to_nest(value: Any) -> Nest:
    """For a TensorDict with a batch axis. It shares the memory of CPU tensors."""
    if is_non_tensor(value):
        elements = value.tolist()
        for _ in value.batch_size[1:]:
            elements = [element for row in elements for element in row]
        return object_array(elements).reshape(value.batch_size)
    if is_tensor_collection(value):
        return {key: to_nest(value.get(key)) for key in value.keys()}  # noqa: SIM118
    if value.is_nested:
        return [as_array(row.cpu()) for row in value.unbind()]
    return as_array(value.cpu())


def to_tensordict(data: Nest, batch_size: tuple[int, ...]) -> TensorDict:
    if isinstance(data, Padded):
        mask = {"collector": {"mask": data.mask}}  # where TorchRL's own padding has it
        return to_tensordict(data.steps, batch_size).update(to_tensordict(mask, batch_size))
    fields = data._asdict() if is_namedtuple(data) else data
    if not isinstance(fields, Mapping):
        raise TypeError(
            f"a TensorDict is made of dicts, and this table's items hold a {type(data).__name__}"
        )
    entries = {key: _entry(value, batch_size) for key, value in fields.items() if value is not None}
    return TensorDict(entries, batch_size)


def _entry(value: Any, batch_size: tuple[int, ...]) -> Any:
    if isinstance(value, Ragged):
        spec = value.spec
        if spec.shape[0] is not None or None in spec.shape[1:] or is_boxed(spec.dtype):
            raise TypeError(
                f"a TensorDict holds numbers whose first axis varies, as a jagged tensor, and not "
                f"{spec}; use shmreplay.integrations.torch for this table"
            )
        return torch.nested.nested_tensor(list(map(as_tensor, value)), layout=torch.jagged)
    if not isinstance(value, np.ndarray):
        return to_tensordict(value, batch_size)
    if is_boxed(value.dtype):
        return _non_tensor(value, len(batch_size))
    return as_tensor(value)


def _non_tensor(value: Any, batch_dims: int) -> Any:
    if not batch_dims:
        return NonTensorData(value)
    return NonTensorStack(*(_non_tensor(row, batch_dims - 1) for row in value))
