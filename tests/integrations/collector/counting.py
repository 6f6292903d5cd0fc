"""An environment whose observations say where they came from, and policies for it.

Workers import this module, so it stays light.
"""

import functools

import gymnasium
import numpy as np
from gymnasium import spaces

from shmreplay.handle.autoreset import mode_name
from shmreplay.integrations.gymnasium import Decision
from shmreplay.integrations.gymnasium.recorders import make_recorder
from shmreplay.integrations.gymnasium.resets import autoreset_mode
from shmreplay.integrations.gymnasium.rollout import Rollout


class Counting(gymnasium.Env):
    """Observes (identity, episode, step) in an array that it reuses, and rewards step t with t.

    Even episodes terminate, and odd ones are truncated.
    """

    observation_space = spaces.Box(0, 2**40, (3,), np.int64)
    action_space = spaces.Discrete(1_000_000)

    def __init__(self, length=3, on_step=None, on_close=None):
        self.length, self.on_step, self.on_close = length, on_step, on_close
        self.state = np.array([0, -1, 0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.state.copy()  # Gymnasium keeps the last as its final_obs
        if seed is not None:
            self.state[0] = 10 * seed + self.length
        self.state[1:] = self.state[1] + 1, 0
        return self.state, {}

    def step(self, action):
        if self.on_step:
            self.on_step()
        self.state[2] += 1
        _, episode, step = self.state.tolist()
        ended = step == self.length
        return self.state, step, ended and episode % 2 == 0, ended and episode % 2 == 1, {}

    def close(self):
        if self.on_close:
            self.on_close()


def vector(mode, kind=gymnasium.vector.SyncVectorEnv):
    """Episodes of 3 and 5 steps."""
    return kind([functools.partial(Counting, length) for length in (3, 5)], autoreset_mode=mode)


class Remembering:
    """Acts with its weights, and has as extras the steps since it was last told of a reset."""

    def __init__(self):
        self.weights, self.age = 0, 0

    def load_state_dict(self, weights):
        self.weights = weights["value"]

    def reset(self, starting):
        self.age = np.where(starting, 0, self.age)

    def __call__(self, observation):
        self.age = self.age + 1
        return Decision(np.full(observation.shape[:-1], self.weights), self.age - 1)


def record(handle, env, calls=7, *, policy=None, transform=None, include=(), stated=None):
    """Runs a worker's loop in this process, into the emptied table. Returns the episodes."""
    handle.reset()
    stated = stated and mode_name(stated, None)
    mode, episodes = autoreset_mode(env, stated), []
    with make_recorder(handle, env, mode, transform, include) as recorder:
        policy = policy or (lambda _: env.action_space.sample())
        rollout = Rollout(env, mode, policy, 0, 0, stated is not None)
        recorder.start(rollout.observation, None)
        for _ in range(calls):
            step = rollout.step()
            recorder.record(step)
            episodes += step.episodes
            if step.needs_reset:
                recorder.start(*rollout.reset_ended())
    return episodes
