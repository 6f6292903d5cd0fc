"""What views cost, beside plain tables that hold just their output, and beside whole samples."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness.results import Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import repeated
from benchmarks.workloads import ours
from benchmarks.workloads.items import VECTOR, Workload
from shmreplay import At, Later, Server, Spec, TableHandle, Transitions, Windows
from shmreplay.data import nests

BATCH, EPISODE = 256, 500
VIEW, PLAIN_TABLE = "View", "Plain table of its output"

_STATE = {"observation": Spec((17,), "float32"), "action": Spec((6,), "float32")}
_CAMERA = {"image": Spec((96, 96, 3), "uint8"), "action": Spec((6,), "float32")}
_CHUNKS = Windows(16, pad=True, tails=True, before=1)
_ACTIONS = At("action", range(-1, 16), mask=True)
_STACKS = np.arange(4)[:, None] + np.arange(-2, 1)

# Each has a step's signature, the table's items and size, a batch size, and the view's arguments.
CASES: dict[str, tuple[Any, ...]] = {
    "2 images and 17 actions": (
        *(_CAMERA, _CHUNKS, 10_000, 64),
        {"reads": {"image": At("image", [-1, 0]), "action": _ACTIONS}},
    ),
    "4 stacks of 3 images": (
        *(_CAMERA, Windows(4, before=2), 3_000, 32),
        {"reads": {"image": At("image", _STACKS), "action": "action"}},
    ),
    "2 states and 17 actions": (
        *(_STATE, _CHUNKS, 500_000, BATCH),
        {"reads": {"state": At("observation", [-1, 0]), "action": _ACTIONS}},
    ),
    "a horizon of 5 in 10": (_STATE, Transitions(10), 1_000_000, BATCH, {"n_step": 5}),
    "a geometric goal and a subgoal": (
        *(_STATE, Transitions(future=[""]), 1_000_000, BATCH),
        {
            "reads": {
                "now": "observation",
                "goal": Later("observation", discount=0.99),
                "way": At("observation", 25),
            }
        },
    ),
}


def rows(settings: Settings) -> Iterator[Row]:
    for name in filter(settings.wants, CASES):
        yield _against_a_plain_table(settings, name)
    if settings.wants(name := "2 images and 16 actions of a window of 16"):
        yield _against_the_whole_window(settings, name)
    if settings.wants(name := "a new horizon and discount for each batch"):
        yield _annealing(settings, name)
    if settings.wants(name := "3-step sums of 4 rewards a step"):
        yield _vector_rewards(settings, name)


@contextlib.contextmanager
def _full(workload: Workload, signature: Any, items: Any) -> Iterator[TableHandle]:
    """Gives a table that one environment has filled."""
    with Server([workload.table(signature=signature, items=items)]) as server:
        replay = server.attach("replay")
        steps = {key: np.ones((EPISODE, *s.shape), s.dtype) for key, s in signature.items()}
        with replay.stream() as stream:
            while len(replay) < workload.capacity:
                _write_episode(stream, steps, isinstance(items, Transitions))
        ours.settle(replay)
        yield replay


def _write_episode(stream: Any, steps: dict[str, Any], has_transitions: bool) -> None:
    if has_transitions:
        observations, never = steps["observation"], np.zeros(EPISODE, bool)
        rewards = steps.get("reward", np.ones(EPISODE, np.float32))
        stream.extend(observations, steps["action"], rewards, observations, never, never)
    else:
        stream.extend(steps)
    stream.end_episode()


def _against_a_plain_table(settings: Settings, name: str) -> Row:
    signature, items, size, batch_size, arguments = CASES[name]
    workload = settings.scaled(VECTOR.resized(size))
    with _full(workload, signature, items) as replay:
        view = replay.view(**arguments)
        batch = view.sample(batch_size).data
        output = nests.transform(batch, lambda _, leaf: Spec(leaf.shape[1:], leaf.dtype))
        with Server([workload.table(signature=output)]) as server:
            plain = server.attach("replay")
            while len(plain) < workload.capacity:
                plain.extend(batch)
            ours.settle(plain)
            turns = {
                VIEW: repeated(ours.sample(view, batch_size)),
                PLAIN_TABLE: repeated(ours.sample(plain, batch_size)),
            }
            return settings.times("views", name, turns).with_ratio(VIEW, PLAIN_TABLE, 2)


def _against_the_whole_window(settings: Settings, name: str) -> Row:
    with _full(settings.scaled(VECTOR.resized(10_000)), _CAMERA, Windows(16)) as replay:
        view = replay.view({"image": At("image", [0, 1]), "action": "action"})
        turns = {
            VIEW: repeated(ours.sample(view, 64)),
            "Plain sample": repeated(ours.sample(replay, 64)),
        }
        return settings.times("views and samples", name, turns).with_ratio(*turns, 1 / 6)


def _annealing(settings: Settings, name: str) -> Row:
    with ours.full_transitions(settings.scaled(VECTOR), n_step=3) as replay:
        discounts = itertools.cycle(np.linspace(0.97, 0.997, 10_000).tolist())
        turns = {
            VIEW: repeated(lambda: replay.view(n_step=3, discount=next(discounts)).sample(BATCH)),
            "Plain sample": repeated(ours.sample(replay, BATCH)),
        }
        return settings.times("views and samples", name, turns).with_ratio(*turns, 1.3)


def _vector_rewards(settings: Settings, name: str) -> Row:
    workload, rewards = settings.scaled(VECTOR), {"reward": Spec((4,), "float32")}
    with (
        _full(workload, _STATE | rewards, Transitions(3)) as vectors,
        _full(workload, _STATE, Transitions(3)) as single,
    ):
        turns = {
            "Vector rewards": repeated(ours.sample(vectors, BATCH)),
            "Single rewards": repeated(ours.sample(single, BATCH)),
        }
        return settings.times("vector rewards", name, turns).with_ratio(*turns, 1.3)
