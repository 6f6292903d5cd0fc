"""The buffer for hindsight experience replay, against Stable-Baselines3's own."""

import pickle

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
from gymnasium import spaces
from sb3_support import (
    GOALS,
    assert_same_batches,
    ended,
    fill,
    make,
    noise,
    play,
)
from stable_baselines3.common.vec_env import VecNormalize

from shmreplay.integrations.sb3 import HerReplayBuffer


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_hindsight_batches_equal_sb3s(copy_info_dict, strategy):
    env = noise(GOALS, n_envs=2)
    steps, options = play(env, 16), {"env": env, "copy_info_dict": copy_info_dict}
    options["goal_selection_strategy"] = strategy
    ours = make(HerReplayBuffer, env, **options)
    with pytest.raises(RuntimeError, match="end of the first episode"):
        ours.sample(1)
    theirs = fill(make(sb3.HerReplayBuffer, env, **options), steps)
    assert_same_batches(fill(ours, steps), theirs, draws=5000)
    normalizer = VecNormalize(env)
    play(normalizer, 10)
    assert_same_batches(ours, theirs, normalizer, draws=5000)
    stored = {goal.tobytes() for step in steps for goal in step[0]["desired_goal"]}
    goals = ours.sample(10).observations["desired_goal"].numpy()
    assert [goal.tobytes() in stored for goal in goals] == [True] * 2 + [False] * 8


def counted_episode(length):
    """One environment's steps, whose goals and bonuses count them. The last is terminal."""
    seen = [dict.fromkeys(GOALS, np.full((1, 3), time, np.float32)) for time in range(length + 1)]
    return [
        (
            seen[time],
            seen[time + 1],
            np.zeros((1, 2)),
            [-1],
            [time + 1 == length],
            [{"bonus": time}],
        )
        for time in range(length)
    ]


@pytest.mark.parametrize("how", ["argument", "assignment", "pickle", "shared"])
def test_the_episode_strategy_gives_every_step_every_goal_as_often(how, shared):
    env = noise(GOALS, n_envs=1)
    options = {} if how == "assignment" else {"goal_selection_strategy": "episode"}
    if how == "shared":
        options["table"] = f"{shared.name}/whole episodes"
    ours = make(HerReplayBuffer, env, env=env, **options)
    ours.goal_selection_strategy, ours.her_ratio = "episode", 1
    fill(ours, counted_episode(5))
    if how == "pickle":
        ours.goal_selection_strategy = "final"
        ours = pickle.loads(pickle.dumps(ours))
        ours.set_env(env)
        ours.goal_selection_strategy = "episode"
    seen = ours.sample(25_000).observations
    pairs = (5 * seen["observation"] + seen["desired_goal"] - 1)[:, 0].long()
    counts = np.bincount(pairs, minlength=25)
    assert len(counts) == 25
    assert ((counts - 1000) ** 2 / 1000).sum() < 60  # chi-square, with 24 degrees of freedom
    if how == "shared":
        with pytest.raises(ValueError, match=r"more than the 5 steps.*before="):
            fill(ours, counted_episode(6)).sample(1000)


@pytest.mark.parametrize("is_shared", [False, True])
def test_hindsight_with_n_steps_computes_each_steps_reward_for_the_new_goal(is_shared, shared):
    env = noise(GOALS, n_envs=1)
    options = {"table": f"{shared.name}/more goals"} if is_shared else {"copy_info_dict": True}
    ours = make(HerReplayBuffer, env, env=env, n_steps=3, gamma=0.5, **options)
    batch = fill(ours, counted_episode(6)).sample(500)
    now, goal = (batch.observations[name][:, 0].int() for name in ("observation", "desired_goal"))
    columns = [batch.next_observations["observation"][:, :1], batch.dones, batch.discounts]
    found = np.hstack([*columns, batch.rewards]).tolist()
    for row, (first, goal_time) in enumerate(zip(now.tolist(), goal.tolist(), strict=True)):
        times = range(first, min(first + 3, 6))
        rewards = [
            3 * (t + 1 - goal_time) + t * (not is_shared) if row >= 100 else -1 for t in times
        ]
        total = sum(0.5**delay * reward for delay, reward in enumerate(rewards))
        assert found[row] == [times.stop, times.stop == 6, 0.5 ** len(times), total]
    assert len(set(zip(now[100:].tolist(), goal[100:].tolist(), strict=True))) == 21


@pytest.mark.parametrize(
    ("achieved", "desired"),
    [("float32", "int64"), ("float64", "float32"), ("int16", "float32"), ("int64", "uint8")],
)
def test_hindsight_goals_of_two_dtypes_are_as_in_sb3(achieved, desired):
    goals = {"achieved_goal": achieved, "desired_goal": desired}
    space = spaces.Dict({name: spaces.Box(0, 99, (2,), dtype) for name, dtype in goals.items()})
    env = noise(space, n_envs=1)
    steps = ended(play(env, 8))
    kinds = (HerReplayBuffer, sb3.HerReplayBuffer)
    assert_same_batches(*(fill(make(kind, env, env=env), steps) for kind in kinds), draws=3000)
