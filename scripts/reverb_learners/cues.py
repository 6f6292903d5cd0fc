"""A tiny task. Each step shows one of four cues, and the action of the same number earns 1."""

import dm_env
import numpy as np
from dm_env import specs

CUES = 4
EPISODE_STEPS = 10
TRAINING_STEPS = 1500
EVALUATION_EPISODES = 10


class Cues(dm_env.Environment):
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def _show(self) -> np.ndarray:
        self._cue = self._random.integers(CUES)
        return np.eye(CUES, dtype="float32")[self._cue]

    def reset(self) -> dm_env.TimeStep:
        self._steps = 0
        return dm_env.restart(self._show())

    def step(self, action: int) -> dm_env.TimeStep:
        self._steps += 1
        reward, ends = np.float32(action == self._cue), self._steps == EPISODE_STEPS
        kind = dm_env.StepType.LAST if ends else dm_env.StepType.MID
        return dm_env.TimeStep(kind, reward, np.float32(not ends), self._show())

    def observation_spec(self) -> specs.Array:
        return specs.Array((CUES,), "float32")

    def action_spec(self) -> specs.DiscreteArray:
        return specs.DiscreteArray(CUES)

    def reward_spec(self) -> specs.Array:
        return specs.Array((), "float32")

    def discount_spec(self) -> specs.BoundedArray:
        return specs.BoundedArray((), "float32", 0, 1)
