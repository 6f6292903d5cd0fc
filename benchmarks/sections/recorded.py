"""Writing a data set of recorded steps, and sampling it with hindsight goals."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness.results import OURS, Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Turn, repeated
from benchmarks.workloads import ours
from benchmarks.workloads.items import VECTOR, Call, Fields, Workload, nested
from shmreplay import Server, Spec, Transitions

RECORDED_EPISODE = 1_000
ENVIRONMENTS = 1_000
# As in the Fetch tasks: 50 steps to an episode, and goals of 3 numbers.
GOAL_EPISODE = 50
GOAL_OBSERVATION = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
GOAL_ACTION = 4
RELABELLED_SHARE = 0.8


def rows(settings: Settings) -> Iterator[Row]:
    yield from _writing(settings)
    for steps in (10_000, 1_000_000):
        yield from _hindsight(settings, steps)
    yield from _long_future(settings)


def _once(call: Callable[[], object]) -> Turn:
    def turn() -> float:
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    return turn


def recorded_rows(workload: Workload, lead: tuple[int, ...]) -> Fields:
    """Makes episodes whose rows follow each other, with each observation in two arrays."""
    items = workload.items(int(np.prod(lead)))
    items = {name: array.reshape(*lead, *array.shape[1:]) for name, array in items.items()}
    items["done"][:] = False
    items["done"][RECORDED_EPISODE - 1 :: RECORDED_EPISODE] = items["done"][-1] = True
    continues = ~items["done"][:-1]
    items["obs"][1:][continues] = items["next_obs"][:-1][continues]
    return items


def _writing(settings: Settings) -> Iterator[Row]:
    workload = settings.scaled(VECTOR)
    leads = {
        "a million recorded steps of one environment": (workload.capacity,),
        f"a million recorded steps of {ENVIRONMENTS:,} environments": (
            workload.capacity // ENVIRONMENTS,
            ENVIRONMENTS,
        ),
    }
    if not settings.wants(*leads):
        return
    fields = workload.fields
    signature = {"observation": Spec(*fields["obs"]), "action": Spec(*fields["action"])}
    tables = [workload.table("steps", signature=signature, items=Transitions()), workload.table()]
    with Server(tables) as server:
        steps, plain = server.attach("steps"), server.attach("replay")
        items = nested(workload.items(workload.capacity))
        for name in filter(settings.wants, leads):
            lead = leads[name]
            obs, action, reward, next_obs, done = recorded_rows(workload, lead).values()
            arrays = (obs, action, reward, next_obs, done, np.zeros_like(done))
            with steps.stream(*lead[1:], autoreset="disabled") as stream:
                turns = {
                    "`Transitions`": _once(functools.partial(stream.extend, *arrays)),
                    "Plain `extend`": _once(functools.partial(plain.extend, items)),
                }
                yield settings.times("recorded steps", name, turns, 7).with_ratio(*turns, 3)


def _long_future(settings: Settings) -> Iterator[Row]:
    """Compares one episode of a million steps with as many steps in short ones, under `future`."""
    writing, sampling = "write and end a million steps with `future`", "sample 256 of them"
    if not settings.wants(writing, sampling):
        return
    workload = settings.scaled(VECTOR)
    obs, action, reward, next_obs, short = recorded_rows(workload, (workload.capacity,)).values()
    obs[1:] = next_obs[:-1]
    never, long = np.zeros_like(short), np.arange(len(short)) == len(short) - 1
    ends = {"One episode": long, f"Episodes of {RECORDED_EPISODE:,}": short}
    signature = {"observation": Spec.like(obs[0]), "action": Spec.like(action[0])}
    table = workload.table(signature=signature, items=Transitions(future=""))
    with contextlib.ExitStack() as stack:
        writes, samples = {}, {}
        for side, done in ends.items():
            replay = stack.enter_context(Server([table])).attach("replay")
            extend = stack.enter_context(replay.stream()).extend
            write = functools.partial(extend, obs, action, reward, next_obs, done, never)
            writes[side], samples[side] = _once(write), repeated(ours.sample(replay, 256))
        yield settings.times("long futures", writing, writes, rounds=3).with_ratio(*ends, 1.5)
        yield settings.times("long futures", sampling, samples).with_ratio(*ends, 1.5)


def _hindsight(settings: Settings, steps: int) -> Iterator[Row]:
    name = f"sample 256 with hindsight goals, of {steps:,} steps"
    if not settings.wants(name) or "SB3" not in settings.peers:
        return
    steps = min(steps, 10_000) if settings.quick else steps
    random = np.random.default_rng(0)
    lead = (steps // GOAL_EPISODE, GOAL_EPISODE + 1)
    episodes = {
        key: random.random((*lead, size), np.float32) for key, size in GOAL_OBSERVATION.items()
    }
    env = _goal_environment()
    with _our_hindsight(episodes, env) as our_call:
        turns = {OURS: repeated(our_call), "SB3": repeated(_sb3_hindsight(episodes, env))}
        yield settings.times("hindsight", name, turns).against_fastest_peer(3)


def _goal_environment() -> Any:
    import gymnasium
    from gymnasium.spaces import Box, Dict
    from stable_baselines3.common.vec_env import DummyVecEnv

    class Goals(gymnasium.Env[Any, Any]):
        observation_space = Dict({key: Box(0, 1, (n,)) for key, n in GOAL_OBSERVATION.items()})
        action_space = Box(0, 1, (GOAL_ACTION,))

        def compute_reward(self, achieved: Any, desired: Any, _: Any) -> Any:
            return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)

    return DummyVecEnv([Goals])


def _as_rows(episodes: Fields, times: slice) -> Fields:
    return {key: array[:, times].reshape(-1, array.shape[-1]) for key, array in episodes.items()}


@contextlib.contextmanager
def _our_hindsight(episodes: Fields, env: Any) -> Iterator[Call]:
    """Gives a call that does what SB3's does: it samples, relabels a share, and makes tensors."""
    import torch

    now, later = _as_rows(episodes, slice(-1)), _as_rows(episodes, slice(1, None))
    steps = len(now["observation"])
    signature = {"observation": env.observation_space, "action": env.action_space}
    items = Transitions(future=["achieved_goal"])
    with Server([VECTOR.resized(steps).table(signature=signature, items=items)]) as server:
        replay = server.attach("replay")
        ends = np.arange(steps) % GOAL_EPISODE == GOAL_EPISODE - 1
        actions, rewards = np.zeros((steps, GOAL_ACTION), np.float32), np.zeros(steps, np.float32)
        with replay.stream(autoreset="disabled") as stream:
            stream.extend(now, actions, rewards, later, np.zeros_like(ends), ends)
        ours.settle(replay)
        count = int(RELABELLED_SHARE * VECTOR.batch)

        def call() -> Any:
            data = replay.sample(VECTOR.batch).data
            observation, successor = data["observation"], data["next_observation"]
            goals = data["future_observation"]["achieved_goal"][:count]
            observation["desired_goal"][:count] = successor["desired_goal"][:count] = goals
            achieved = successor["achieved_goal"][:count]
            data["reward"][:count] = env.env_method("compute_reward", achieved, goals, None)[0]
            arrays = (*observation.values(), *successor.values())
            arrays += (data["action"], data["reward"], data["bootstrap_discount"])
            return [torch.from_numpy(array) for array in arrays]

        yield call


def _sb3_hindsight(episodes: Fields, env: Any) -> Call:
    from stable_baselines3 import HerReplayBuffer

    now, later = _as_rows(episodes, slice(-1)), _as_rows(episodes, slice(1, None))
    steps = len(now["observation"])
    buffer = HerReplayBuffer(steps, env.observation_space, env.action_space, env, "cpu")
    # Filled in place, since a million calls of `add` take seconds.
    for key in episodes:
        buffer.observations[key][:, 0] = now[key]
        buffer.next_observations[key][:, 0] = later[key]
    for array in (buffer.actions, buffer.rewards, buffer.dones, buffer.timeouts):
        array.fill(0)
    buffer.ep_start[:, 0] = np.arange(steps) // GOAL_EPISODE * GOAL_EPISODE
    buffer.ep_length.fill(GOAL_EPISODE)
    buffer.full = True
    return lambda: buffer.sample(VECTOR.batch)
