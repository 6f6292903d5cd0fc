"""Stepping a single or a vector environment with a policy, in any autoreset mode."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import optree
from gymnasium.vector import AutoresetMode

from shmreplay.data.nests import Nest
from shmreplay.data.values import as_array, is_tensor
from shmreplay.integrations.gymnasium.messages import Episode


class Decision(NamedTuple):
    """What a policy returns to have more than its action stored.

    Args:
        action: What the environment is given.
        extras: A nest that is stored as the step's "extras", such as a log-probability.

    Example:
        >>> from shmreplay.integrations.gymnasium import Decision
        >>> def policy(observation):
        ...     return Decision(action=1, extras={"log_probability": -0.7})
        >>> policy(None).action
        1
    """

    action: Nest
    extras: Nest


class Step(NamedTuple):
    """One call of `env.step`. With a vector environment, all has a leading environment axis."""

    observation: Nest
    action: Nest
    extras: Nest
    reward: Any
    """In float64. Like the two flags, it may have an axis of agents, or be a dict by agent."""
    next_observation: Nest
    """As the environment gave it: under same-step autoreset, that of the next episode."""
    terminated: Any
    truncated: Any
    ended: Any
    """Where an episode has ended."""
    all_terminated: Any
    """Where every agent is terminated. None if the flags are not by agent."""
    final_observation: Any
    info: Any
    """As the environment gave it."""
    reset_keys: frozenset[Any] | None
    """Those of the first reset's info, if the environment is wrapped."""
    weights_version: int
    stepped: Any
    """False for an environment that this call only reset. None if there is no such one."""
    size: int
    """How many environments took a step."""
    episodes: list[Episode]
    needs_reset: bool


def autoreset_mode(env: Any) -> AutoresetMode:
    """Returns how the environment resets itself. Call it before any other environment is made."""
    if not isinstance(env, gymnasium.vector.VectorEnv):
        return AutoresetMode.DISABLED
    base = env.unwrapped
    mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    # Before Gymnasium 1.4, the metadata is that of the environments' class, and each new vector
    # environment writes its mode there. So it counts only where a wrapper has changed it.
    if mode == base.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP):
        mode = getattr(base, "autoreset_mode", mode)
    return AutoresetMode(mode)


def count_of(env: Any) -> int | None:
    """Returns the number of environments in a vector environment, and None for a single one."""
    return env.num_envs if isinstance(env, gymnasium.vector.VectorEnv) else None


class Rollout:
    """Steps an environment with a policy, and keeps count of its episodes."""

    def __init__(
        self, env: Any, autoreset: AutoresetMode, policy: Any, seed: int, worker: int
    ) -> None:
        self._env, self._policy, self._worker = env, policy, worker
        self._num_envs, self._autoreset = count_of(env), autoreset
        size = self._num_envs or 1
        env.action_space.seed(seed + size)  # the environments take the seeds below this one
        self.observation, info = env.reset(seed=seed)
        is_wrapped = isinstance(env, gymnasium.vector.VectorWrapper)
        self._reset_keys = frozenset(info) if is_wrapped and isinstance(info, Mapping) else None
        self._returns, self._lengths = np.zeros(size), np.zeros(size, np.int64)
        self._starting: Any = np.ones(size, bool)
        """Where the observation is an episode's first. None if nowhere."""
        self._ended: Any = None
        """Where an episode has ended, and the next has yet to start. None if nowhere."""

    def step(self, weights_version: int = 0) -> Step:
        """Asks the policy, whose weights are of that version, for an action, and takes it."""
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
        reward = _converted(reward, float)
        terminated, truncated = _converted(terminated, bool), _converted(truncated, bool)
        self._returns += self._total(reward)
        self._lengths += 1
        if resetting is not None:
            self._returns[resetting] = self._lengths[resetting] = 0
        ended = self._have_ended(terminated, truncated)
        any_ended = bool(ended.any()) if self._num_envs else ended
        episodes = self._end_episodes(np.atleast_1d(ended)) if any_ended else []
        same_step = any_ended and self._autoreset == AutoresetMode.SAME_STEP
        return Step(
            observation=observation,
            action=action,
            extras=extras,
            reward=reward,
            next_observation=self.observation,
            terminated=terminated,
            truncated=truncated,
            ended=ended,
            all_terminated=self._all_terminated(terminated, truncated),
            final_observation=info["final_obs"] if same_step else None,
            info=info,
            reset_keys=self._reset_keys,
            weights_version=weights_version,
            stepped=stepped,
            size=len(self._lengths) if stepped is None else int(stepped.sum()),
            episodes=episodes,
            needs_reset=any_ended and self._autoreset == AutoresetMode.DISABLED,
        )

    def _total(self, reward: Any) -> Any:
        """Returns each environment's reward, summed over its agents."""
        if isinstance(reward, dict):
            return sum(map(self._total, reward.values()))
        if isinstance(reward, float) or reward.shape == self._returns.shape:
            return reward
        return reward.reshape(len(self._returns), -1).sum(axis=1)

    def _have_ended(self, terminated: Any, truncated: Any) -> Any:
        """Returns, for each environment, whether all its agents are terminated or truncated."""
        if isinstance(terminated, dict) or isinstance(truncated, dict):
            agents = terminated if isinstance(terminated, dict) else truncated
            # RLlib's environments answer for all their agents under this key.
            deciding = ["__all__"] if "__all__" in agents else agents
            flags = [(_of_agent(terminated, one), _of_agent(truncated, one)) for one in deciding]
            return np.all([self._have_ended(*pair) for pair in flags], axis=0)
        if self._num_envs is None:
            ended = terminated | truncated
            return ended if isinstance(ended, bool) else bool(ended.all())
        if terminated.ndim == truncated.ndim == 1:
            return terminated | truncated
        by_agent = (self._num_envs, -1)
        return (terminated.reshape(by_agent) | truncated.reshape(by_agent)).all(axis=1)

    def _all_terminated(self, terminated: Any, truncated: Any) -> Any:
        shape = () if self._num_envs is None else (self._num_envs,)
        for flags in (terminated, truncated):
            if isinstance(flags, dict) or getattr(flags, "shape", ()) != shape:
                return self._have_ended(terminated, terminated)
        return None

    def _end_episodes(self, ended: Any) -> list[Episode]:
        totals = zip(self._returns[ended].tolist(), self._lengths[ended].tolist(), strict=True)
        self._returns[ended] = self._lengths[ended] = 0
        if self._autoreset == AutoresetMode.SAME_STEP:
            self._starting = ended
        else:
            self._ended = ended
        return [Episode(reward, length, self._worker) for reward, length in totals]

    def reset_ended(self) -> tuple[Nest, Any]:
        """Resets the environments that have ended. Returns the observation, and a vector's mask."""
        self._starting, self._ended = self._ended, None
        where = self._starting if self._num_envs else None
        options = None if where is None else {"reset_mask": where.copy()}
        self.observation = self._env.reset(options=options)[0]
        return self.observation, where


def _converted(value: Any, dtype: type[float | bool]) -> Any:
    """Converts a reward or a flag to an array, a Python scalar, or a dict of them by agent."""
    if isinstance(value, float | int):
        return dtype(value)
    if isinstance(value, Mapping):
        return {agent: _converted(part, dtype) for agent, part in value.items()}
    array = as_array(value).astype(dtype, copy=False)
    return array if array.ndim else array.item()


def _of_agent(flags: Any, agent: Any) -> Any:
    return flags.get(agent, np.False_) if isinstance(flags, dict) else flags


def _copied(nest: Nest) -> Nest:
    if isinstance(nest, np.ndarray):
        return nest.copy()
    return nest if isinstance(nest, int | np.generic) else copy.deepcopy(nest)


def _without_tensors(nest: Nest) -> Nest:
    if "torch" not in sys.modules:
        return nest
    # [()] gives a number for a tensor with no axes, which an environment can use as a dict key.
    return optree.tree_map(lambda leaf: as_array(leaf.cpu())[()] if is_tensor(leaf) else leaf, nest)
