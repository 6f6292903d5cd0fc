"""Reading and writing LeRobot's data sets."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import optree
import torch

from shmreplay import TableHandle
from shmreplay.common.forks import delaying_forks
from shmreplay.data.values import Array
from shmreplay.integrations.lerobot.images import is_image, to_bytes, to_floats
from shmreplay.integrations.lerobot.steps import INFO, Step

_REWARD, _DONE = "next.reward", "next.done"
_FEATURE_TYPES = {"uint8": "image", "float32": "float32", "bool": "bool"}
_PNG_THREADS = 3


def transitions_of(dataset: Any, state_keys: Collection[str]) -> Iterator[dict[str, Any]]:
    """Yields the arguments of `add` for each frame. It holds two frames at a time."""
    frames = (dataset[index] for index in range(len(dataset)))
    for frame, after in itertools.pairwise(itertools.chain(frames, [None])):
        assert frame is not None
        for key in (*state_keys, "action", _REWARD):
            if key not in frame:
                raise ValueError(f"the buffer needs {key!r}, and the data set has {sorted(frame)}")
        is_last = after is None or bool(after["episode_index"] != frame["episode_index"])
        done = bool(frame.get(_DONE, is_last))
        # A data set lacks the state in which an episode ends, so the one before stands for it.
        successor: Any = frame if done or is_last else after
        info = {
            key.removeprefix(f"{INFO}."): value[None] if hasattr(value, "shape") else value
            for key, value in frame.items()
            if key.startswith(f"{INFO}.")
        }
        yield {
            "state": _state_of(frame, state_keys),
            "action": frame["action"][None],
            "reward": frame[_REWARD],
            "next_state": _state_of(successor, state_keys),
            "done": done,
            "truncated": False,
            INFO: info or None,
        }


def _state_of(frame: dict[str, Any], keys: Collection[str]) -> dict[str, torch.Tensor]:
    """LeRobot's learner opens a data set so that its videos, unlike its pictures, give bytes."""
    return {key: (to_floats(frame[key]) if is_image(key) else frame[key])[None] for key in keys}


def steps_of(table: TableHandle, *, ends_runs: bool) -> Iterator[Step]:
    """Yields a table's steps, run by run. With `ends_runs`, each run's last is truncated."""
    for run in table.episodes():
        if ends_runs:
            run["extras"]["truncated"][-1] = True
        names = ("observations", "actions", "rewards", "terminated", "extras")
        columns: Any = [run[name] for name in names]
        for time in range(len(run["rewards"])):
            row: Any = optree.tree_map(operator.itemgetter(time), columns)
            yield Step(*row)


def write_dataset(steps: Iterable[Step], task: str, **arguments: Any) -> Any:
    """Makes a `LeRobotDataset` from its `create` arguments and one or more steps."""
    with delaying_forks():
        from lerobot.datasets import LeRobotDataset  # type: ignore[import-not-found]

    steps = iter(steps)
    first = next(steps)
    features = {
        key: {"dtype": _FEATURE_TYPES[value.dtype.name], "shape": value.shape}
        for key, value in _frame_of(first).items()
    }
    dataset = LeRobotDataset.create(
        features=features, image_writer_threads=_PNG_THREADS, **arguments
    )
    try:
        for step in itertools.chain([first], steps):
            dataset.add_frame(_frame_of(step) | {"task": task})
            if step.terminated or step.extras["truncated"]:
                dataset.save_episode()
        if dataset.has_pending_frames():
            dataset.save_episode()
    finally:
        dataset.finalize()
    return dataset


def _frame_of(step: Step) -> dict[str, Array]:
    frame: dict[str, Any] = {"action": step.action}
    frame |= {_REWARD: np.float32(step.reward), _DONE: step.terminated}
    frame |= {key: _as_feature(key, value) for key, value in step.observation.items()}
    frame |= {f"{INFO}.{key}": value for key, value in step.extras.get(INFO, {}).items()}
    return {key: np.atleast_1d(value) for key, value in frame.items()}


def _as_feature(key: str, value: Array) -> Array:
    """Gives bytes for a colour image, which becomes a PNG file, and floats for all else."""
    is_colour = is_image(key) and value.ndim == 3 and len(value) == 3
    if value.dtype == np.uint8:
        return value if is_colour else value / np.float32(255)
    return to_bytes(key, value) if is_colour else value
