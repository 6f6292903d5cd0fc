"""Writing steps into a sequence table.

A write returns the keys of the items that it completed, by environment and then oldest first. With
a timeout it waits until all of them can go in, so a write that times out has stored nothing.
"""

from __future__ import annotations

import contextlib
import math
import os
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmreplay import _core
from shmreplay.common.arguments import whole_number
from shmreplay.data.attachment import Attachment
from shmreplay.data.blobs import blank
from shmreplay.data.nests import Nest
from shmreplay.data.row_format import NO_LEAVES, RowFormat
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array, Lead, as_array, as_priorities, coerce
from shmreplay.engine.config import ITEM_KINDS
from shmreplay.errors import ReplayError, ServerStoppedError, TableFinishedError
from shmreplay.handle.autoreset import FinalSteps, mode_name

Keys = NDArray[np.int64]
AnyStream = TypeVar("AnyStream", bound="Stream")

MOST_ENVIRONMENTS = 65_536

# What happens to an environment, as the core's Event has it.
_STEP, _END, _TERMINAL, _START = 1, 2, 4, 8
_FLAG, _REWARD = Spec((), bool), Spec((), "float64")
_LARGEST_REWARD = float(np.finfo(np.float32).max)
_PLAIN_NUMBERS = frozenset((float, int, np.float64, np.float32, np.int64))
_PLAIN_FLAGS = frozenset((bool, np.bool_))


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
        row: RowFormat,
        values: Nest,
        lead: Lead,
        events: int | Array,
        priority: Any,
        timeout: float | None,
        rewards: Any = None,
        sources: Array | None = None,
    ) -> Keys:
        packer, blobs = row.packer, None
        if row.variable:
            packer, values, lead, blobs = row.payload(values, lead)
        if priority is not None:
            priority = as_priorities(priority)
        return self._core.write(
            self._random, packer, values, lead, blobs, events, sources, rewards, priority, timeout
        )

    def _for_those(self, event: int, where: Any) -> int | Array:
        if where is None:
            return event
        # Numbers are refused, because [0, 1] could as well be meant as indices.
        if (mask := as_array(where)).dtype.kind != "b":
            raise TypeError("where must be a mask of booleans, with one for each environment")
        return coerce(mask, _FLAG, "where", self._lead) * np.uint8(event)

    def end_episode(
        self, priority: Any = None, *, where: Any = None, timeout: float | None = None
    ) -> Keys:
        """Ends the open episode, as truncated, of each environment meant."""
        events = self._for_those(_END, where)
        return self._write(NO_LEAVES, [], self._lead, events, priority, timeout)

    def close(self, *, timeout: float | None = None) -> None:
        """Ends the open episodes as truncated. After a timeout, the stream is still open."""
        if self._closed or os.getpid() != self._pid:
            return
        with contextlib.suppress(TableFinishedError, ServerStoppedError):
            self.end_episode(timeout=timeout)
        self._core.close()
        self._closed = True

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream cannot be pickled; pass the handle, and call stream() there")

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

    _row: RowFormat | None = None

    def append(
        self, step: Nest, priority: Any = None, *, where: Any = None, timeout: float | None = None
    ) -> Keys:
        """Adds one step to each environment meant."""
        events = _STEP if where is None else self._for_those(_STEP, where)
        row = self._row or self._find_row(step, self._lead, priority, timeout)
        return self._write(row, step, self._lead, events, priority, timeout)

    def extend(self, steps: Nest, priority: Any = None, *, timeout: float | None = None) -> Keys:
        """Adds steps that have a leading time axis, in front of any environment axis."""
        lead = (None, *self._lead)
        row = self._row or self._find_row(steps, lead, priority, timeout)
        return self._write(row, steps, lead, _STEP, priority, timeout)

    def _find_row(self, nest: Nest, lead: Lead, priority: Any, timeout: float | None) -> RowFormat:
        attachment = self._attachment
        # A write that will be refused must not fix a signature.
        attachment.core.check_priorities(as_priorities(priority), math.prod(self._lead))
        item_format = attachment.format or attachment.infer_signature(nest, lead, None, timeout)
        self._row = item_format.row
        return item_format.row


class TransitionStream(Stream):
    """For `Transitions`. With `num_envs`, every argument has a leading environment axis."""

    def __init__(
        self, attachment: Attachment, random: _core.Random, num_envs: int | None, autoreset: Any
    ) -> None:
        mode = mode_name(autoreset, num_envs)
        super().__init__(attachment, random, num_envs)
        assert attachment.format
        self._row = attachment.format.row
        schema = self._row.schema
        self._blank = schema.unflatten([blank(spec, self._lead) for spec in schema.specs])
        self._final_steps = FinalSteps(schema, self._lead) if mode == "same_step" else None
        # In this mode the step after an end brings a first observation, and no transition.
        self._step_event = _STEP | _START if mode == "next_step" else _STEP

    def start(self, observation: Nest, *, where: Any = None, timeout: float | None = None) -> Keys:
        """Begins an episode, with what `env.reset()` returned, for each environment meant."""
        values = self._blank | {"observation": observation}
        events = self._for_those(_START, where)
        return self._write(self._row, values, self._lead, events, None, timeout)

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
        lead, sources = self._lead, None
        events: int | Array
        if endings is None:
            events = self._step_event
        elif self._final_steps is None:
            events = endings | self._step_event
        else:
            endings = np.atleast_1d(endings)
            ended = endings.nonzero()[0]
            values = self._final_steps.appended(values, ended.tolist(), final_observation)
            lead = (len(endings) + len(ended),)
            events, sources = _end_and_restart(endings, ended)
        return self._write(self._row, values, lead, events, priority, timeout, rewards, sources)

    def _rewards(self, reward: Any) -> float | Array:
        """As float64, in which they are summed. Each must fit the float32 that samples have."""
        if type(reward) in _PLAIN_NUMBERS and not self._lead and abs(reward) <= _LARGEST_REWARD:
            return float(reward)
        rewards = coerce(reward, _REWARD, "reward", self._lead)
        if not math.hypot(*rewards.ravel().tolist()) <= _LARGEST_REWARD:
            coerce(rewards, Spec((), "float32"), "reward", self._lead)
        return rewards

    def _endings(self, terminated: Any, truncated: Any) -> Any:
        """The event that ends each environment's episode, or 0. None if no episode ends."""
        if not self._lead and type(terminated) in _PLAIN_FLAGS and type(truncated) in _PLAIN_FLAGS:
            return _END | _TERMINAL if terminated else _END if truncated else None
        terminated = coerce(terminated, _FLAG, "terminated", self._lead)
        ended = terminated | coerce(truncated, _FLAG, "truncated", self._lead)
        if not np.count_nonzero(ended):
            return None
        endings = np.array(ended * np.uint8(_END))
        endings[terminated] = _END | _TERMINAL
        return endings if self._lead else int(endings)


def _end_and_restart(endings: Array, ended: Array) -> tuple[Array, Array]:
    """Two moments: all step, the ended to their final observation; then the ended start anew.

    Returns the events, and for each its row among those of `FinalSteps.appended`.
    """
    count = len(endings)
    events = np.zeros((2, count), np.uint8)
    events[0] = endings | _STEP
    events[1][ended] = _START | _STEP
    sources = np.empty((2, count), np.int64)
    sources[:] = np.arange(count)
    sources[0][ended] = np.arange(count, count + len(ended))
    return events, sources
