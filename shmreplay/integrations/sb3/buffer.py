"""A table behind the interface of Stable-Baselines3's `ReplayBuffer`."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from shmreplay.common.arguments import real_number, whole_number
from shmreplay.data.nests import Nest
from shmreplay.data.values import Array
from shmreplay.handle.table_handle import TableHandle
from shmreplay.integrations.sb3 import reward_history
from shmreplay.integrations.sb3.shapes import Actions, Observations, stacking
from shmreplay.integrations.sb3.stores import OwnStore, SharedStore, Store
from shmreplay.integrations.sb3.writer import Step
from shmreplay.items import Transitions

_PICKLE_FORMAT = 1
_CPU = torch.device("cpu")
_NO_ARRAYS = "a shmreplay buffer keeps its steps in a table, and has no array {!r}; call sample()"
_ARRAYS = {"observations", "next_observations", "actions", "rewards", "timeouts", "infos"}
_NEVER_CALLED = {"_get_samples", "_get_real_samples", "_get_virtual_samples", "_sample_goals"}


def _check_overrides(kind: type) -> None:
    """Refuses a subclass whose changes to the batches would be left out without a word."""
    for base in kind.__mro__:
        overridden = sorted(_NEVER_CALLED & vars(base).keys())
        if overridden and not base.__module__.startswith("stable_baselines3."):
            raise TypeError(
                f"{base.__name__} overrides {overridden[0]}, which a shmreplay buffer never calls; "
                "override sample, and change the batch that super().sample returns"
            )


class _Dones:
    """Takes the mark that `learn` sets under `optimize_memory_usage`, and does not need it.

    It keeps SB3's buffer from joining two episodes, which `add` never does here.
    """

    def __setitem__(self, position: int, done: bool) -> None:
        pass

    def __getitem__(self, position: Any) -> Any:
        raise TypeError(_NO_ARRAYS.format("dones"))


class ReplayBuffer(buffers.ReplayBuffer):
    """Stands in for SB3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer`.

    Pass it as `replay_buffer_class`, and its keyword-only arguments in `replay_buffer_kwargs`. It
    stores each observation once. Without `table`, its first `add` starts a server of its own, which
    ends when the buffer is collected, and its pickle holds the data.

    Args:
        buffer_size, observation_space, action_space, device, n_envs: As in SB3.
        optimize_memory_usage: Changes nothing, since no observation is stored twice anyway.
        handle_timeout_termination: As in SB3.
        compress: As for `Table`. True compresses images, without loss.
        frame_stack: How many frames an observation holds, as `VecFrameStack` was told. Each frame
            is then stored once. Of a dict, it applies to the parts with the most axes.
        stack_axis: The axis that holds them. By default an image's channels, or else the last.
        n_steps: How many steps' rewards a transition adds up. By default 1, or the table's.
        gamma: Their discount, which should be the model's. By default 0.99, or the table's.
        table: A live table of `Transitions` to use, as a handle or by name. Other processes may
            fill it too. Its actions are as the environment takes them, and its own size counts.

    Raises:
        ValueError: An argument is out of range, or is given with a `table` that decides it.
        TypeError: A subclass overrides a part of SB3's `sample`, such as `_get_samples`.

    Example:
        >>> from stable_baselines3 import DQN
        >>> from shmreplay.integrations.sb3 import ReplayBuffer
        >>> model = DQN("MlpPolicy", "CartPole-v1", buffer_size=9, replay_buffer_class=ReplayBuffer)
        >>> buffer = model.replay_buffer
        >>> buffer.add(np.zeros((1, 4)), np.ones((1, 4)), np.array([1]), [0.5], [False], [{}])
        >>> buffer.size(), buffer.sample(2).rewards.tolist()
        (1, [[0.5], [0.5]])
        >>> buffer.reset()
    """

    dones: Any = _Dones()

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        compress: bool | Collection[str] | str = False,
        frame_stack: int | None = None,
        stack_axis: int | None = None,
        n_steps: int | None = None,
        gamma: float | None = None,
        table: TableHandle | str | None = None,
    ) -> None:
        _check_overrides(type(self))
        buffer_size = whole_number("buffer_size", buffer_size, 0)
        n_envs = whole_number("n_envs", n_envs, 1)
        # The classes in between would allocate their arrays.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        if gamma is not None and not 0 <= real_number("gamma", gamma) <= 1:
            raise ValueError(f"gamma must be from 0 to 1, not {gamma}")
        if table is None:
            n_steps = 1 if n_steps is None else whole_number("n_steps", n_steps, 1)
            gamma = 0.99 if gamma is None else gamma
        elif compress or frame_stack is not None or stack_axis is not None:
            raise ValueError(
                "with table=, the table decides compress, frame_stack and stack_axis; give them "
                "to its Table and Transitions"
            )
        self.n_steps, self.gamma = n_steps, gamma
        self._table, self._compress = table, compress
        self._frame_stack, self._stack_axis = frame_stack, stack_axis
        self._history: Array | None = None
        """Each environment's latest rewards, for the n-step returns of a table of its own."""
        if table is None and n_steps and n_steps > 1:
            self._history = np.zeros((n_envs, n_steps + 1), np.float32)
        self._set_up()

    def _set_up(self) -> None:
        """Makes what a pickle leaves out. Nothing is started or attached to yet."""
        is_shared = self._table is not None
        self._observations = Observations(self.observation_space, self.n_envs)
        self._actions = Actions(self.action_space, self.n_envs, unscaled=is_shared)
        signature, future = self._signature(), self._future()
        self._store: Store
        if self._table is not None:
            self._store = SharedStore(
                self._table, signature, self.n_envs, self.n_steps, self.gamma, future
            )
            return
        assert self.n_steps
        observation = signature["observation"]
        frames = stacking(observation, self._frame_stack, self._stack_axis)
        if self._history is not None:
            signature["observation"] = reward_history.declared(observation, self.n_steps)
            if frames and not self._observations.is_dict:
                frames["stacked"] = [reward_history.WHOLE]
        # With a discount of 1, a bootstrap discount is 0 only for a terminal step.
        items = Transitions(self.n_steps, 1.0, future=future, **frames)
        capacity = self.buffer_size * self.n_envs
        self._store = OwnStore(signature, items, capacity, self._compress, self.n_envs)

    def _signature(self) -> dict[str, Nest]:
        return {"observation": self._observations.signature, "action": self._actions.signature}

    def _future(self) -> list[str] | None:
        return None

    def _extras(self, infos: list[dict[str, Any]]) -> Nest:
        return None

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[Any]
    ) -> None:
        """Stores a step of each environment.

        An observation that is not the last step's `next_obs` truncates the episode before it.

        Args:
            obs, next_obs, action, reward, done, infos: As in SB3.

        Raises:
            OutOfSpaceError: /dev/shm has no room for the buffer.
            ValueError: A value has the wrong shape, or the `table` does not fit the model.
        """
        obs, next_obs = self._observations.for_table(obs), self._observations.for_table(next_obs)
        reward = np.asanyarray(reward, np.float32).reshape(self.n_envs)
        terminated = np.asanyarray(done, bool).reshape(self.n_envs)
        if self.handle_timeout_termination:
            truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
            truncated = truncated.reshape(self.n_envs)
        else:
            truncated = np.zeros(self.n_envs, bool)
        history = self._history
        if history is not None:
            obs = reward_history.attached(obs, history)
            history = reward_history.advanced(history, reward)
            next_obs = reward_history.attached(next_obs, history)
        action, extras = self._actions.for_table(action), self._extras(infos)
        terminated = terminated & ~truncated
        self._store.write(Step(obs, action, reward, next_obs, terminated, truncated, extras))
        self._history = history
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draws a batch. With a `table`, it waits for the rate limiter while others insert.

        Args:
            batch_size: How many transitions.
            env: The `VecNormalize` by which to normalize observations and rewards.

        Returns:
            SB3's `ReplayBufferSamples` or `DictReplayBufferSamples`. Its `discounts` is None when
            `n_steps` is 1.

        Raises:
            ValueError: The buffer is empty.
            DeadlineExceededError: The table's limiter held it back for a minute with no insert.
        """
        store = self._store
        if not len(store) and store.has_waiting_steps():
            store.end_episodes()  # SB3 samples them before they have their n steps, too
        if not len(store):
            raise ValueError("the replay buffer is empty; add a step before sampling")
        return self._as_samples(store.sample(batch_size), env)

    def _as_samples(self, data: Nest, env: VecNormalize | None) -> Any:
        observation, next_observation = data["observation"], data["next_observation"]
        bootstrap = data["bootstrap_discount"][:, None]
        if self._history is None:
            rewards = self._normalize_reward(data["reward"][:, None], env)
            discounts = bootstrap if self._store.n_steps > 1 else None
        else:
            assert self.gamma is not None
            normalize = functools.partial(self._normalize_reward, env=env)
            rewards, discounts = reward_history.returns(data, self.gamma, normalize)
            observation = reward_history.detached(observation)
            next_observation = reward_history.detached(next_observation)
        kind: Any = DictReplayBufferSamples if self._observations.is_dict else ReplayBufferSamples
        return kind(
            observations=self._as_observations(observation, env),
            actions=self._as_tensor(self._actions.for_batch(data["action"])),
            next_observations=self._as_observations(next_observation, env),
            dones=self._as_tensor((bootstrap == 0).astype(np.float32)),
            rewards=self._as_tensor(rewards),
            discounts=None if discounts is None else self._as_tensor(discounts),
        )

    def _as_observations(self, sampled: Nest, env: VecNormalize | None) -> Any:
        batch = self._normalize_obs(self._observations.for_batch(sampled), env)
        if isinstance(batch, dict):
            return {name: self._as_tensor(part) for name, part in batch.items()}
        return self._as_tensor(batch)

    def _as_tensor(self, array: Array) -> torch.Tensor:
        """Makes no copy on the CPU, since a sampled array is the caller's alone."""
        tensor = torch.from_numpy(array)
        return tensor if self.device == _CPU else tensor.to(self.device)

    def size(self) -> int:
        """Counts the steps of each environment, as SB3 does: the transitions over `n_envs`."""
        return super().size() if self._table is None else -(-len(self._store) // self.n_envs)

    def reset(self) -> None:
        """Removes every step. With a `table`, that includes those of other processes."""
        self._store.reset()
        super().reset()

    def __getattr__(self, name: str) -> Any:
        if name in _ARRAYS:
            raise AttributeError(_NO_ARRAYS.format(name))
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        """Returns plain values. Later releases must load them, so no attribute may be renamed."""
        left_out = ("_observations", "_actions", "_store")
        attributes = {name: value for name, value in vars(self).items() if name not in left_out}
        return {"format": _PICKLE_FORMAT, "attributes": attributes, "data": self._store.save()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _PICKLE_FORMAT:
            raise ValueError("a later release of shmreplay saved this buffer; upgrade to load it")
        vars(self).update(state["attributes"])
        self._set_up()
        self._store.load(state["data"])
