"""Gymnasium's autoreset modes, and the observations that come apart from a step's own."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.data.nests import Nest
from shmreplay.data.row_format import Payload, RowFormat
from shmreplay.data.schema import Schema
from shmreplay.data.spec import is_fixed
from shmreplay.data.values import split_rows
from shmreplay.errors import SignatureError

_MODES = ("next_step", "same_step", "disabled")
_VALUES_OF_THE_ENUM = {"nextstep": "next_step", "samestep": "same_step"}
_NAME = "final_observation"
_FINAL_KEYS = ("final_obs", "final_observation")  # Gymnasium's name, and that of gymnax and others


def mode_name(autoreset: Any, num_envs: int | None) -> str:
    """Reads a name or Gymnasium's enum. A vector has no default: a wrong guess joins episodes."""
    if autoreset is None and num_envs is None:
        return "disabled"
    mode = str(getattr(autoreset, "name", autoreset)).lower()
    mode = _VALUES_OF_THE_ENUM.get(mode, mode)
    if mode not in _MODES:
        raise ValueError(
            f"autoreset must be one of {_MODES}, or Gymnasium's envs.unwrapped.autoreset_mode, "
            f"not {autoreset!r}"
        )
    return mode


def declared_mode(env: Any, remedy: str, default: str | None = None) -> str:
    """Returns a vector environment's mode. If it has none, `remedy` tells how to give one."""
    base = getattr(env, "unwrapped", env)
    mode = _mode_in_metadata(env)
    # Before Gymnasium 1.4, the metadata is that of the environments' class, and each new vector
    # environment writes its mode there. So it counts only where a wrapper has changed it.
    if mode in (None, _mode_in_metadata(base)):
        mode = getattr(base, "autoreset_mode", None) or _mode_in_metadata(base) or default
    if mode is None:
        raise ValueError(
            f"{type(base).__name__} declares no autoreset mode, and a wrong guess would store "
            f"wrong steps. {remedy}: 'same_step' if the step that ends an episode returns the next "
            "one's first observation, as in gymnax and before Gymnasium 1.0; 'next_step' if the "
            "step after it does; 'disabled' if only reset() does"
        )
    return mode_name(mode, env.num_envs)


def _mode_in_metadata(env: Any) -> Any:
    metadata = getattr(env, "metadata", {})
    # ALE writes its mode into the base class's dict, which all that have no metadata share.
    vector = sys.modules.get("gymnasium.vector")
    is_shared = vector and metadata is getattr(vector.VectorEnv, "metadata", None)
    return None if is_shared else metadata.get("autoreset_mode")


def final_observation_in(info: Any) -> Any:
    """Returns what an environment that resets in the same step hands over apart, or None."""
    if isinstance(info, (dict, Mapping)):  # the first is faster to check
        for key in _FINAL_KEYS:
            if key in info:
                return info[key]
    return None


def _observation_packer(row: RowFormat, name: str) -> _core.RowPacker:
    """Makes the packer of an observation whose leaves all have a fixed size. Errors say `name`."""
    own = Schema({name: row.schema.signature["observation"]})
    own.take_frames(row.schema, {name: "observation"})
    places = [
        (spec.dtype, spec.shape, row.offsets[leaf])
        for spec, leaf in zip(own.specs, _observed_leaves(row), strict=True)
    ]
    return _core.RowPacker(
        own.numbers[name], places, lambda nest: own.flatten({name: nest}), own.coerce
    )


def _observed_leaves(row: RowFormat) -> list[int]:
    return [leaf for leaf, path in enumerate(row.schema.paths) if path[0] == "observation"]


class FirstObservations:
    """Reads the observation that a step starts from, for the core to compare with the latest."""

    def __init__(self, row: RowFormat, lead: tuple[int, ...], blank: dict[str, Nest]) -> None:
        self._row, self._lead, self._blank = row, lead, blank
        observed = _observed_leaves(row)
        self._fixed = tuple(leaf for leaf in observed if leaf in row.fixed)
        self.vary = len(self._fixed) < len(observed)
        """Whether some leaves vary in size, so that the core needs `encode`."""
        self.packer = (
            row.list_packer(self._fixed) if self.vary else _observation_packer(row, "observation")
        )

    def encode(self, observation: Nest, next_observation: Nest) -> tuple[list[Any], Any]:
        """Returns the fixed leaves of the first, and the blobs of both."""
        steps = [self._blank | {"observation": each} for each in (observation, next_observation)]
        leaves = self._row.schema.flatten(steps[0])
        blobs = tuple(self._row.payload(step, self._lead).blobs for step in steps)
        return [leaves[leaf] for leaf in self._fixed], blobs


class FinalSteps:
    """Reads the final observations of the environments whose episodes a step has ended."""

    def __init__(self, row: RowFormat, lead: tuple[int, ...]) -> None:
        self._row, self._lead = row, lead
        observation = row.schema.signature["observation"]
        self._final = Schema({_NAME: observation})
        self._final.take_frames(row.schema, {_NAME: "observation"})
        self._is_list = isinstance(observation, list)
        self._final_leaf = {leaf: place for place, leaf in enumerate(_observed_leaves(row))}

    def packer(self) -> _core.RowPacker | None:
        """Makes the packer with which the core reads a final observation, if it can."""
        if self._row.variable or self._is_list:
            return None
        return _observation_packer(self._row, _NAME)

    def rows(self, values: Nest, ended: list[int], final_observation: Any) -> Payload:
        """Makes a row for each ended environment: its step, with the final observation in place."""
        step = self._row.schema
        finals = self._finals(final_observation, ended)
        columns = []
        self._parts: list[Any] = []  # frames keep the JPEG files they came from while these exist
        for leaf, value in enumerate(step.flatten(values)):
            fixed = is_fixed(step.specs[leaf])
            place = self._final_leaf.get(leaf)
            if place is None:
                given = step.coerce(leaf, value, self._lead) if fixed else value
                by_environment, _ = split_rows(given, self._lead, step.names[leaf])
                column = [by_environment[number] for number in ended]
            elif fixed:
                column = [self._final.coerce(place, final[place]) for final in finals]
            else:
                column = [final[place] for final in finals]
            self._parts.append(column)
            columns.append(np.stack(column) if fixed else column)
        return self._row.payload(step.unflatten(columns), (len(ended),))

    def _finals(self, given: Any, ended: list[int]) -> list[list[Any]]:
        """Returns the leaves of each ended environment's final observation."""
        by_environment = (isinstance(given, np.ndarray) and given.dtype == object) or (
            isinstance(given, list) and not self._is_list
        )
        if given is None or not self._lead:
            finals = [given]
        elif by_environment:
            rows, _ = split_rows(given, self._lead, _NAME)
            finals = [rows[number] for number in ended]
        else:
            batched = self._final.flatten({_NAME: given})
            columns = [split_rows(leaf, self._lead, _NAME)[0] for leaf in batched]
            return [[column[number] for column in columns] for number in ended]
        if any(final is None for final in finals):
            raise SignatureError(
                "with autoreset='same_step', a step that ends an episode needs its final "
                "observation; pass final_observation=info['final_obs'] to a stream, or the info to "
                "a ReplayBuffer"
            )
        return [self._final.flatten({_NAME: final}) for final in finals]
