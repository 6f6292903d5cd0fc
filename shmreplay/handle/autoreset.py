"""Gymnasium's autoreset modes, and the final observations that "same_step" hands over apart."""

from __future__ import annotations

from typing import Any

import numpy as np

from shmreplay.data.nests import Nest
from shmreplay.data.row_format import split_rows
from shmreplay.data.schema import Schema
from shmreplay.data.spec import is_fixed
from shmreplay.errors import SignatureError

_MODES = ("next_step", "same_step", "disabled")


def mode_name(autoreset: Any, num_envs: int | None) -> str:
    """From a name or Gymnasium's enum. A vector has no default: a wrong guess joins episodes."""
    if autoreset is None and num_envs is None:
        return "disabled"
    mode = str(getattr(autoreset, "name", autoreset)).lower()
    if mode not in _MODES:
        raise ValueError(
            f"autoreset must be one of {_MODES}, or Gymnasium's envs.metadata['autoreset_mode'], "
            f"not {autoreset!r}"
        )
    return mode


class FinalSteps:
    """Adds a row for each ended environment: its step, with the final observation in place."""

    def __init__(self, step: Schema, lead: tuple[int, ...]) -> None:
        self._step, self._lead = step, lead
        observation = step.signature["observation"]
        self._final = Schema({"final_observation": observation})
        self._is_list = isinstance(observation, list)
        observed = [leaf for leaf, path in enumerate(step.paths) if path[0] == "observation"]
        self._final_leaf = {leaf: place for place, leaf in enumerate(observed)}

    def appended(self, values: Nest, ended: list[int], final_observation: Any) -> Nest:
        """A nest with one leading axis: every environment, and then the ended ones again."""
        finals = self._finals(final_observation, ended)
        columns = []
        for leaf, value in enumerate(self._step.flatten(values)):
            fixed = is_fixed(self._step.specs[leaf])
            rows: Any
            if fixed:
                rows = self._step.coerce(leaf, value, self._lead)
                rows = rows if self._lead else rows[None]
            else:
                rows, _ = split_rows(value, self._lead, self._step.names[leaf])
            if (place := self._final_leaf.get(leaf)) is None:
                added = [rows[number] for number in ended]
            else:
                added = [final[place] for final in finals]
                if fixed:
                    added = [self._final.coerce(place, final) for final in added]
            columns.append(np.concatenate([rows, added]) if fixed else rows + added)
        return self._step.unflatten(columns)

    def _finals(self, given: Any, ended: list[int]) -> list[list[Any]]:
        """The leaves of each ended environment's final observation."""
        name = "final_observation"
        by_environment = (isinstance(given, np.ndarray) and given.dtype == object) or (
            isinstance(given, list) and not self._is_list
        )
        if given is None or not self._lead:
            finals = [given]
        elif by_environment:
            rows, _ = split_rows(given, self._lead, name)
            finals = [rows[number] for number in ended]
        else:
            batched = self._final.flatten({name: given})
            columns = [split_rows(leaf, self._lead, name)[0] for leaf in batched]
            return [[column[number] for column in columns] for number in ended]
        if any(final is None for final in finals):
            raise SignatureError(
                "with autoreset='same_step', a step that ends an episode needs its final "
                "observation; pass final_observation=info['final_obs']"
            )
        return [self._final.flatten({name: final}) for final in finals]
