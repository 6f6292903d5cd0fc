"""Steps to give to both SB3's buffers and ours, and their batches in a form that compares."""

import gc
import os
import traceback

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv

from shmreplay.integrations.sb3 import ReplayBuffer

VECTOR = spaces.Box(-9, 9, (3,), "float32")
IMAGE = spaces.Box(0, 255, (36, 36, 1), "uint8")
TORQUE = spaces.Box(-2, 2, (2,), "float64")
GOALS = spaces.Dict(observation=VECTOR, achieved_goal=VECTOR, desired_goal=VECTOR)
KINDS = (ReplayBuffer, buffers.ReplayBuffer)


class Noise(gymnasium.Env):
    """Random observations and rewards, in short episodes that end either way."""

    def __init__(self, observation_space, action_space=TORQUE):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, luck, bonus = self.np_random.random(3)
        info = {"bonus": bonus}
        return self.observation_space.sample(), reward, luck < 0.15, 0.1 < luck < 0.25, info

    def compute_reward(self, achieved, desired, infos):
        return (achieved - desired).sum(axis=1) + [info.get("bonus", 0) for info in infos]


def noise(observation_space, action_space=TORQUE, n_envs=3):
    env = DummyVecEnv([lambda: Noise(observation_space, action_space)] * n_envs)
    env.seed(0)
    env.action_space.seed(0)
    return env


def play(env, count):
    """The arguments of that many calls of `add`, from a reset on."""
    steps, observation = [], env.reset()
    for _ in range(count):
        actions = np.array([env.action_space.sample() for _ in range(env.num_envs)])
        before = each(np.copy, observation)
        observation, rewards, dones, infos = env.step(actions)
        after = each(np.copy, observation)
        for number in np.flatnonzero(dones):
            last = infos[number]["terminal_observation"]
            for name, part in parts(after).items():
                part[number] = parts(last)[name]
        steps.append((before, after, actions, rewards, dones, infos))
    return steps


def ended(steps):
    """The steps, with a time limit at the last, so that no transition waits for more."""
    *first, (obs, next_obs, actions, rewards, _, infos) = steps
    infos = [info | {"TimeLimit.truncated": True} for info in infos]
    return [*first, (obs, next_obs, actions, rewards, np.ones(len(infos), bool), infos)]


def parts(observation):
    return observation if isinstance(observation, dict) else {None: observation}


def each(function, observation):
    if isinstance(observation, dict):
        return {name: function(part) for name, part in observation.items()}
    return function(observation)


def make(kind, env, size=60, /, **options):
    options |= {"n_envs": env.num_envs, "device": "cpu"}
    return kind(size, env.observation_space, env.action_space, **options)


def fill(buffer, steps):
    for obs, next_obs, *rest in steps:
        buffer.add(each(np.copy, obs), each(np.copy, next_obs), *rest)  # SB3 reshapes in place
    return buffer


def columns(batch):
    return {
        (field, name): tensor.numpy()
        for field, value in batch._asdict().items()
        if value is not None
        for name, tensor in sorted(parts(value).items())
    }


def distinct_rows(batch):
    """Each row's sums, which may differ by rounding, under the bytes of all its other values."""
    exact, sums = [], []
    for (field, _), array in columns(batch).items():
        (sums if field in ("rewards", "discounts") else exact).append(array)
    keys = np.hstack([array.reshape(len(array), -1).view("u1") for array in exact])
    return dict(zip(map(bytes, keys), np.hstack(sums).tolist(), strict=True))


def assert_same_batches(ours, theirs, env=None, draws=1500):
    """The two buffers give the same set of rows, with the same types and shapes."""
    np.random.seed(0)
    one, other = ours.sample(draws, env), theirs.sample(draws, env)
    assert type(one) is type(other)
    kinds = [{key: (a.dtype, a.shape) for key, a in columns(b).items()} for b in (one, other)]
    assert kinds[0] == kinds[1]
    one, other = distinct_rows(one), distinct_rows(other)
    assert len(one.keys() ^ other.keys()) == 0, (len(one), len(other))
    np.testing.assert_allclose([one[key] for key in other], list(other.values()), 1e-5, 1e-6)


def small():
    """Arguments for a quick model. They are made anew, since SAC changes its `policy_kwargs`."""
    sizes = {"buffer_size": 200, "batch_size": 8, "learning_starts": 30}
    return sizes | {"seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [8]}}


def in_a_child(work, meanwhile=lambda: None):
    """Forks, and runs `work` in the child once the parent has run `meanwhile`."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(reading, 1)
            work()
            gc.collect()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    try:
        meanwhile()
    finally:
        os.write(writing, b"!")
        os.close(reading)
        os.close(writing)
    assert os.waitpid(child, 0)[1] == 0
