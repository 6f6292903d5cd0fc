"""What is refused before any shard is called.

Shards check their own arguments, but by then others may have done their part of the call.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.data.values import Array, as_array
from shmreplay.engine.config import TableConfig

_HEAVIEST = 1e290  # SumTree::kHeaviest


def check_shardable(config: TableConfig) -> None:
    kind = config.sampler.kind
    if kind in ("fifo", "lifo") and not config.max_times_sampled:
        reason = (
            f"its {kind} sampler would give one item again and again, and shards have no common "
            "order to say which; use Table.queue or Table.stack, or set max_times_sampled"
        )
    elif kind.endswith("_heap"):
        reason = (
            f"its {kind} sampler would give the first item of each shard, not of the table; use "
            "Prioritized (a heap does work as the remover)"
        )
    elif kind == "without_replacement":
        reason = (
            "shards cannot share the epoch of its WithoutReplacement sampler; use Uniform, with "
            "max_times_sampled=1 if no item may come twice"
        )
    elif config.signature == "infer":
        reason = "each shard could infer another signature; declare it, as with Spec.like(item)"
    else:
        return
    raise ValueError(f"table {config.name!r} cannot be sharded: {reason}")


def checked_keys(keys: Any) -> Array:
    """Returns the keys as int64, or raises as a local handle would."""
    array = as_array(keys)
    return _core.checked_keys(array).reshape(array.shape)


def checked_priorities(config: TableConfig, priorities: Any) -> Array:
    """Returns the priorities as float64, or raises as a local handle of this table would."""
    given = as_array(priorities)
    array = _core.checked_priorities(given).reshape(given.shape)
    if not array.size:
        return array
    lowest, highest = float(array.min()), float(array.max())
    if not -np.inf < lowest <= highest < np.inf:
        raise ValueError(f"a priority must be a finite number, not {array[~np.isfinite(array)][0]}")
    for kind, exponent in (config.sampler, config.remover):
        if kind != "prioritized":
            continue
        if lowest < 0:
            raise ValueError(
                f"a Prioritized table takes no negative priority, and got {lowest}; pass its "
                "absolute value"
            )
        heaviest = highest if exponent >= 0 else float(array.min(where=array > 0, initial=highest))
        if heaviest and _power(heaviest, exponent) > _HEAVIEST:
            raise ValueError(
                f"priority {heaviest} to the power {exponent} is above {_HEAVIEST}; scale the "
                "priorities"
            )
    return array


def _power(base: float, exponent: float) -> float:
    try:
        return float(base**exponent)
    except OverflowError:
        return np.inf
