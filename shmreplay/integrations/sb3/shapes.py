"""Observations and actions as SB3 gives and takes them, and as a table holds them."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from shmreplay.common.arguments import whole_number
from shmreplay.data.nests import Nest
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array

_FLAT_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def spec_of(space: spaces.Space[Any]) -> Spec:
    if not isinstance(space, _FLAT_SPACES):
        raise NotImplementedError(
            f"SB3's buffers hold Box, Discrete, MultiDiscrete and MultiBinary spaces, and "
            f"observations that are one Dict of those, not {space}"
        )
    return Spec(space.shape or (), space.dtype)


class Observations:
    """Converts observations: an array, or a dict of arrays.

    A table holds a `Discrete` one as a number, and SB3's batches have an axis of size 1 for it.
    """

    def __init__(self, space: spaces.Space[Any], n_envs: int) -> None:
        self._n_envs = n_envs
        self.is_dict = isinstance(space, spaces.Dict)
        self.signature: Nest
        if isinstance(space, spaces.Dict):
            self.signature = {name: spec_of(part) for name, part in space.spaces.items()}
        else:
            self.signature = spec_of(space)

    def for_table(self, given: Any) -> Nest:
        if self.is_dict:
            return {name: self._fit(given[name], spec) for name, spec in self.signature.items()}
        return self._fit(given, self.signature)

    def _fit(self, given: Any, spec: Any) -> Array:
        array: Array = np.asanyarray(given, spec.dtype)
        shape = (self._n_envs, *spec.shape)
        if array.shape == shape:
            return array
        if array.shape in (shape[1:], (*shape, 1)):  # one environment's, or a column of numbers
            return array.reshape(shape)
        raise ValueError(
            f"observations of {self._n_envs} environments must have shape {shape}, not "
            f"{array.shape}"
        )

    def for_batch(self, sampled: Nest) -> Nest:
        if self.is_dict:
            return {name: _with_axis(sampled[name]) for name in self.signature}
        return _with_axis(sampled)


def _with_axis(batch: Array) -> Array:
    return batch if batch.ndim > 1 else batch[:, None]


def stacking(observation: Nest, frame_stack: int | None, stack_axis: int | None) -> dict[str, Any]:
    """Returns the arguments of `Transitions` for observations that `VecFrameStack` has stacked.

    Of a dict, only the parts with the most axes count as stacks: its images, if it has any.
    """
    if frame_stack is None:
        if stack_axis is not None:
            raise ValueError("stack_axis needs a frame_stack: the frames in an observation")
        return {}
    frame_stack = whole_number("frame_stack", frame_stack, 1)
    parts = observation if isinstance(observation, dict) else {None: observation}
    axes = max(len(spec.shape) for spec in parts.values())
    stacks = {name: spec.shape for name, spec in parts.items() if len(spec.shape) == axes}
    if stack_axis is None:
        first = next(iter(stacks.values()))
        has_channels_first = axes >= 3 and first[0] <= first[-1]
        stack_axis = 0 if has_channels_first else -1
    for name, shape in stacks.items():
        if stack_axis not in range(-axes, axes) or shape[stack_axis] % frame_stack:
            part = "the observation" if name is None else f"the observation's {name!r}"
            raise ValueError(
                f"{part} has shape {shape}, whose axis {stack_axis} cannot hold {frame_stack} "
                "frames; give frame_stack the n_stack of VecFrameStack, and stack_axis the axis "
                "that it stacks"
            )
    return {
        "frame_stack": frame_stack,
        "stack_axis": stack_axis,
        "stacked": list(stacks) if isinstance(observation, dict) else None,
        "frame_padding": "zero",
    }


class Actions:
    """Converts actions. SB3's are flat, never float64, and for a `Box` scaled to [-1, 1].

    Args:
        space: The environment's.
        n_envs: How many environments step together.
        unscaled: Whether the table holds them as the environment takes them, as other writers do.
    """

    def __init__(self, space: spaces.Space[Any], n_envs: int, *, unscaled: bool) -> None:
        spec = spec_of(space)
        self._batch_dtype = np.dtype(np.float32) if spec.dtype == np.float64 else spec.dtype
        self.signature = spec if unscaled else Spec(spec.shape, self._batch_dtype)
        self._step_shape: Any = (n_envs, *spec.shape)
        self._bounds: tuple[Array, Array] | None = None
        if unscaled and isinstance(space, spaces.Box) and space.is_bounded():
            is_unit = (space.low == -1).all() and (space.high == 1).all()
            self._bounds = None if is_unit else (space.low, space.high - space.low)

    def for_table(self, given: Any) -> Array:
        action: Array = np.asanyarray(given).reshape(self._step_shape)
        if self._bounds:
            low, width = self._bounds
            action = low + (action + 1) / 2 * width
        return action.astype(self.signature.dtype, copy=False)

    def for_batch(self, sampled: Array) -> Array:
        if self._bounds:
            low, width = self._bounds
            sampled = (sampled - low) / width * 2 - 1
        return sampled.reshape(len(sampled), -1).astype(self._batch_dtype, copy=False)
