"""Writing steps into a sequence table."""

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
from shmreplay.data.row_format import RowFormat
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array, Lead, as_array, as_priorities, coerce
from shmreplay.errors import ReplayError, ServerStoppedError, TableFinishedError
from shmreplay.handle.autoreset import FinalSteps, mode_name

Keys = NDArray[np.int64]
AnyStream = TypeVar("AnyStream", bound="Stream")

MOST_ENVIRONMENTS = 65_536

_FLAG = Spec((), bool)
_REWARD = Spec((), "float64")
_SAMPLED_REWARD = Spec((), "float32")


class Stream:
    """Writes the steps of one environment, or of several side by side, into a sequence table.

    `handle.stream()` returns a `TransitionStream` for `Transitions`, and otherwise a `StepStream`.
    A stream belongs to the process that made it, and serves one thread at a time. Leaving a `with`
    block closes it.

    Each write returns the keys of the items that it completed, by environment and then oldest
    first. With a timeout it waits until all of them can go in, so a write that times out has stored
    nothing, and can be repeated.
    """

    def __init__(self, attachment: Attachment, random: _core.Random, num_envs: int | None) -> None:
        if num_envs is not None:
            num_envs = whole_number("num_envs", num_envs, 1, MOST_ENVIRONMENTS)
        self._attachment = attachment
        self._lead: tuple[int, ...] = () if num_envs is None else (num_envs,)
        self._pid = os.getpid()
        self._closed = False
        self._core = _core.Stream(attachment.core, random, self._lead)

    def _mask(self, where: Any) -> Array | None:
        if where is None:
            return None
        given = as_array(where)
        if given.dtype.kind in "iu":  # [0, 1] could as well be meant as indices
            raise TypeError(
                "where must be a mask of booleans, with one for each environment; integers could "
                "be indices, so pass where.astype(bool)"
            )
        return coerce(given, _FLAG, "where", self._lead)

    def end_episode(
        self, priority: Any = None, *, where: Any = None, timeout: float | None = None
    ) -> Keys:
        """Ends the open episodes, as truncated.

        Args:
            priority: Of the items that this completes: one number, one for each environment, or
                None for the highest in the table.
            where: A mask of the environments meant. The default is all.
            timeout: Seconds to wait for the rate limiter. None waits for ever.

        Returns:
            The keys of the completed items.

        Raises:
            DeadlineExceededError: The timeout ran out. The episodes are still open.
        """
        return self._core.end(self._mask(where), as_priorities(priority), timeout)

    def close(self, *, timeout: float | None = None) -> None:
        """Ends the open episodes as truncated, and frees the steps that no item covers.

        Args:
            timeout: Seconds to wait for the rate limiter. None waits for ever.

        Raises:
            DeadlineExceededError: The timeout ran out. The stream is still open.
        """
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
    """The stream of a `Windows` or `Episodes` table.

    With `num_envs`, a step has a leading environment axis. Each write returns the keys of the items
    that it completed, by environment and then oldest first. One that is refused, or times out, has
    stored nothing.

    Example:
        >>> from shmreplay import Server, Spec, Table, Windows
        >>> table = Table.queue("pairs", 10, signature=Spec((), "int64"), items=Windows(2))
        >>> with Server([table]) as own:
        ...     pairs = own.attach("pairs")
        ...     stream = pairs.stream()
        ...     keys = stream.append(1)
        ...     keys = stream.extend([2, 3])
        ...     keys = stream.end_episode()
        ...     stream.close()
        ...     print(pairs.sample(2).data.tolist())
        [[1, 2], [2, 3]]
    """

    _row: RowFormat | None = None

    def append(
        self, step: Nest, priority: Any = None, *, where: Any = None, timeout: float | None = None
    ) -> Keys:
        """Adds one step to each environment's episode.

        Args:
            step: A nest that fits the table's signature.
            priority: Of the items that this completes: one number, one for each environment, or
                None for the highest in the table.
            where: A mask of the environments meant. The default is all.
            timeout: Seconds to wait for the rate limiter. None waits for ever.

        Returns:
            The keys of the completed items.

        Raises:
            SignatureError: The step does not fit.
            DeadlineExceededError: The timeout ran out.
        """
        return self._write(step, self._lead, self._mask(where), priority, timeout)

    def extend(self, steps: Nest, priority: Any = None, *, timeout: float | None = None) -> Keys:
        """Adds several steps to each environment's episode.

        Args:
            steps: A nest with a leading time axis, in front of any environment axis.
            priority: As for `append`.
            timeout: Seconds to wait for the rate limiter. None waits for ever.

        Returns:
            The keys of the completed items.

        Raises:
            SignatureError: The steps do not fit.
            DeadlineExceededError: The timeout ran out.
            ValueError: With a timeout, the rate limiter could never admit all the items at once.
        """
        return self._write(steps, (None, *self._lead), None, priority, timeout)

    def _write(
        self, values: Nest, lead: Lead, where: Array | None, priority: Any, timeout: float | None
    ) -> Keys:
        if priority is not None:
            priority = as_priorities(priority)
        row = self._row or self._find_row(values, lead, priority, timeout)
        packer, blobs = row.packer, None
        if row.variable:
            packer, values, lead, blobs = row.payload(values, lead)
        return self._core.append(packer, values, lead, blobs, where, priority, timeout)

    def _find_row(self, nest: Nest, lead: Lead, priority: Any, timeout: float | None) -> RowFormat:
        attachment = self._attachment
        # A write that will be refused must not fix a signature.
        attachment.core.check_priorities(priority, math.prod(self._lead))
        item_format = attachment.format or attachment.infer_signature(nest, lead, None, timeout)
        self._row = item_format.row
        return item_format.row


class TransitionStream(Stream):
    """The stream of a `Transitions` table.

    With `num_envs`, every argument has a leading environment axis. Each write returns the keys of
    the items that it completed, by environment and then oldest first. One that is refused, or times
    out, has stored nothing.

    Example:
        >>> from shmreplay import Server, Spec, Table, Transitions
        >>> signature = {"observation": Spec((), "float32"), "action": Spec((), "int64")}
        >>> table = Table.queue("moves", 10, signature=signature, items=Transitions(2, 0.5))
        >>> with Server([table]) as own:
        ...     moves = own.attach("moves")
        ...     stream = moves.stream()
        ...     keys = stream.start(0.0)
        ...     keys = stream.step(1, 4.0, 0.1, terminated=False, truncated=False)
        ...     keys = stream.step(0, 2.0, 0.2, terminated=False, truncated=False)
        ...     keys = stream.end_episode()
        ...     stream.close()
        ...     print(moves.sample(2).data["reward"].tolist())
        [5.0, 2.0]
    """

    def __init__(
        self, attachment: Attachment, random: _core.Random, num_envs: int | None, autoreset: Any
    ) -> None:
        mode = mode_name(autoreset, num_envs)
        super().__init__(attachment, random, num_envs)
        assert attachment.format
        self._row = attachment.format.row
        schema = self._row.schema
        self._blank = schema.unflatten([blank(spec, self._lead) for spec in schema.specs])
        self._has_extras = "extras" in self._blank
        self._final_steps = FinalSteps(self._row, self._lead) if mode == "same_step" else None
        self._core.set_autoreset(
            next_step=mode == "next_step",
            same_step=mode == "same_step",
            final_packer=self._final_steps.packer() if self._final_steps else None,
        )

    def start(self, observation: Nest, *, where: Any = None, timeout: float | None = None) -> Keys:
        """Begins an episode.

        Args:
            observation: What `env.reset()` returned.
            where: A mask of the environments meant. The default is all.
            timeout: Seconds to wait for the table's lock. None waits for ever.

        Returns:
            No keys, since a first observation completes no item.

        Raises:
            SignatureError: The observation does not fit.
            RuntimeError: An episode is open; call `end_episode` first.
        """
        step = self._blank | {"observation": observation}
        mask = self._mask(where)
        packer, values, _, blobs = self._row.payload(step, self._lead)
        return self._core.start(packer, values, blobs, mask, timeout)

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
        """Records an action, and what `env.step(action)` returned.

        Args:
            action: The action taken.
            reward, next_observation, terminated, truncated: As the environment gave them.
            priority: Of the items that this completes: one number, one for each environment, or
                None for the highest in the table.
            extras: What the signature declares under "extras".
            final_observation: With `autoreset="same_step"`, the last observation of the episodes
                that ended: Gymnasium's `info["final_obs"]`, or a batch like the observations.
            timeout: Seconds to wait for the rate limiter. None waits for ever.

        Returns:
            The keys of the completed items.

        Raises:
            SignatureError: A value does not fit.
            RuntimeError: No episode is open; call `start` first.
            DeadlineExceededError: The timeout ran out.
            ValueError: With a timeout, the rate limiter could never admit all the items at once.
        """
        step = {"observation": next_observation, "action": action}
        if extras is not None or self._has_extras:
            step["extras"] = extras
        if priority is not None:
            priority = as_priorities(priority)
        packer, values, blobs = self._row.packer, step, None
        if self._row.variable:
            packer, values, _, blobs = self._row.payload(step, self._lead)
        final_rows = None
        while True:
            keys = self._core.step(
                packer,
                values,
                blobs,
                reward,
                terminated,
                truncated,
                final_observation,
                final_rows,
                priority,
                timeout,
            )
            if keys is not None:
                return keys
            # The core takes plain arguments only, which these will be the second time.
            reward = coerce(reward, _REWARD, "reward", self._lead).copy()
            coerce(reward, _SAMPLED_REWARD, "reward", self._lead)  # refuses what would overflow
            terminated = coerce(terminated, _FLAG, "terminated", self._lead).copy()
            truncated = coerce(truncated, _FLAG, "truncated", self._lead).copy()
            if self._final_steps and (terminated.any() or truncated.any()):
                ended = np.flatnonzero(terminated | truncated).tolist()
                final_rows = self._final_steps.rows(step, ended, final_observation)
