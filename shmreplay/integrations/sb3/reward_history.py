"""N-step returns exactly as SB3 computes them.

A table gives the sum of a transition's rewards. SB3 needs more: `VecNormalize` clips each reward
before they are added, and a terminal transition's `discounts` tells how many there were. So each
observation is stored with the n latest rewards and a clock. The clocks of a transition's two
observations give its length, and its rewards are the last that many of the later one's.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shmreplay.data.nests import Nest
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array

HISTORY = "_reward_history"
WHOLE = "_whole"
"""The key of an observation that is not a dict, once it lies beside its history."""


def attached(observation: Nest, history: Array | Spec) -> Nest:
    parts = observation if isinstance(observation, dict) else {WHOLE: observation}
    return parts | {HISTORY: history}


def detached(stored: Nest) -> Nest:
    """Returns the observation. A dict keeps the history's key, which batches leave out."""
    return stored.get(WHOLE, stored)


def declared(observation: Nest, n_steps: int) -> Nest:
    """Adds a history to an observation's signature: the rewards, oldest first, then the clock."""
    return attached(observation, Spec((n_steps + 1,), "float32"))


def advanced(history: Array, rewards: Array) -> Array:
    """Returns each environment's history after one more step."""
    later = np.empty_like(history)
    later[:, :-2] = history[:, 1:-1]
    later[:, -2] = rewards
    later[:, -1] = (history[:, -1] + 1) % history.shape[1]
    return later


def returns(data: Nest, gamma: float, normalize: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Returns a batch's discounted sums of rewards, and its discounts, each as a column."""
    first, last = data["observation"][HISTORY], data["next_observation"][HISTORY]
    n_steps = last.shape[1] - 1
    lengths = (last[:, -1:] - first[:, -1:]) % (n_steps + 1)
    delays = np.arange(-n_steps, 0, dtype=np.float32) + lengths  # below 0 before the first step
    rewards = np.where(delays >= 0, normalize(last[:, :-1]), 0)
    factor = np.float32(gamma)
    sums = (rewards * factor ** np.maximum(delays, 0)).sum(axis=1, keepdims=True)
    return sums, factor**lengths
