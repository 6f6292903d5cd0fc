"""A table behind the interface of Stable-Baselines3's `ReplayBuffer`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from shmreplay import At, Jpeg, TableHandle, Transitions
from shmreplay.common.arguments import flag, real_number, whole_number
from shmreplay.data.nests import Nest
from shmreplay.data.values import Array
from shmreplay.integrations.sb3 import format_1
from shmreplay.integrations.sb3.model import building_model, horizon_of, loading_model
from shmreplay.integrations.sb3.own_store import OwnStore
from shmreplay.integrations.sb3.shapes import Actions, Observations
from shmreplay.integrations.sb3.shared_store import SharedStore

_PICKLE_FORMAT = 2
_CPU = torch.device("cpu")
_NO_ARRAYS = (
    "a shmreplay buffer keeps its steps in a table, and has no array {!r}; call sample() and add()"
)
_NEVER_CALLED = {"_get_samples", "_get_real_samples", "_get_virtual_samples", "_sample_goals"}
_OVERRIDE_SAMPLE = (
    "a shmreplay buffer never calls {}; override sample, and change the batch that super().sample "
    "returns"
)
_FLAGS = {"optimize_memory_usage", "handle_timeout_termination", "copy_info_dict"}
_OF_THE_ENVIRONMENT = {"n_envs", "observation_space", "action_space", "obs_shape", "action_dim"}
_OF_THE_TABLE = {"buffer_size", "n_steps", "copy_info_dict"}
_OF_THE_STEPS = {"pos", "full", *_OF_THE_ENVIRONMENT, *_OF_THE_TABLE}


def _check_overrides(kind: type) -> None:
    """Refuses a subclass whose changes to the batches would be left out without a word."""
    for base in kind.__mro__:
        overridden = sorted(_NEVER_CALLED & vars(base).keys())
        if overridden and not base.__module__.startswith("stable_baselines3."):
            raise TypeError(f"{base.__name__}: {_OVERRIDE_SAMPLE.format(overridden[0])}")


def _checked(name: str, value: Any) -> Any:
    """Returns what an attribute is to be, or raises."""
    if name in _NEVER_CALLED:
        raise AttributeError(_OVERRIDE_SAMPLE.format(name))
    if name in _FLAGS:
        return flag(name, value)
    if name == "device":
        return get_device(value)
    if name == "buffer_size" or (name == "n_steps" and value is not None):
        return whole_number(name, value, 1)
    if name == "gamma" and value is not None and not 0 <= real_number(name, value) <= 1:
        raise ValueError(f"gamma must be from 0 to 1, not {value}")
    return value


class _Dones:
    """Takes the mark that `learn` sets on the last step under `optimize_memory_usage`.

    It keeps SB3's buffer from joining two episodes, which `add` never does here.
    """

    def __init__(self, last: int) -> None:
        self._last = last

    def __setitem__(self, position: Any, done: Any) -> None:
        if not (isinstance(position, int) and position == self._last and done is True):
            raise TypeError(_NO_ARRAYS.format("dones"))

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
        compress: As for `Table`. True compresses images, without loss, and
            `{"observation": Jpeg(90)}` shrinks those of a camera.
        frame_stack: How many frames an observation holds, as `VecFrameStack` was told. Each frame
            is then stored once. Of a dict, it applies to the images, or else the parts
            with the most axes.
        stack_axis: The axis that holds them. By default an image's channels, or else the last.
        n_steps: How many steps' rewards a transition adds up. By default the model's,
            or else the table's, or 1.
        gamma: Their discount. It is the model's; without a model, by default the table's or 0.99.
        table: A live table of `Transitions` to use, as a handle or by name. Other processes may
            fill it too. Its actions are as the environment takes them, and its own size counts.

    Raises:
        ValueError: An argument is out of range, differs from the model's, or is given with a
            `table` that decides it.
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

    _arrays = frozenset(
        {"observations", "next_observations", "actions", "rewards", "dones", "timeouts"}
    )
    """Those of SB3's buffer, which this one lacks."""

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
        compress: bool | Collection[str] | Mapping[str, bool | Jpeg] = False,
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
        n_steps, gamma = _checked("n_steps", n_steps), _checked("gamma", gamma)
        model = building_model(self)
        if model is not None:
            n_steps, gamma = horizon_of(model, n_steps, gamma)
        if table is None:
            n_steps = 1 if n_steps is None else n_steps
            gamma = 0.99 if gamma is None else gamma
        elif compress is not False or frame_stack is not None or stack_axis is not None:
            raise ValueError(
                "with table=, the table decides compress, frame_stack and stack_axis; give them "
                "to its Table and Transitions"
            )
        self.n_steps, self.gamma = n_steps, gamma
        self._table, self._compress = table, compress
        self._frame_stack, self._stack_axis = frame_stack, stack_axis
        self._set_up()
        if isinstance(self._store, SharedStore) and model is not None and model.env is not None:
            self._store.check_if_live()

    def _set_up(self) -> None:
        """Makes what a pickle leaves out. Nothing is started or attached to yet."""
        n_envs = self.n_envs
        self._observations = Observations(
            self.observation_space, n_envs, self._frame_stack, self._stack_axis
        )
        self._actions = Actions(self.action_space, n_envs, unscaled=self._table is not None)
        self._view: tuple[Any, TableHandle] | None = None
        """The latest view, after what it was made for."""
        # Each view brings its own discount.
        items = Transitions(self.n_steps or 1, 1.0, **self._reach(), **self._observations.stacking)
        signature, capacity = self._signature(), self.buffer_size * n_envs
        self._store: OwnStore | SharedStore
        if self._table is None:
            whole_number("n_steps", self.n_steps, 1)
            self._store = OwnStore(signature, items, capacity, self._compress, n_envs)
        else:
            self._store = SharedStore(self._table, signature, self.buffer_size, n_envs, items)

    def _signature(self) -> dict[str, Nest]:
        return {"observation": self._observations.signature, "action": self._actions.signature}

    def _reach(self) -> dict[str, Any]:
        """Returns the arguments of `Transitions` for the steps that are read beyond the n."""
        return {}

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
            DeadlineExceededError: Too many steps wait for the rate limiter of the `table`.
            ValueError: A value has the wrong shape, or the `table` does not fit the model.
        """
        n_envs = self.n_envs
        if self.handle_timeout_termination:
            truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
            truncated = truncated.reshape(n_envs)
        else:
            truncated = np.zeros(n_envs, bool)
        step = {
            "observation": self._observations.for_table(obs),
            "action": self._actions.for_table(action),
            "reward": np.asanyarray(reward, np.float32).reshape(n_envs),
            "next_observation": self._observations.for_table(next_obs),
            "terminated": np.asanyarray(done, bool).reshape(n_envs) > truncated,  # and not that
            "truncated": truncated,
            "extras": self._extras(infos),
        }
        self._store.write(step)
        pos = (self.pos + 1) % self.buffer_size
        attributes = self.__dict__  # since assigning them is checked
        attributes["pos"], attributes["full"] = pos, self.full or pos == 0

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
        if not len(store):
            if store.has_waiting_steps():
                store.end_episodes()  # SB3 samples them before they have their n steps, too
            if not len(store):
                raise ValueError("the replay buffer is empty; add a step before sampling")
        # VecNormalize clips each reward before they are added up.
        clips = env is not None and env.norm_reward and bool(np.isfinite(env.clip_reward))
        return self._as_samples(self._draw(batch_size, clips and self._horizon() > 1), env)

    def _horizon(self) -> int:
        return self.n_steps or self._store.items.n_step

    def _discount(self) -> float:
        return self._store.items.discount if self.gamma is None else self.gamma

    def _reads(self, n_steps: int, single_rewards: bool) -> dict[str, Any]:
        reads: dict[str, Any] = {
            name: name for name in ("observation", "action", "next_observation")
        }
        reads["reward"] = At("reward", range(n_steps), pad="zero") if single_rewards else "reward"
        return reads | {"terminated": At("terminated", range(n_steps), mask=True)}

    def _draw(self, batch_size: int, *options: Any) -> Nest:
        """Samples a view that has the `_reads` of these options."""

        def view_of(table: TableHandle) -> TableHandle:
            n_steps, gamma = self._horizon(), self._discount()
            wanted, latest = (table, n_steps, gamma, options), self._view
            if latest is None or latest[0] != wanted:
                view = table.view(self._reads(n_steps, *options), n_step=n_steps, discount=gamma)
                latest = self._view = (wanted, view)
            return latest[1]

        return self._store.sample(batch_size, view_of)

    def _as_samples(self, data: Nest, env: VecNormalize | None) -> Any:
        observation, next_observation = data["observation"], data["next_observation"]
        terminated, is_step = data["terminated"]  # its last step stands for those past the end
        rewards = self._normalize_reward(data["reward"].reshape(len(is_step), -1), env)
        discounts = None
        if (n_steps := is_step.shape[1]) > 1:
            powers = np.float32(self._discount()) ** np.arange(n_steps + 1, dtype=np.float32)
            discounts = powers[is_step.sum(1, keepdims=True)]
            if rewards.shape[1] > 1:
                rewards = (rewards * is_step) @ powers[:-1, None]
        as_tensor = self._tensor_maker()
        kind: Any = DictReplayBufferSamples if self._observations.is_dict else ReplayBufferSamples
        return kind(
            observations=self._as_observations(observation, env, as_tensor),
            actions=as_tensor(self._actions.for_batch(data["action"])),
            next_observations=self._as_observations(next_observation, env, as_tensor),
            dones=as_tensor(terminated[:, -1:].astype(np.float32)),
            rewards=as_tensor(rewards),
            discounts=None if discounts is None else as_tensor(discounts),
        )

    def _as_observations(self, sampled: Nest, env: VecNormalize | None, as_tensor: Any) -> Any:
        batch = self._normalize_obs(self._observations.for_batch(sampled), env)
        if isinstance(batch, dict):
            return {name: as_tensor(part) for name, part in batch.items()}
        return as_tensor(batch)

    def _tensor_maker(self) -> Callable[[Array], torch.Tensor]:
        """Makes no copy on the CPU, since a sampled array is the caller's alone."""
        if getattr(self.to_torch, "__func__", None) is not buffers.BaseBuffer.to_torch:
            return self.to_torch  # it is overridden
        if self.device == _CPU:
            return torch.from_numpy
        return lambda array: torch.from_numpy(array).to(self.device)

    def size(self) -> int:
        """Counts the steps of each environment, as SB3 does: the transitions over `n_envs`."""
        return super().size() if self._table is None else -(-len(self._store) // self.n_envs)

    def reset(self) -> None:
        """Removes every step. With a `table`, that includes those of other processes."""
        self._store.reset()
        vars(self).update(pos=0, full=False)

    def __getattr__(self, name: str) -> Any:
        if name == "dones" and self.optimize_memory_usage:
            return _Dones((self.pos - 1) % self.buffer_size)
        if name in self._arrays:
            raise AttributeError(_NO_ARRAYS.format(name))
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._arrays:
            raise AttributeError(_NO_ARRAYS.format(name))
        value = _checked(name, value)
        if name == "gamma" and "_store" in vars(self):
            value = real_number(name, value)
        if name in _OF_THE_STEPS and "_store" in vars(self):
            self._change(name, value)
        else:
            super().__setattr__(name, value)

    def _change(self, name: str, value: Any) -> None:
        """Makes the steps follow an attribute's new value, or refuses it."""
        attributes, store = vars(self), self._store
        old = attributes.get(name)
        is_position = name in ("pos", "full")
        if value == old and not (is_position and self._table is not None):
            return
        if name in _OF_THE_ENVIRONMENT:
            raise AttributeError(f"{name} cannot change; make a new buffer")
        if isinstance(store, SharedStore):
            remedy = "reset() empties it for every process" if is_position else "make a new buffer"
            raise AttributeError(f"with table=, the table decides {name}; {remedy}")
        if is_position:
            self._move(store, name, value)
        elif self.size():
            raise AttributeError(
                f"{name} cannot change while the buffer holds steps; call reset() first"
            )
        else:
            attributes[name] = value
            try:
                self._set_up()
            except BaseException:
                attributes[name] = old
                raise

    def _move(self, store: OwnStore, name: str, value: Any) -> None:
        """Obeys `pos = 0` and `full = False`, with which programs empty SB3's buffer."""
        if value != 0:
            raise AttributeError(
                f"a shmreplay buffer has no positions, so {name} cannot become {value!r}; call "
                "add(), or empty it with reset() or with pos, full = 0, False"
            )
        pos, full = (0, self.full) if name == "pos" else (self.pos, False)
        if not (pos or full):
            store.reset()
        elif not full:  # SB3 has its newest steps before `pos`
            store.keep_newest(pos * self.n_envs)
        vars(self).update(pos=pos, full=full)

    def __deepcopy__(self, memo: dict[int, Any]) -> ReplayBuffer:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if isinstance(twin._store, OwnStore) and isinstance(self._store, OwnStore):
            twin._store.become_copy_of(self._store)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Returns plain values. Later releases must load them, so no attribute may be renamed."""
        left_out = ("_observations", "_actions", "_store", "_view")
        attributes = {name: value for name, value in vars(self).items() if name not in left_out}
        return {"format": _PICKLE_FORMAT, "attributes": attributes, "data": self._store.save()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError("a later release of shmreplay saved this buffer; upgrade to load it")
        if state["format"] == 1:
            state = format_1.upgraded(state)
        vars(self).update(state["attributes"])
        model = loading_model(self)
        if model is not None:
            self.gamma = model.gamma
        self._set_up()
        self._store.load(state["data"])
