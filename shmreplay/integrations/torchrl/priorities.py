"""Reducing the errors that a loss gives to one priority for each item."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from shmreplay.data.values import Array

REDUCTIONS: dict[str, Any] = {"max": np.max, "min": np.min, "mean": np.mean, "median": np.median}
_UFUNCS = {"max": np.maximum, "min": np.minimum}


def rows_for(shape: tuple[int, ...], priority: Any) -> Array:
    """Makes a row of values for each index, of a number or a tensor that starts with `shape`."""
    array = torch.as_tensor(priority, dtype=torch.float64, device="cpu").numpy(force=True)
    if array.size == 1 and array.shape != shape:
        array = np.full(shape, array.item())
    if array.shape[: len(shape)] != shape:
        raise ValueError(
            f"priorities of shape {list(array.shape)} do not fit indices of shape {list(shape)}"
        )
    return array.reshape(math.prod(shape), -1)


def reduce_rows(rows: Array, reduction: str) -> Array:
    """Returns one value for each row."""
    values: Array = rows[:, 0] if rows.shape[1] == 1 else REDUCTIONS[reduction](rows, axis=1)
    return values


def reduce_by_key(keys: Array, rows: Array, reduction: str) -> tuple[Array, Array]:
    """Returns the distinct keys, and for each one value of all the rows that it has."""
    order = keys.argsort()
    keys, rows = keys[order], rows.take(order, 0)
    (repeats,) = (keys[1:] == keys[:-1]).nonzero()
    if not len(repeats):
        return keys, reduce_rows(rows, reduction)
    is_first = np.ones(len(keys), bool)
    is_first[repeats + 1] = False
    if reduction in _UFUNCS:
        each = reduce_rows(rows, reduction)
        values = each[is_first]
        # Among the distinct keys, a key's place is lower by the repeats before it.
        places = repeats - np.arange(len(repeats))
        with np.errstate(invalid="ignore"):  # NaN is for the table to refuse
            _UFUNCS[reduction].at(values, places, each[repeats + 1])
        return keys[is_first], values
    (starts,) = is_first.nonzero()
    counts = np.diff(starts, append=len(keys))
    values = np.empty(len(starts))
    for count in np.unique(counts):  # keys that occur equally often are reduced together
        alike = np.flatnonzero(counts == count)
        places = starts[alike, None] + np.arange(count)
        values[alike] = reduce_rows(rows[places].reshape(len(alike), -1), reduction)
    return keys[starts], values
