"""Writing steps into a sequence table.

A write returns the keys of the items that it completed, by environment and then oldest first. With
a timeout it waits until all of them can go in, so a write that times out has stored nothing.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmreplay import _core
from shmreplay.arguments import whole_number
from shmreplay.errors import ReplayError, ServerStoppedError, SignatureError, TableFinishedError
from shmreplay.index.attachment import Attachment
from shmreplay.index.config import ITEM_KINDS
from shmreplay.storage.blobs import blank
from shmreplay.storage.nests import Nest
from shmreplay.storage.row_format import NO_LEAVES, Payload, split_rows
from shmreplay.storage.schema import Schema
from shmreplay.storage.spec import Spec, is_fixed
from shmreplay.storage.values import Array, Lead, as_priorities, coerce

Keys = NDArray[np.int64]
AnyStream = TypeVar("AnyStream", bound="Stream")

MOST_ENVIRONMENTS = 65_536

# What happens to an environment, as the core's Event has it.
_STEP, _END, _TERMINAL, _START = 1, 2, 4, 8
_ENDINGS = np.array([0, _END, _END | _TERMINAL, _END | _TERMINAL], np.uint8)
_FLAG, _REWARD = Spec((), bool), Spec((), "float64")
_LARGEST_REWARD = float(np.finfo(np.float32).max)
_AUTORESET_MODES = ("next_step", "same_step", "disabled")


class Stream:
    """Belongs to the process that made it, and serves one thread at a time."""

    def __init__(self, attachment: Attachment, random: _core.Random, num_envs: int | None) -> None:
        items = attachment.config.items
        assert items
        if num_envs is not None:
            num_envs = whole_number("num_envs", num_envs, 1, MOST_ENVIRONMENTS)
        self._attachment, self._random = attachment, random
        self._lead: tuple[int, ...] = () if num_envs is None else (num_envs,)
        self._pid = os.getpid()
        self._closed = False
        self._core = _core.Stream(
            attachment.core,
            num_envs or 1,
            ITEM_KINDS.index(items.kind),
            items.length,
            items.stride,
            items.pad,
            items.frame_stack or 1,
            items.discount,
        )

    def _write(
        self,
        payload: Payload,
        events: int | Array,
        priority: Any = None,
        timeout: float | None = None,
        rewards: Any = None,
        sources: Array | None = None,
    ) -> Keys:
        priority = as_priorities(priority)
        return self._core.write(self._random, *payload, events, sources, rewards, priority, timeout)

    def _for_those(self, event: int, where: Any) -> int | Array:
        if where is None:
            return event
        if np.asarray(where).dtype != bool:
            raise TypeError("where must be a mask of booleans, with one for each environment")
        return coerce(where, _FLAG, "where", self._lead).view(np.uint8) * np.uint8(event)

    def end_episode(
        self, priority: Any = None, *, where: Any = None, timeout: float | None = None
    ) -> Keys:
        """Ends the open episode, as truncated, of each environment meant."""
        nothing = NO_LEAVES.payload([], self._lead)
        return self._write(nothing, self._for_those(_END, where), priority, timeout)

    def close(self, *, timeout: float | None = None) -> None:
        """Ends the open episodes as truncated. After a timeout, the stream is still open."""
        if self._closed or os.getpid() != self._pid:
            return
        with contextlib.suppress(TableFinishedError, ServerStoppedError):
            self.end_episode(timeout=timeout)
        self._core.close()
        self._closed = True

    def __enter__(self: AnyStream) -> AnyStream:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
            return
        # Ctrl-C must not lead to a new wait. The last steps go in if they can at once.
        with contextlib.suppress(ReplayError, ValueError):
            self.close(timeout=0)
        self._core.close()
        self._closed = True


class StepStream(Stream):
    """For `Windows` and `Episodes`. With `num_envs`, a step has a leading environment axis."""

    def append(
        self, step: Nest, priority: Any = None, *, where: Any = None, timeout: float | None = None
    ) -> Keys:
        """Adds one step to each environment meant."""
        events = self._for_those(_STEP, where)
        return self._write(self._payload(step, self._lead, timeout), events, priority, timeout)

    def extend(self, steps: Nest, priority: Any = None, *, timeout: float | None = None) -> Keys:
        """Adds steps that have a leading time axis, in front of any environment axis."""
        payload = self._payload(steps, (None, *self._lead), timeout)
        return self._write(payload, _STEP, priority, timeout)

    def _payload(self, nest: Nest, lead: Lead, timeout: float | None) -> Payload:
        attachment = self._attachment
        known = attachment.format or attachment.infer_signature(nest, lead, None, timeout)
        return known.row.payload(nest, lead)


class TransitionStream(Stream):
    """For `Transitions`. With `num_envs`, every argument has a leading environment axis."""

    def __init__(
        self, attachment: Attachment, random: _core.Random, num_envs: int | None, autoreset: Any
    ) -> None:
        self._autoreset = _autoreset_mode(autoreset, num_envs)
        super().__init__(attachment, random, num_envs)
        assert attachment.format
        self._row = attachment.format.row
        schema = self._row.schema
        self._blank = schema.unflatten([blank(spec, self._lead) for spec in schema.specs])
        self._observation = Schema({"observation": schema.signature["observation"]})
        # In this mode the step after an end brings a first observation, and no transition.
        self._step_event = _STEP | _START if self._autoreset == "next_step" else _STEP

    def start(self, observation: Nest, *, where: Any = None, timeout: float | None = None) -> Keys:
        """Begins an episode, with what `env.reset()` returned, for each environment meant."""
        payload = self._row.payload(self._blank | {"observation": observation}, self._lead)
        return self._write(payload, self._for_those(_START, where), None, timeout)

    def step(
        self,
        action: Nest,
        reward: Any,
        next_observation: Nest,
        terminated: Any,
        truncated: Any,
        priority: Any = None,
        *,
        extras: Nest = None,
        final_observation: Any = None,
        timeout: float | None = None,
    ) -> Keys:
        """Records an action, and what `env.step(action)` returned."""
        values = {"observation": next_observation, "action": action}
        if extras is not None or "extras" in self._blank:
            values["extras"] = extras
        rewards = self._rewards(reward)
        endings = self._endings(terminated, truncated)
        if self._autoreset == "same_step" and np.any(endings):
            payload, events, sources = self._end_and_restart(values, endings, final_observation)
            return self._write(payload, events, priority, timeout, rewards, sources)
        payload = self._row.payload(values, self._lead)
        return self._write(payload, endings | self._step_event, priority, timeout, rewards)

    def _rewards(self, reward: Any) -> float | Array:
        if isinstance(reward, float) and not self._lead and abs(reward) <= _LARGEST_REWARD:
            return reward
        rewards = coerce(reward, _REWARD, "reward", self._lead)
        if not np.abs(rewards).max() <= _LARGEST_REWARD:
            coerce(rewards, Spec((), "float32"), "reward", self._lead)
        return rewards

    def _endings(self, terminated: Any, truncated: Any) -> Any:
        flags = bool | np.bool_
        if not self._lead and isinstance(terminated, flags) and isinstance(truncated, flags):
            return _END | _TERMINAL if terminated else _END if truncated else 0
        terminal = coerce(terminated, _FLAG, "terminated", self._lead)
        return _ENDINGS[2 * terminal + coerce(truncated, _FLAG, "truncated", self._lead)]

    def _end_and_restart(
        self, values: Nest, endings: Any, final_observation: Any
    ) -> tuple[Payload, Array, Array]:
        """Two moments: ended environments step to their final observation, and then start anew.

        The payload has a row for each environment, and then one for each final observation.
        """
        endings = np.atleast_1d(endings)
        ended = np.flatnonzero(endings)
        finals = self._final_leaves(final_observation, ended.tolist())
        schema = self._row.schema
        columns = []
        for leaf, value in enumerate(schema.flatten(values)):
            rows, _ = split_rows(value, self._lead, schema.names[leaf])
            is_observed = schema.paths[leaf][0] == "observation"
            rows += finals.pop(0) if is_observed else [rows[place] for place in ended]
            if is_fixed(schema.specs[leaf]):
                columns.append(np.stack([schema.coerce(leaf, row) for row in rows]))
            else:
                columns.append(rows)  # type: ignore[arg-type]
        sources = np.tile(np.arange(len(endings)), (2, 1))
        sources[0, ended] = len(endings) + np.arange(len(ended))
        events = np.stack([endings | _STEP, (endings != 0) * (_START | _STEP)]).astype(np.uint8)
        lead = (len(endings) + len(ended),)
        return self._row.payload(schema.unflatten(columns), lead), events, sources

    def _final_leaves(self, given: Any, ended: list[int]) -> list[list[Any]]:
        """For each leaf of the observation, its final value in each ended environment."""
        schema = self._observation
        by_environment = (isinstance(given, np.ndarray) and given.dtype == object) or (
            isinstance(given, list) and not isinstance(self._blank["observation"], list)
        )
        if given is None or not self._lead:
            finals = [given] * len(ended)
        elif by_environment:
            rows, _ = split_rows(given, self._lead, "final_observation")
            finals = [rows[place] for place in ended]
        else:
            leaves = schema.flatten({"observation": given})
            columns = [split_rows(leaf, self._lead, "final_observation")[0] for leaf in leaves]
            return [[column[place] for place in ended] for column in columns]
        if any(final is None for final in finals):
            raise SignatureError(
                "with autoreset='same_step', a step that ends an episode needs its final "
                "observation; pass final_observation=info['final_obs']"
            )
        flat = [schema.flatten({"observation": final}) for final in finals]
        return [list(column) for column in zip(*flat, strict=True)]


def _autoreset_mode(autoreset: Any, num_envs: int | None) -> str:
    if autoreset is None and num_envs is None:
        return "disabled"
    mode = str(getattr(autoreset, "name", autoreset)).lower()
    if mode not in _AUTORESET_MODES:
        raise ValueError(
            f"autoreset must be one of {_AUTORESET_MODES}, or Gymnasium's "
            f"envs.metadata['autoreset_mode'], not {autoreset!r}"
        )
    return mode
