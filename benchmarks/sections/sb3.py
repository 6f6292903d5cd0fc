"""The buffers for Stable-Baselines3 beside its own, through the same calls on the same steps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.harness.results import OURS, Row, factor
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure, repeated
from benchmarks.workloads import atari_recordings, ours
from benchmarks.workloads.items import VECTOR
from shmreplay.integrations.sb3 import HerReplayBuffer, ReplayBuffer

SB3 = "SB3"
TIMES, MEMORY = "sb3", "sb3 memory"
GAME = "Seaquest"
# SB3's fastest set-up, given to both sides.
COMMON: dict[str, Any] = {"device": "cpu", "handle_timeout_termination": False}

Steps = Iterator[tuple[Any, ...]]
"""Arguments of `add`, without end."""


class Reaching(gymnasium.Env[Any, Any]):
    """Has the spaces and the reward of a robot arm's task. It is never stepped."""

    observation_space = Dict(
        observation=Box(0, 1, (25,)), achieved_goal=Box(0, 1, (3,)), desired_goal=Box(0, 1, (3,))
    )
    action_space = Box(-1, 1, (4,))

    def compute_reward(self, achieved: Any, desired: Any, infos: Any) -> Any:
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def rows(settings: Settings) -> Iterator[Row]:
    if SB3 not in settings.peers:
        return
    torch.set_num_threads(1)
    for n_steps in (1, 3):
        yield from _vector(settings, n_steps)
    for size in (10_000, 20_000 if settings.quick else 1_000_000):
        yield from _hindsight(settings, size)
    for compress in (False, True):
        yield from _atari(settings, compress)
    yield from _training(settings)


def _episodes(observations: Any, actions: Box, n_envs: int, length: int) -> list[tuple[Any, ...]]:
    """Makes one episode of each environment."""
    random = np.random.default_rng(0)

    def batch(space: Any) -> Any:
        if isinstance(space, Dict):
            return {name: batch(part) for name, part in space.items()}
        return random.random((n_envs, *space.shape), np.float32)

    seen = [batch(observations) for _ in range(length + 1)]
    rewards, infos = random.random((length, n_envs), np.float32), [{}] * n_envs
    ends = [np.full(n_envs, time == length - 1) for time in range(length)]
    return [(*seen[t : t + 2], batch(actions), rewards[t], ends[t], infos) for t in range(length)]


def _fill(sides: dict[str, Any], steps: list[tuple[Any, ...]]) -> dict[str, Steps]:
    """Fills each side's buffer, and returns the steps that come next for it."""
    later = {side: itertools.cycle(steps) for side in sides}
    for side, buffer in sides.items():
        for step in itertools.islice(later[side], buffer.buffer_size):
            buffer.add(*step)
    ours.settle(sides[OURS]._store.table)
    return later


def _memory(name: str, sides: dict[str, Any]) -> Row:
    """Ours is all that the table has allocated, and SB3's is its arrays of numbers."""
    table, theirs = sides[OURS]._store.table, sides[SB3]
    values = [v.values() if isinstance(v, dict) else [v] for v in vars(theirs).values()]
    arrays = [array for array in itertools.chain(*values) if isinstance(array, np.ndarray)]
    each = {
        OURS: table.info.allocated_bytes / len(table),
        SB3: sum(array.nbytes for array in arrays) / (theirs.buffer_size * theirs.n_envs),
    }
    row = Row(MEMORY, name, "B a step", {side: Figure.of([size]) for side, size in each.items()})
    row.notes["Gain"] = factor(row.ratio(SB3))
    return row


def _times(settings: Settings, name: str, calls: dict[str, Callable[[], object]]) -> Row:
    row = settings.times(TIMES, name, {side: repeated(call) for side, call in calls.items()})
    row.notes["Speed-up"] = factor(row.ratio(SB3))
    return row


def _add_and_sample(buffer: Any, steps: Steps, batch_size: int) -> Callable[[], object]:
    def call() -> object:
        buffer.add(*next(steps))
        return buffer.sample(batch_size)

    return call


def _vector(settings: Settings, n_steps: int) -> Iterator[Row]:
    kind = "vector" if n_steps == 1 else f"vector, {n_steps}-step"
    name = f"`add` for 4 environments and `sample(256)`, {kind}"
    if not settings.wants(name):
        return
    spaces = [Box(0, 1, VECTOR.fields[field][0]) for field in ("obs", "action")]
    size, options = settings.scaled(VECTOR).capacity, COMMON | {"n_envs": 4}
    theirs: Any = buffers.ReplayBuffer
    if n_steps > 1:
        theirs, options = buffers.NStepReplayBuffer, options | {"n_steps": n_steps}
    sides = {OURS: ReplayBuffer(size, *spaces, **options), SB3: theirs(size, *spaces, **options)}
    later = _fill(sides, _episodes(*spaces, n_envs=4, length=1000))
    yield _memory(kind, sides)
    row = _times(settings, name, {s: _add_and_sample(sides[s], later[s], 256) for s in sides})
    yield row.expect_lead(SB3, 1)


def _hindsight(settings: Settings, size: int) -> Iterator[Row]:
    name = f"hindsight `sample(256)`, {size:,} steps"
    if not settings.wants(name):
        return
    env = DummyVecEnv([Reaching])
    arguments = (size, env.observation_space, env.action_space, env)
    kinds = {OURS: HerReplayBuffer, SB3: stable_baselines3.HerReplayBuffer}
    # Many environments fill them sooner, and change nothing about a sample.
    sides = {side: kind(*arguments, n_envs=40, **COMMON) for side, kind in kinds.items()}
    _fill(sides, _episodes(*arguments[1:3], n_envs=40, length=50))
    if size > 10_000:
        yield _memory("hindsight", sides)
    calls = {side: lambda buffer=buffer: buffer.sample(256) for side, buffer in sides.items()}
    yield _times(settings, name, calls).expect_lead(SB3, 3)


def _atari(settings: Settings, compress: bool) -> Iterator[Row]:
    kind = f"{GAME}, `frame_stack=4`" + (", `compress=True`" if compress else "")
    name = f"`add` and `sample(32)`, {kind}"
    if not settings.wants(name):
        return
    size = 2000 if settings.quick else atari_recordings.PART_STEPS
    steps = []
    for step in atari_recordings.steps_of(GAME, size):
        values = (step.observation, step.next_observation, step.action, step.reward)
        done = step.terminated or step.truncated
        steps.append((*(np.asarray(value)[None] for value in (*values, done)), [{}]))
    arguments = (size, Box(0, 255, steps[0][0].shape[1:], np.uint8), Discrete(18))
    sides = {
        OURS: ReplayBuffer(*arguments, frame_stack=4, compress=compress, **COMMON),
        SB3: buffers.ReplayBuffer(*arguments, optimize_memory_usage=True, **COMMON),
    }
    later = _fill(sides, steps)
    yield _memory(kind, sides)
    row = _times(settings, name, {s: _add_and_sample(sides[s], later[s], 32) for s in sides})
    yield row.expect_lead(SB3, 1.2)


def _training(settings: Settings) -> Iterator[Row]:
    name = "a whole step of SAC's `learn` on Pendulum"
    if not settings.wants(name):
        return

    def step_of(kind: Any) -> Callable[[], object]:
        options = {"replay_buffer_class": kind, "device": "cpu", "seed": 0}
        model = stable_baselines3.SAC("MlpPolicy", "Pendulum-v1", **options).learn(101)
        return lambda: model.learn(5, reset_num_timesteps=False)

    turns = {OURS: repeated(step_of(ReplayBuffer)), SB3: repeated(step_of(buffers.ReplayBuffer))}
    row = settings.times(
        TIMES, name, {s: lambda turn=turn: turn() / 5 for s, turn in turns.items()}
    )
    row.notes["Speed-up"] = factor(row.ratio(SB3))
    yield row
