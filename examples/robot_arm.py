"""The simulated arm of robot.py, its camera, and the person who can take over from it."""

import numpy as np

PIXELS = 64
SPEED = 0.06  # the furthest that the gripper moves along an axis in a step, in table widths
LONGEST_EPISODE = 30
PATIENCE = 3  # how many steps away from the target the person watches before taking over


class Arm:
    """A green gripper must reach a red target. Only the camera shows where the target is."""

    def __init__(self, seed=None):
        self._random = np.random.default_rng(seed)

    def reset(self):
        self._gripper, self._target = self._random.uniform(0.1, 0.9, (2, 2))
        self._steps = self._mistakes = 0
        return self._observe()

    def step(self, action):
        """Returns the observation, the reward, and whether the episode terminated or timed out."""
        before = self._distance()
        self._gripper = np.clip(self._gripper + SPEED * np.clip(action, -1, 1), 0.05, 0.95)
        reward = (before - self._distance()) / SPEED
        self._steps += 1
        self._mistakes += reward < 0
        return self._observe(), reward, self._distance() < SPEED, self._steps == LONGEST_EPISODE

    def person_takes_over(self):
        return self._mistakes >= PATIENCE

    def persons_action(self):
        return np.clip(4 * (self._target - self._gripper), -1, 1)

    def _distance(self):
        return np.linalg.norm(self._target - self._gripper)

    def _observe(self):
        y, x = np.mgrid[:PIXELS, :PIXELS] / (PIXELS - 1)
        frame = self._random.normal(40, 2, (PIXELS, PIXELS, 3))  # the table, and sensor noise
        for channel, place in enumerate([self._target, self._gripper]):
            frame[..., channel] += 200 * (np.hypot(x - place[0], y - place[1]) < 0.06)
        return {"camera": frame.clip(0, 255).astype(np.uint8), "gripper": self._gripper}
