"""Stepping a single or a vector environment with a policy, in any autoreset mode."""

from __future__ import annotations

import copy
import sys
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import optree
from gymnasium.vector import AutoresetMode

from shmreplay.data.nests import Nest
from shmreplay.data.values import as_array, is_tensor
from shmreplay.integrations.gymnasium.messages import Episode


class Decision(NamedTuple):
    """What a policy returns to have more than its action stored, such as a log-probability."""

    action: Nest
    extras: Nest


class Step(NamedTuple):
    """One call of `env.step`. With a vector environment, all has a leading environment axis."""

    observation: Nest
    action: Nest
    extras: Nest
    reward: Any
    next_observation: Nest
    """As the environment gave it: under same-step autoreset, that of the next episode."""
    terminated: Any
    truncated: Any
    final_observation: Any
    stepped: Any
    """False for an environment that this call only reset. None if there is no such one."""
    size: int
    """How many environments took a step."""
    episodes: list[Episode]
    needs_reset: bool


def layout_of(env: Any) -> tuple[int | None, AutoresetMode]:
    """The number of environments, None for a single one, and who resets them."""
    if not isinstance(env, gymnasium.vector.VectorEnv):
        return None, AutoresetMode.DISABLED
    return env.num_envs, AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


class Rollout:
    def __init__(self, env: Any, policy: Any, seed: int, worker: int) -> None:
        self._env, self._policy, self._worker = env, policy, worker
        self._num_envs, self._autoreset = layout_of(env)
        size = self._num_envs or 1
        env.action_space.seed(seed + size)  # the environments take the seeds below this one
        self.observation = env.reset(seed=seed)[0]
        self._returns, self._lengths = np.zeros(size), np.zeros(size, np.int64)
        self._starting: Any = np.ones(size, bool)
        """Where the observation is an episode's first. None if nowhere."""
        self._ended: Any = None
        """Where an episode has ended, and the next has yet to start. None if nowhere."""

    def step(self) -> Step:
        if self._starting is not None and hasattr(self._policy, "reset"):
            self._policy.reset(self._starting if self._num_envs else True)
        # An environment may write its next observation over this one, and change the action.
        observation = _copied(self.observation)
        decision = self._policy(self.observation)
        action, extras = decision if isinstance(decision, Decision) else (decision, None)
        action, extras = _without_tensors(action), _without_tensors(extras)
        self.observation, reward, terminated, truncated, info = self._env.step(_copied(action))

        resetting, self._ended = self._ended, None
        stepped = None if resetting is None else ~resetting
        self._starting = resetting
        self._returns += reward
        self._lengths += 1
        if resetting is not None:
            self._returns[resetting] = self._lengths[resetting] = 0
        if self._num_envs:
            reward = np.asarray(reward, np.float64)
            terminated, truncated = np.asarray(terminated, bool), np.asarray(truncated, bool)
            any_ended = bool(terminated.any() or truncated.any())
        else:
            reward = np.asarray(reward, np.float64).item()
            terminated, truncated = bool(terminated), bool(truncated)
            any_ended = terminated or truncated
        episodes = self._end_episodes(np.atleast_1d(terminated | truncated)) if any_ended else []
        same_step = any_ended and self._autoreset == AutoresetMode.SAME_STEP
        return Step(
            observation,
            action,
            extras,
            reward,
            self.observation,
            terminated,
            truncated,
            info["final_obs"] if same_step else None,
            stepped,
            len(self._lengths) if stepped is None else int(stepped.sum()),
            episodes,
            any_ended and self._autoreset == AutoresetMode.DISABLED,
        )

    def _end_episodes(self, ended: Any) -> list[Episode]:
        totals = zip(self._returns[ended].tolist(), self._lengths[ended].tolist(), strict=True)
        self._returns[ended] = self._lengths[ended] = 0
        if self._autoreset == AutoresetMode.SAME_STEP:
            self._starting = ended
        else:
            self._ended = ended
        return [Episode(reward, length, self._worker) for reward, length in totals]

    def reset_ended(self) -> tuple[Nest, Any]:
        """Without autoreset. Returns the observation, and the mask of a vector environment."""
        self._starting, self._ended = self._ended, None
        where = self._starting if self._num_envs else None
        options = None if where is None else {"reset_mask": where.copy()}
        self.observation = self._env.reset(options=options)[0]
        return self.observation, where


def _copied(nest: Nest) -> Nest:
    if isinstance(nest, np.ndarray):
        return nest.copy()
    return nest if isinstance(nest, int | np.generic) else copy.deepcopy(nest)


def _without_tensors(nest: Nest) -> Nest:
    if "torch" not in sys.modules:
        return nest
    # [()] gives a number for a tensor with no axes, which an environment can use as a dict key.
    return optree.tree_map(lambda leaf: as_array(leaf.cpu())[()] if is_tensor(leaf) else leaf, nest)
