"""The arguments of LeRobot's `add`, as the values that a table takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema
from shmreplay.data.values import Array
from shmreplay.integrations.lerobot.images import is_image, to_bytes

INFO = "complementary_info"


class Step(NamedTuple):
    """A transition without its next state."""

    observation: dict[str, Array]
    action: Array
    reward: float
    terminated: bool
    extras: dict[str, Any]
    """Has "truncated", which a table does not keep of a step that also terminated, and any INFO."""

    def signature(self) -> Nest:
        """Returns that of a table for such steps."""
        parts = {"observation": self.observation, "action": self.action, "extras": self.extras}
        return Schema.infer(parts, 0).signature

    def check(self, signature: Nest, next_observation: Nest) -> None:
        """Raises what writing it to a table of that signature would."""
        schema = Schema(signature)
        for observation in filter(None, [self.observation, next_observation]):
            step = {"observation": observation, "action": self.action, "extras": self.extras}
            for leaf, value in enumerate(schema.flatten(step)):
                schema.coerce(leaf, value, ())


def make_step(
    observation: dict[str, Array], action: Any, reward: Any, done: Any, truncated: Any, info: Any
) -> Step:
    extras: dict[str, Any] = {"truncated": _flag("truncated", truncated)}
    if info is not None:
        extras[INFO] = {key: _floats(key, value) for key, value in _parts(INFO, info)}
    reward = _number("reward", reward)
    return Step(observation, _floats("action", action), reward, _flag("done", done), extras)


def make_observation(name: str, state: Any, as_bytes: bool) -> dict[str, Array]:
    if not _parts(name, state):
        raise ValueError(f"{name} is empty; it must have a tensor for each part of the state")
    observation = {}
    for key, value in state.items():
        array = _floats(key, value)
        if as_bytes and is_image(key):
            if not _has_floats(value):
                raise TypeError(
                    f"{key!r} has integers, and LeRobot's images are floats from 0 to 1; divide it "
                    "by 255, or pass images=None to get the same values back"
                )
            array = to_bytes(key, array)
        observation[key] = array
    return observation


def _parts(name: str, given: Any) -> Any:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict of tensors, not a {type(given).__name__}")
    return given.items()


def _has_floats(value: Any) -> bool:
    tensor = value if isinstance(value, torch.Tensor) else torch.as_tensor(value)
    return tensor.dtype.is_floating_point


def _floats(name: str, value: Any) -> Array:
    """Converts to float32, and drops a first axis of size 1, as LeRobot does."""
    if isinstance(value, torch.Tensor):
        array = value.float().numpy(force=True)
    elif isinstance(value, int | float | np.ndarray | np.generic):
        array = np.asarray(value, np.float32)
    else:
        raise TypeError(f"{name!r} must be a tensor or a number, not a {type(value).__name__}")
    return array[0, ...] if array.shape[:1] == (1,) else array


def _number(name: str, value: Any) -> float:
    if isinstance(value, int | float):
        return float(value)
    array = _floats(name, value)
    if array.size != 1:
        raise ValueError(
            f"{name} must be one number, for one transition, and has shape {array.shape}"
        )
    return float(array.item())


def _flag(name: str, value: Any) -> bool:
    return _number(name, value) != 0
