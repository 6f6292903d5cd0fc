"""A naive model of sequence tables: it keeps whole episodes, and copies steps into every item.

A step is a number above 0, from which all of its values follow. Step 0 is padding.
"""

import dataclasses
from typing import Any

import numpy as np

from shmreplay import Episodes, Padded, Ragged, Spec

LEAVES = {
    "id": (Spec((), "int64"), lambda step: step),
    "frame": (Spec((2, 2), "uint8"), lambda step: [[step % 251, step % 7], [step % 3, step % 2]]),
    "tokens": (Spec((None,), "int32"), lambda step: [step] * (step % 4)),
    "text": (Spec((), str), lambda step: f"é{step}" if step else ""),
    "thing": (Spec((), object), lambda step: {step} if step else None),
}
FIXED, MIXED = ("id", "frame"), tuple(LEAVES)


def signature(names):
    return {name: LEAVES[name][0] for name in names}


def value(name, steps):
    """For one step, or for nested lists of them."""
    if isinstance(steps, list):
        return [value(name, step) for step in steps]
    return LEAVES[name][1](steps)


def values(names, steps):
    return {name: value(name, steps) for name in names}


def arrays(names, steps):
    """The same as a user would pass it: fixed leaves are arrays."""
    return {
        name: np.array(leaf, LEAVES[name][0].dtype) if name in FIXED else leaf
        for name, leaf in values(names, steps).items()
    }


def plain(data, row=...):
    """One item of a batch, or a whole nest, as lists and Python values."""
    if isinstance(data, dict):
        return {name: plain(child, row) for name, child in data.items()}
    if isinstance(data, Padded):
        return Padded(*(plain(child, row) for child in data))
    if row is not ...:
        data = data[row]
    if isinstance(data, Ragged):
        return [plain(part) for part in data]
    return data.tolist() if isinstance(data, np.ndarray | np.generic) else data


@dataclasses.dataclass
class Item:
    data: Any
    steps: set
    """Those that the table must keep for it."""


class StepModel:
    """One environment of a Windows or Episodes stream. Calls return the items they complete."""

    def __init__(self, items, names):
        self.items, self.names = items, names
        if isinstance(items, Episodes):
            self.length = self.stride = items.max_length or 10**9
        else:
            self.length, self.stride = items.length, items.stride
        self.steps, self.next_start, self.covered = [], 0, 0

    def append(self, step):
        self.steps.append(step)
        return [self._cut()] if len(self.steps) == self.next_start + self.length else []

    def end(self):
        keeps_rest = isinstance(self.items, Episodes) or self.items.pad
        uncovered = len(self.steps) > max(self.covered, self.next_start)
        made = [self._cut()] if keeps_rest and uncovered else []
        while getattr(self.items, "tails", False) and self.next_start < len(self.steps):
            made.append(self._cut())
        self.steps, self.next_start, self.covered = [], 0, 0
        return made

    def waiting(self):
        """The steps that a later item may need."""
        return set(self.steps[self.next_start :])

    def _cut(self):
        steps = self.steps[self.next_start :]
        self.next_start, self.covered = self.next_start + self.stride, len(self.steps)
        if isinstance(self.items, Episodes) or not self.items.pad:
            return Item(values(self.names, steps), set(steps))
        padded = steps + [0] * (self.length - len(steps))
        return Item(Padded(values(self.names, padded), [s > 0 for s in padded]), set(steps))


def reward_of(step):
    return step % 5 - 1.5


class TransitionModel:
    """A step stands for an observation, and for the action and reward that led to it."""

    def __init__(self, items, names, has_extras):
        self.items, self.names, self.has_extras = items, names, has_extras
        self.steps, self.made = [], 0

    def start(self, step):
        self.steps, self.made = [step], 0

    def step(self, step, terminated, truncated):
        self.steps.append(step)
        if terminated or truncated:
            return self.end(terminated)
        return [self._cut(False)] if len(self.steps) > self.made + self.items.n_step else []

    def end(self, terminated=False):
        made = [self._cut(terminated) for _ in self.steps[self.made + 1 :]]
        self.steps, self.made = [], 0
        return made

    def waiting(self):
        return set(self.steps[self._first_frame(self.made) :])

    def _first_frame(self, time):
        return max(0, time + 1 - (self.items.frame_stack or 1))

    def _observation(self, time):
        items, frames = self.items, self.steps[self._first_frame(time) : time + 1]
        if items.frame_stack is None:
            return values(self.names, self.steps[time])
        padding = 0 if items.frame_padding == "zero" else self.steps[0]
        frames = [padding] * (items.frame_stack - len(frames)) + frames
        stacked = items.stacked or self.names
        return {name: value(name, frames if name in stacked else frames[-1]) for name in self.names}

    def _cut(self, terminated):
        now, self.made = self.made, self.made + 1
        later = min(now + self.items.n_step, len(self.steps) - 1)
        rewards = [reward_of(step) for step in self.steps[now + 1 : later + 1]]
        discount = self.items.discount
        is_last = terminated and later == len(self.steps) - 1
        data = {
            "observation": self._observation(now),
            "action": -self.steps[now + 1],
            "reward": sum(reward * discount**k for k, reward in enumerate(rewards)),
            "bootstrap_discount": 0 if is_last else discount ** len(rewards),
            "next_observation": self._observation(later),
        }
        if self.has_extras:
            data["extras"] = values(self.names, self.steps[now + 1])
        return Item(data, set(self.steps[self._first_frame(now) : later + 1]))
