"""DreamerV3's `stepid`: 20 bytes that travel with each step of a batch, through the agent.

Here the first 8 are the key of the sampled window, and the last 4 the step's place in it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from shmreplay.data.values import Array

_STEP_ID = np.dtype([("key", ">i8"), ("unused", "V8"), ("offset", ">u4")])


def make_step_ids(keys: Array, length: int) -> Array:
    """Returns the ids of the steps of these windows, as uint8 of shape [windows, length, 20]."""
    ids = np.zeros((len(keys), length), _STEP_ID)
    ids["key"] = keys[:, None]
    ids["offset"] = np.arange(length)
    return ids.view(np.uint8).reshape(len(keys), length, _STEP_ID.itemsize)


def read_step_ids(given: Any) -> tuple[Array, Array]:
    """Returns the window of each row of ids, and the place in it of the row's first step."""
    ids = np.ascontiguousarray(given)
    if ids.dtype != np.uint8 or ids.ndim != 3 or ids.shape[1:2] == (0,) or ids.shape[2] != 20:
        raise ValueError(
            f"stepid must be uint8 of shape [batch, time, 20], as sample() gives it, not "
            f"{ids.dtype} of shape {ids.shape}"
        )
    steps = ids.view(_STEP_ID)[..., 0]
    keys, offsets = steps["key"].astype(np.int64), steps["offset"].astype(np.int64)
    if np.diff(keys).any() or (np.diff(offsets) != 1).any():
        raise ValueError(
            "each row of stepid must be consecutive steps of one sampled sequence; give other "
            "steps rows of their own"
        )
    return keys[:, 0], offsets[:, 0]
