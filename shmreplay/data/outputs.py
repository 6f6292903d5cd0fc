"""Filling the arrays that a caller passes as `out`."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema
from shmreplay.data.spec import is_fixed
from shmreplay.data.values import Array, as_array, is_tensor
from shmreplay.errors import SignatureError


class Outputs:
    """Checks `out`, so that filling it cannot fail. Write to `arrays`, then call `finish()`."""

    def __init__(self, schema: Schema, out: Nest, batch_size: int) -> None:
        for name, spec in zip(schema.names, schema.specs, strict=True):
            if not is_fixed(spec):
                raise ValueError(f"out= needs leaves of fixed size, and {name} varies; omit it")
        try:
            given = schema.flatten(out)
        except SignatureError as error:
            raise SignatureError(f"out must be shaped like the data: {error}") from None
        self._targets = [
            _target(schema, leaf, value, batch_size) for leaf, value in enumerate(given)
        ]
        for one, other in itertools.combinations(range(len(given)), 2):
            if np.shares_memory(self._targets[one], self._targets[other]):
                raise ValueError(f"in out, {schema.names[one]} overlaps {schema.names[other]}")
        self.arrays = [
            target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
            for target in self._targets
        ]

    def fill(self, leaves: list[Array]) -> None:
        """Copies a batch that was read elsewhere."""
        for target, leaf in zip(self._targets, leaves, strict=True):
            target[...] = leaf

    def finish(self) -> None:
        """Copies into those of the caller's arrays that could not be written directly."""
        for target, array in zip(self._targets, self.arrays, strict=True):
            if array is not target:
                target[...] = array


def _target(schema: Schema, leaf: int, value: Any, batch_size: int) -> Array:
    name, spec = schema.names[leaf], schema.specs[leaf]
    if not isinstance(value, np.ndarray) and not is_tensor(value):
        raise TypeError(f"in out, {name} must be an array or a tensor, not {type(value).__name__}")
    if is_tensor(value) and (value.is_conj() or value.is_neg()):  # as_array would copy it
        raise ValueError(f"in out, {name} is a conjugate or negative view; pass a plain tensor")
    array = as_array(value)
    shape = (batch_size, *spec.shape)
    if array.shape != shape or array.dtype != spec.dtype:
        raise SignatureError(
            f"in out, {name} must be {spec.dtype.name} with shape {shape}, not {array.dtype} with "
            f"shape {array.shape}"
        )
    axes = zip(array.shape, array.strides, strict=True)
    repeats = any(size > 1 and stride == 0 for size, stride in axes)
    if not array.flags.writeable or (repeats and array.size):
        raise ValueError(f"in out, {name} is read-only or broadcast; pass a writable array")
    return array
