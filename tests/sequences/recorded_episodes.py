"""Random episodes, the ways to write them into a Transitions table, and the items that they make.

Each step's action is a number of its own, by which its item is found again.
"""

import dataclasses
import itertools

import numpy as np

from shmreplay import Spec


@dataclasses.dataclass
class Step:
    environment: int
    action: int
    observation: dict
    reward: np.ndarray
    next_observation: dict
    episode: list
    terminated: bool = False
    truncated: bool = False

    @property
    def time(self):
        return self.action - self.episode[0].action

    @property
    def ends(self):
        return self.terminated or self.truncated


@dataclasses.dataclass
class World:
    """What an environment shows: "pixels", a "goal" that is never stacked, and perhaps a "note"."""

    items: object
    frame: tuple = (2,)
    dtype: str = "uint8"
    reward_shape: tuple = ()
    has_note: bool = False
    break_chance: float = 0.0
    paddings: tuple = ("first", "zero", "none")

    def signature(self):
        example = self.first_observation(np.random.default_rng(0))
        observation = Spec.like(example) | ({"note": Spec((), str)} if self.has_note else {})
        step = {"observation": observation, "action": Spec((), "int64")}
        step["extras"] = {"twice": Spec((), "int32")}
        return step | ({"reward": Spec(self.reward_shape, "float32")} if self.reward_shape else {})

    def new_frame(self, rng):
        size = np.prod(self.frame, dtype=int) * np.dtype(self.dtype).itemsize
        return rng.integers(0, 256, size, np.uint8).view(self.dtype).reshape(self.frame)

    def observe(self, rng, pixels):
        observation = {"pixels": pixels, "goal": rng.normal(size=2).astype("float32")}
        return observation | ({"note": "x" * rng.integers(4)} if self.has_note else {})

    def first_observation(self, rng):
        frame, items = self.new_frame(rng), self.items
        if items.stack_axis is None:
            return self.observe(rng, frame)
        padding = rng.choice(self.paddings)
        older = [
            {"first": frame, "zero": np.zeros_like(frame), "none": self.new_frame(rng)}[padding]
            for _ in range(items.frame_stack - 1)
        ]
        return self.observe(rng, np.concatenate([*older, frame], items.stack_axis))

    def next_observation(self, rng, observation):
        frame, items = self.new_frame(rng), self.items
        if items.stack_axis is None:
            return self.observe(rng, frame)
        older = np.split(observation["pixels"], items.frame_stack, items.stack_axis)[1:]
        pixels = np.concatenate([*older, frame], items.stack_axis)
        if rng.random() < self.break_chance:  # one bit, anywhere
            data = pixels.reshape(-1).view(np.uint8)
            data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        return self.observe(rng, pixels)

    def play(self, rng, environments, steps, end_chance):
        """Returns each environment's steps. Its last one ends an episode."""
        actions = itertools.count(1)
        played = [[] for _ in range(environments)]
        for number, own in enumerate(played):
            for time in range(steps):
                starts = not own or own[-1].ends
                now = self.first_observation(rng) if starts else own[-1].next_observation
                reward = rng.normal(size=self.reward_shape).astype("float32")
                later, episode = self.next_observation(rng, now), [] if starts else own[-1].episode
                step = Step(number, next(actions), now, reward, later, episode)
                if rng.random() < end_chance or time == steps - 1:
                    step.terminated, step.truncated = [(1, 0), (0, 1), (1, 1)][rng.integers(3)]
                episode.append(step)
                own.append(step)
        return played

    def seen(self, episode, time):
        """The observation after that many steps of an episode, as a sample has it."""
        items = self.items

        def at(time):
            return episode[time - 1].next_observation if time > 0 else episode[0].observation

        if items.frame_stack is None or items.stack_axis is not None:
            return at(time)
        frames = [
            at(earlier)["pixels"] for earlier in range(time + 1 - items.frame_stack, time + 1)
        ]
        for place in range(items.frame_stack - 1 - time) if items.frame_padding == "zero" else ():
            frames[place] = np.zeros_like(frames[place])
        return at(time) | {"pixels": np.stack(frames)}

    def expected(self, step, future_offset=None):
        items, episode = self.items, step.episode
        spanned = episode[step.time : step.time + items.n_step]
        total, weight = np.zeros(self.reward_shape), 1.0
        for each in spanned:
            total, weight = total + weight * each.reward.astype("float64"), weight * items.discount
        item = {
            "observation": self.seen(episode, step.time),
            "action": np.int64(step.action),
            "extras": {"twice": np.int32(2 * step.action)},
            "reward": total.astype("float32"),
            "bootstrap_discount": np.float32(0 if spanned[-1].terminated else weight),
            "next_observation": self.seen(episode, step.time + len(spanned)),
        }
        if items.future is not None:
            assert 1 <= future_offset <= len(episode) - step.time
            goal = self.seen(episode, step.time + future_offset)
            item["future_observation"] = {name: goal[name] for name in items.future}
            item["future_offset"] = np.int32(future_offset)
        return item

    def check(self, data, played):
        """Compares each item of a batch, bit for bit, with the one that its action names."""
        steps = {step.action: step for own in played for step in own}
        for row, action in enumerate(data["action"].tolist()):
            offset = int(data["future_offset"][row]) if "future_offset" in data else None
            assert bits(data, row) == bits(self.expected(steps[action], offset))


def bits(nest, row=...):
    if isinstance(nest, dict):
        return {name: bits(child, row) for name, child in nest.items()}
    value = nest if row is ... else nest[row]
    return value if isinstance(value, str) else (value.dtype, value.shape, value.tobytes())


def stacked(values):
    """Gives nests a leading axis."""
    if isinstance(values[0], dict):
        return {name: stacked([value[name] for value in values]) for name in values[0]}
    return list(values) if isinstance(values[0], str | list) else np.stack(values)


class Writer:
    """Writes what was played through one stream, in any mix of single steps and bulk writes."""

    def __init__(self, handle, played, rng, is_vector, autoreset):
        self.stream = handle.stream(len(played) if is_vector else None, autoreset=autoreset)
        self.played, self.rng, self.is_vector, self.mode = played, rng, is_vector, autoreset
        self.times = [0] * len(played)
        self.started = [False] * len(played)
        self.just_ended = [False] * len(played)
        self.keys = []

    def shaped(self, by_environment):
        return stacked(by_environment) if self.is_vector else by_environment[0]

    def pick(self):
        """Returns each environment's next step, or any for one that is done, and which move."""
        steps = [own[min(time, len(own) - 1)] for own, time in zip(self.played, self.times)]  # noqa: B905
        pairs = zip(self.played, self.times, strict=True)
        return steps, [time < len(own) and self.rng.random() < 0.8 for own, time in pairs]

    def columns(self, steps):
        return {
            "observations": self.shaped([step.observation for step in steps]),
            "actions": self.shaped([np.int64(step.action) for step in steps]),
            "rewards": self.shaped([step.reward for step in steps]),
            "next_observations": self.shaped([step.next_observation for step in steps]),
            "terminated": self.shaped([np.bool_(step.terminated) for step in steps]),
            "truncated": self.shaped([np.bool_(step.truncated) for step in steps]),
            "extras": self.shaped([{"twice": np.int32(2 * step.action)} for step in steps]),
        }

    def advance(self, steps, moved):
        for number in np.flatnonzero(moved):
            self.times[number] += 1
            self.just_ended[number] = steps[number].ends
            self.started[number] = not steps[number].ends

    def write_step(self):
        steps, moved = self.pick()
        columns = self.columns(steps)
        first = columns["observations"]
        starting = [move and not started for move, started in zip(moved, self.started)]  # noqa: B905
        if self.mode == "next_step":
            resetting = [start and ended for start, ended in zip(starting, self.just_ended)]  # noqa: B905
            self.step(columns | {"next_observations": first}, resetting)
            starting = [start and not reset for start, reset in zip(starting, resetting)]  # noqa: B905
        self.stream.start(first, where=self.shaped(list(map(np.bool_, starting))))
        self.advance(steps, moved)
        if self.mode != "same_step":
            return self.step(columns, moved)
        coming = self.pick()[0]
        shown = [
            later.observation if step.ends else step.next_observation
            for step, later in zip(steps, coming, strict=True)
        ]
        finals = columns["next_observations"]
        self.step(columns | {"next_observations": self.shaped(shown)}, moved, finals)
        self.started = [started or move for started, move in zip(self.started, moved, strict=True)]
        return None

    def step(self, columns, where, final_observation=None):
        names = ("actions", "rewards", "next_observations", "terminated", "truncated")
        keys = self.stream.step(
            *(columns[name] for name in names),
            extras=columns["extras"],
            final_observation=final_observation,
            where=self.shaped(list(map(np.bool_, where))),
        )
        self.keys.append(keys)

    def write_rows(self, count):
        moments = []
        for _ in range(count):
            steps, moved = self.pick()
            moments.append(self.columns(steps) | {"where": self.shaped(list(map(np.bool_, moved)))})
            self.advance(steps, moved)
        self.keys.append(self.stream.extend(**stacked(moments)))

    def write_all(self, bulk_chance):
        while any(time < len(own) for own, time in zip(self.played, self.times, strict=True)):
            if self.rng.random() < bulk_chance:
                self.write_rows(self.rng.integers(1, 20))
            else:
                self.write_step()
        self.stream.close()
