"""A table behind the interface of Stable-Baselines3's `HerReplayBuffer`."""

from __future__ import annotations

import itertools
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from shmreplay import At, Later, Spec
from shmreplay.common.arguments import real_number
from shmreplay.data.nests import Nest
from shmreplay.data.values import Array
from shmreplay.integrations.sb3.buffer import ReplayBuffer
from shmreplay.integrations.sb3.own_store import OwnStore

_GOALS = ("achieved_goal", "desired_goal")
_OBSERVATIONS = ("observation", "next_observation")
_ACHIEVED = "observation.achieved_goal"
_LONGEST_EPISODE = 4096
"""In steps, for the "episode" strategy, which looks back as far as an episode's start."""
_Strategy = her.GoalSelectionStrategy


def _widen_desired_goals(data: Nest) -> None:
    """Gives them the dtype that they have in SB3, which joins the two kinds of goal in torch."""
    achieved, desired = data["observation"]["achieved_goal"], data["observation"]["desired_goal"]
    if achieved.dtype != desired.dtype:
        joined = torch.cat([torch.from_numpy(goals[:0].ravel()) for goals in (achieved, desired)])
        for field in _OBSERVATIONS:
            data[field]["desired_goal"] = data[field]["desired_goal"].astype(joined.numpy().dtype)


def _mix_in_earlier_goals(goals: Array, data: Nest, rows: slice) -> None:
    """Turns goals from the rest of each episode into goals from all of it, each as likely."""
    earlier, is_inside = (part[rows] for part in data["earlier"])
    if is_inside[:, -1].any():
        raise ValueError(
            f"an episode has more than the {is_inside.shape[1] - 1:,} steps over which the "
            "'episode' strategy can look back; use 'future', or a table= whose Transitions have a "
            "higher before="
        )
    steps_before = is_inside.sum(1) - 1  # an episode's first observation is no goal
    places = np.random.randint(steps_before + data["last"].offset[rows])
    chosen = np.flatnonzero(places < steps_before)
    goals[chosen] = earlier[chosen, places[chosen]]


class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """Stands in for SB3's `HerReplayBuffer`.

    A sample takes the same time however many steps are stored. As in SB3, an episode's steps can be
    sampled once it has ended.

    Args:
        buffer_size, observation_space, action_space, env, device, n_envs: As in SB3.
        optimize_memory_usage, handle_timeout_termination, n_sampled_goal: Likewise.
        goal_selection_strategy: "future", "final" or "episode", as in SB3.
        copy_info_dict: As in SB3. Each `info` is pickled.
        options: `compress`, `frame_stack`, `stack_axis`, `n_steps`, `gamma` and `table`, as for
            `ReplayBuffer`. With `n_steps`, each step's reward is computed for the new goal. A table
            needs `Transitions(future=["achieved_goal"])` and, for "episode", a `before` of at least
            the steps of an episode.

    Raises:
        ValueError: The strategy is unknown, or the observation has no goals.

    Example:
        >>> from stable_baselines3 import DQN
        >>> from stable_baselines3.common.envs import BitFlippingEnv
        >>> from shmreplay.integrations.sb3 import HerReplayBuffer
        >>> options = {"buffer_size": 100, "replay_buffer_class": HerReplayBuffer}
        >>> model = DQN("MultiInputPolicy", BitFlippingEnv(4), **options)
        >>> buffer, obs, action = model.replay_buffer, model.env.reset(), np.array([0])
        >>> next_obs, reward, _, infos = model.env.step(action)
        >>> buffer.add(obs, next_obs, action, reward, [True], infos)
        >>> buffer.size(), buffer.sample(5).rewards[-1].item() == 0  # its goal is what it reached
        (1, True)
        >>> buffer.reset()
        >>> buffer.truncate_last_trajectory()  # no episode is open, so it does nothing
    """

    _arrays = ReplayBuffer._arrays | {"infos", "ep_start", "ep_length"}
    _looks_back = False
    """Whether its items reach back, as they do once it has had the "episode" strategy."""
    _longest = 0
    """If so, the steps of the longest episode that was added."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: her.GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {}
        if not all(goal in parts for goal in _GOALS):
            raise ValueError(f"HER needs a Dict observation with {_GOALS}, not {observation_space}")
        self.env = env
        self.copy_info_dict = copy_info_dict
        self.goal_selection_strategy = goal_selection_strategy  # type: ignore[assignment]
        self.n_sampled_goal = n_sampled_goal
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            **options,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "goal_selection_strategy":
            strategy = _Strategy.__members__.get(str(getattr(value, "name", value)).upper())
            if strategy is None:
                raise ValueError(f"{name} must be 'future', 'final' or 'episode', not {value!r}")
            value = strategy
            if value is _Strategy.EPISODE and not self._looks_back:
                self._start_looking_back()
        elif name == "n_sampled_goal":
            if real_number(name, value) < 0:
                raise ValueError(f"n_sampled_goal must be 0 or more, not {value}")
            self.her_ratio = 1 - 1 / (value + 1)
        elif name == "her_ratio" and not 0 <= real_number(name, value) <= 1:
            raise ValueError(f"her_ratio must be from 0 to 1, not {value}")
        super().__setattr__(name, value)

    def _start_looking_back(self) -> None:
        needs_new_table = isinstance(vars(self).get("_store"), OwnStore)
        if needs_new_table and self.size():
            raise AttributeError(
                "goal_selection_strategy cannot become 'episode' while the buffer holds steps; "
                "call reset() first"
            )
        self._looks_back = True
        if needs_new_table:
            self._set_up()

    def _signature(self) -> dict[str, Nest]:
        extras = {"extras": {"info": Spec((), object)}} if self.copy_info_dict else {}
        return super()._signature() | extras

    def _reach(self) -> dict[str, Any]:
        return {"future": ["achieved_goal"], "before": _LONGEST_EPISODE * self._looks_back}

    def _extras(self, infos: list[dict[str, Any]]) -> Nest:
        return {"info": [dict(info) for info in infos]} if self.copy_info_dict else None

    def _reads(self, n_steps: int, single_rewards: bool, *hindsight: Any) -> dict[str, Any]:
        strategy, steps_back = hindsight
        reads = super()._reads(n_steps, single_rewards)
        reads["achieved"] = At(_ACHIEVED, range(1, n_steps + 1))
        reads["goal"] = Later(_ACHIEVED, discount=1.0 if strategy is _Strategy.FINAL else None)
        if strategy is _Strategy.EPISODE:
            reads["last"] = Later(_ACHIEVED, discount=1.0)
            reads["earlier"] = At(_ACHIEVED, range(0, -steps_back - 1, -1), mask=True)
        if self.copy_info_dict:
            reads["infos"] = At("extras.info", range(n_steps))
        return reads

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[Any]
    ) -> None:
        """Stores a step of each environment.

        Args:
            obs, next_obs, action, reward, done, infos: As in SB3.
        """
        store = self._store
        if self._looks_back and isinstance(store, OwnStore):
            steps = max(store.count_waiting().tolist()) + 1
            self._longest = min(max(self._longest, steps), _LONGEST_EPISODE)
        super().add(obs, next_obs, action, reward, done, infos)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draws a batch, whose last rows have achieved goals as their desired ones.

        Args:
            batch_size: How many transitions.
            env: The `VecNormalize` by which to normalize observations and rewards.

        Returns:
            SB3's `DictReplayBufferSamples`.

        Raises:
            RuntimeError: No episode has ended yet, or a loaded buffer has not had `set_env`.
        """
        if not len(self._store):
            raise RuntimeError(
                "Unable to sample before the end of the first episode; set learning_starts above "
                "the steps of an episode, times the number of environments"
            )
        if self.env is None:
            raise RuntimeError("HER needs the environment to compute rewards; call set_env(env)")
        steps_back = self._longest if self._table is None else self._store.items.before
        has_sums = self._horizon() > 1
        data = self._draw(batch_size, has_sums, self.goal_selection_strategy, steps_back)
        _widen_desired_goals(data)
        relabelled = int(self.her_ratio * batch_size)
        if relabelled:
            self._relabel(data, relabelled, self.env)
        return self._as_samples(data, env)

    def _relabel(self, data: Nest, count: int, env: VecEnv) -> None:
        rows = slice(-count, None)
        goals = data["goal"].value[rows]
        if "earlier" in data:
            _mix_in_earlier_goals(goals, data, rows)
        for field in _OBSERVATIONS:
            desired = data[field]["desired_goal"][rows]
            desired[:] = goals.reshape(desired.shape)
        is_step = data["terminated"].mask
        places: Any = rows  # of the relabelled steps, among all the batch's steps in a line
        if (n_steps := is_step.shape[1]) > 1:
            places = np.flatnonzero(is_step[rows])
            goals = goals.take(places // n_steps, axis=0)
            places += (len(is_step) - count) * n_steps
        achieved = data["achieved"].reshape(-1, *goals.shape[1:])[places]
        if goals.ndim == 1:  # SB3 gives Discrete goals as a column
            goals, achieved = goals[:, None], achieved[:, None]
        infos: Any
        if self.copy_info_dict:
            infos = data["infos"].reshape(-1)[places]
        else:
            infos = [{} for _ in itertools.repeat(None, len(goals))]
        [rewards] = env.env_method("compute_reward", achieved, goals, infos, indices=[0])
        data["reward"].reshape(-1)[places] = np.asarray(rewards).reshape(len(goals))

    def truncate_last_trajectory(self) -> None:
        """Ends the open episodes as truncated, so that their steps can be sampled."""
        if self._store.has_waiting_steps():
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated. To go on with it, "
                "pass truncate_last_traj=False to load_replay_buffer",
                stacklevel=2,
            )
            self._store.end_episodes()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["attributes"]["env"] = None  # it may not pickle, and loading calls set_env
        return state
