"""Noticing an environment that writes each observation over the last.

The core does so by the arrays' addresses, and so misses values that it must convert first, such as
a float64 state under a float32 space. A look at a stream's first steps finds those.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shmreplay.data.nests import Nest
from shmreplay.data.values import as_array, is_tensor

_STEPS_WATCHED = 16


class OverwriteWatch:
    """Follows the parts that a step's two observations share."""

    def __init__(self) -> None:
        self.steps_left = _STEPS_WATCHED
        self._shared: list[tuple[Any, bytes]] = []
        """Those of the last step, with their values then."""

    def check(self, observation: Nest, next_observation: Nest, is_mid_episode: bool) -> None:
        """Raises ValueError if a part is shared again, and has changed."""
        shared = list(_shared_parts(observation, next_observation))
        for old, old_values in self._shared if is_mid_episode else ():
            if any(_are_one(old, part) and values != old_values for part, values in shared):
                raise ValueError(
                    "observation and next_observation are one array, which has changed in place "
                    "since the last step, so the earlier observation is lost; copy each "
                    "observation before env.step() overwrites it"
                )
        self._shared = shared
        self.steps_left -= 1


def _shared_parts(one: Nest, other: Nest) -> Iterator[tuple[Any, bytes]]:
    if _are_one(one, other):
        with contextlib.suppress(ValueError, TypeError, RuntimeError):  # the write will say why
            yield one, as_array(one).tobytes()
    elif isinstance(one, Mapping) and isinstance(other, Mapping):
        for key in set(one.keys()) & set(other.keys()):
            yield from _shared_parts(one[key], other[key])
    elif isinstance(one, tuple) and isinstance(other, tuple):
        for pair in zip(one, other, strict=False):
            yield from _shared_parts(*pair)


def _are_one(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.__array_interface__ == other.__array_interface__
    return one is other and (isinstance(one, list) or is_tensor(one))
