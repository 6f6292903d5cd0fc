"""Stepping a single or a vector environment with a policy, in any autoreset mode."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import optree

from shmreplay.data.nests import Nest
from shmreplay.data.values import as_array, is_tensor
from shmreplay.handle.autoreset import final_observation_in
from shmreplay.integrations.gymnasium.batching import rows_of
from shmreplay.integrations.gymnasium.messages import Episode
from shmreplay.integrations.gymnasium.resets import AtariGames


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
    was_reset: bool
    """Whether the call that ended an episode has also reset the environment."""
    final_observation: Any
    """After such a reset, each environment's last observation. None if `info` has none."""
    going_on: Any
    """Where `observation` is an episode's first, though no call reset. None if nowhere."""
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


def count_of(env: Any) -> int | None:
    """Returns the number of environments in a vector environment, and None for a single one."""
    return env.num_envs if isinstance(env, gymnasium.vector.VectorEnv) else None


class Rollout:
    """Steps an environment with a policy, and keeps count of its episodes."""

    def __init__(
        self,
        env: Any,
        autoreset: str,
        policy: Any,
        seed: int,
        worker: int,
        is_stated: bool = False,
    ) -> None:
        """`is_stated` says that the user has named the mode."""
        self._env, self._policy, self._worker = env, policy, worker
        self._num_envs, self._is_stated = count_of(env), is_stated
        self._resets_at_once = autoreset == "same_step"
        # A single environment is always reset from here, which is right in any mode.
        self._autoreset = autoreset if self._num_envs else "disabled"
        size = self._num_envs or 1
        env.action_space.seed(seed + size)  # the environments take the seeds below this one
        self.observation, info = env.reset(seed=seed)
        self._games = AtariGames.of(env, info)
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
        new_games = self._games.were_reset(info) if self._games else None
        going_on = None
        if new_games is not None and resetting is not None:
            resetting, going_on = resetting & new_games, _unless_nowhere(resetting & ~new_games)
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
        final = self._final_observation(info, ended, resetting, new_games) if any_ended else None
        if any_ended and new_games is not None and not self._resets_at_once:
            # If these games go on, their next action is an episode's first.
            lost_life = ended & ~truncated & (np.asarray(info["lives"]) > 0)
            self._starting = _unless_nowhere(
                lost_life | (False if resetting is None else resetting)
            )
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
            was_reset=any_ended and self._resets_at_once,
            final_observation=final,
            going_on=going_on,
            info=info,
            reset_keys=self._reset_keys,
            weights_version=weights_version,
            stepped=stepped,
            size=len(self._lengths) if stepped is None else int(stepped.sum()),
            episodes=episodes,
            needs_reset=any_ended and self._autoreset == "disabled",
        )

    def _final_observation(self, info: Any, ended: Any, resetting: Any, new_games: Any) -> Any:
        """Returns what same-step autoreset has replaced. Raises if the step belies the mode."""
        final = final_observation_in(info)
        if resetting is not None and (ended & resetting).any():
            raise ValueError(
                "the step after an episode's end has ended another, so it was no reset, and the "
                "environment's autoreset mode is not 'next_step'; declare the one that it has"
            )
        if final is None:
            return None
        if not self._resets_at_once:
            if self._is_stated:
                return None
            raise ValueError(
                "the info at an episode's end has a final observation, as that of an environment "
                "that resets in the same step does. If it does, its mode is autoreset='same_step'; "
                f"if not, pass Collector(autoreset={self._autoreset!r})"
            )
        if not self._num_envs:
            return final
        finals = rows_of(self._env.single_observation_space, final)
        if new_games is not None:  # for a game that goes on, ALE gives memory that it never wrote
            for row in np.flatnonzero(ended & ~new_games):
                finals[row] = self.observation[row]
        return finals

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
        if self._autoreset == "same_step":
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


def _unless_nowhere(mask: Any) -> Any:
    return mask if mask.any() else None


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
