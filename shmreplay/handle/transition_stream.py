"""Writing steps into a table of transitions."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.common.forks import lazy
from shmreplay.common.log import logger
from shmreplay.data.attachment import Attachment
from shmreplay.data.formats import TransitionFormat
from shmreplay.data.jpeg_frames import is_file
from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, is_fixed
from shmreplay.data.values import Array, Lead, as_array, as_priorities, blank, coerce
from shmreplay.errors import SignatureError
from shmreplay.handle.autoreset import FinalSteps, FirstObservations, mode_name
from shmreplay.handle.overwrites import OverwriteWatch
from shmreplay.handle.pieces import (
    FLAG,
    Pieces,
    flags_of,
    must_go_whole,
    without_unit_axis,
)
from shmreplay.handle.recorded import Flags, RecordedRows
from shmreplay.handle.stream_base import Keys, Stream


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
        self,
        attachment: Attachment,
        random: _core.Random,
        num_envs: int | None,
        autoreset: Any,
        known_specs: dict[str, Nest] | None = None,
    ) -> None:
        self._known_specs = known_specs or {}
        """The parts of an inferred signature that do not depend on the first step."""
        self._mode = mode_name(autoreset, num_envs)
        super().__init__(attachment, random, num_envs)
        self._random = random
        self._is_plain = False
        """Whether the core takes a step as it comes, with no work before or after."""
        self._early_starts: list[tuple[Nest, Array]] | None = []
        """First observations and their masks, until a step fixes the signature. Then None."""
        self._watch: OverwriteWatch | None = None
        """For a `ReplayBuffer`'s first steps. It lasts at least until the signature is known."""
        if attachment.format:
            self._prepare()

    def _prepare(self) -> None:
        attachment, mode = self._attachment, self._mode
        assert isinstance(attachment.format, TransitionFormat)
        self._layout = layout = attachment.format.layout
        self._row = layout.written
        schema = self._row.schema
        self._blank = schema.unflatten([blank(spec, self._lead) for spec in schema.specs])
        self._has_extras = "extras" in self._blank
        self._watches_stacks = layout.items.stack_axis is not None
        if self._watches_stacks:
            strips = [
                layout.strips(leaf) if leaf in layout.stacked else 0 for leaf in self._row.fixed
            ]
            self._core.expect_stacks(layout.row.list_packer(layout.row.fixed), strips)
        self._final_steps = FinalSteps(self._row, self._lead) if mode == "same_step" else None
        self._core.set_autoreset(
            next_step=mode == "next_step",
            same_step=mode == "same_step",
            final_packer=self._final_steps.packer() if self._final_steps else None,
        )
        self._firsts = FirstObservations(self._row, self._lead, self._blank)
        self._core.expect_observations(self._firsts.packer)
        self._is_plain = not (self._row.variable or self._watches_stacks)
        self._early_starts = None

    def _infer_signature(
        self,
        step: dict[str, Nest],
        lead: Lead,
        priority: Any,
        timeout: float | None,
        observation: Nest = None,
    ) -> None:
        """Has a first step fix the table's signature. One that would be refused fixes nothing."""
        self._attachment.core.check_priorities(priority, math.prod(self._lead))
        step = {name: part for name, part in step.items() if name != "extras" or part is not None}
        if isinstance(step["reward"], list | tuple):  # which is no nest here
            step["reward"] = as_array(step["reward"])
        unknown = {name: part for name, part in step.items() if name not in self._known_specs}
        signature = self._known_specs | Schema.infer(unknown, len(lead)).signature
        reward = signature.pop("reward")
        if not isinstance(reward, Spec):
            raise SignatureError(f"reward must be a number or an array, not {step['reward']!r}")
        if reward.shape:
            signature["reward"] = Spec(reward.shape, "float32")
        observed = Schema({"observation": signature["observation"]})
        firsts = [first for first, _ in self._early_starts or ()]
        for first in firsts if observation is None else [*firsts, observation]:
            try:
                for leaf, value in enumerate(observed.flatten({"observation": first})):
                    if is_fixed(observed.specs[leaf]) and not is_file(value):
                        observed.coerce(leaf, value, self._lead)
            except SignatureError as error:
                which = "the step starts from" if first is observation else "start() was given"
                raise SignatureError(
                    f"the observation that {which} is unlike this step's: {error}"
                ) from None
        self._attachment.infer_signature(step, lead, None, timeout, Schema(signature))

    def _lacks_signature(self, timeout: float | None) -> bool:
        """Once the table has one, from any process, this begins the episodes that have waited."""
        if self._early_starts is None:
            return False
        self._core.latest_rows()  # raises if the stream is closed, or is another process's
        if self._attachment.format is None:
            return True
        starts = self._early_starts
        self._core = _core.Stream(self._attachment.core, self._random, self._lead)
        self._prepare()
        for observation, mask in starts:
            self.start(observation, where=mask, timeout=timeout)
        return False

    def _check_overwrites(self, observation: Nest, next_observation: Nest) -> None:
        if watch := self._watch:
            watch.check(observation, next_observation, bool(self._core.latest_rows().all()))
            if watch.steps_left <= 0 and self._early_starts is None:
                self._watch = None

    def _check_early_order(self, mask: Array | None, *, are_started: bool) -> None:
        """Does for the episodes that wait for a signature what the core does for others."""
        started = np.zeros(self._lead, bool)
        for _, own in self._early_starts or ():
            started |= own
        wrong = np.flatnonzero((started != are_started) & (True if mask is None else mask))
        if not len(wrong):
            return
        who = f"environment {wrong[0]}" if self._lead else "the stream"
        if are_started:
            raise RuntimeError(f"{who} has no first observation; call start() before step()")
        raise RuntimeError(
            f"{who} is in the middle of an episode; call end_episode() before start()"
        )

    def end_episode(
        self, priority: Any = None, *, where: Any = None, timeout: float | None = None
    ) -> Keys:
        keys = super().end_episode(priority, where=where, timeout=timeout)
        if self._early_starts:
            going_on = False if where is None else ~np.asarray(self._mask(where))
            starts = [(first, mask & going_on) for first, mask in self._early_starts]
            self._early_starts = [start for start in starts if start[1].any()]
        return keys

    end_episode.__doc__ = Stream.end_episode.__doc__

    def start(self, observation: Nest, *, where: Any = None, timeout: float | None = None) -> Keys:
        """Begins an episode.

        Args:
            observation: The first, as in `env.reset()[0]`.
            where: A mask of the environments meant. The default is all.
            timeout: Seconds to wait for the table's lock. None waits for ever.

        Returns:
            No keys, since a first observation completes no item.

        Raises:
            SignatureError: The observation does not fit.
            RuntimeError: An episode is open; call `end_episode` first.
        """
        mask = self._mask(where)
        if self._early_starts is not None and self._lacks_signature(timeout):
            self._check_early_order(mask, are_started=False)
            mask = np.ones(self._lead, bool) if mask is None else mask
            self._early_starts.append(copy.deepcopy((observation, mask)))
            return np.empty(0, np.int64)
        step = self._blank | {"observation": observation}
        try:
            packer, values, _, blobs = self._row.payload(step, self._lead)
            return self._core.start(packer, values, blobs, mask, timeout)
        except SignatureError as error:
            if is_reset_pair(observation):
                raise SignatureError(
                    "start takes the observation alone, and this looks like the pair (observation, "
                    f"info); pass env.reset()[0]. As it is, {error}"
                ) from None
            raise

    def step(
        self,
        action: Nest,
        reward: Any,
        next_observation: Nest,
        terminated: Any,
        truncated: Any,
        priority: Any = None,
        *,
        observation: Nest = None,
        extras: Nest = None,
        final_observation: Any = None,
        where: Any = None,
        timeout: float | None = None,
    ) -> Keys:
        """Records an action, and what `env.step(action)` returned.

        Args:
            action: The action taken.
            reward, next_observation, terminated, truncated: As the environment gave them.
            priority: Of the items that this completes: one number, one for each environment, or
                None for the highest in the table.
            observation: The one that the action was taken in. With it, no step needs `start`. If it
                is not, bit for bit, the next observation of the last step that brought one, it
                starts an episode, and the one before it is truncated.
            extras: What the signature declares under "extras".
            final_observation: With `autoreset="same_step"`, the last observation of the episodes
                that ended: Gymnasium's `info["final_obs"]`, or a batch like the observations.
            where: A mask of the environments that moved. The default is all.
            timeout: Seconds to wait for the rate limiter. None waits for ever.

        Returns:
            The keys of the completed items.

        Raises:
            SignatureError: A value does not fit.
            RuntimeError: No episode is open; call `start` first. Or, under "next_step", the step
                brings its observation and the one that ended the last episode did not.
            DeadlineExceededError: The timeout ran out.
            ValueError: `final_observation` comes under another mode. Or, with a timeout, the rate
                limiter could never admit all the items at once.
        """
        step = {"action": action, "observation": next_observation, "reward": reward}
        if final_observation is not None and self._mode != "same_step":
            raise ValueError(
                "final_observation is for an environment that resets in the step that ends an "
                f"episode, and this stream has autoreset={self._mode!r}; open it with "
                "autoreset='same_step', or leave the argument out if next_observation is the last"
            )
        if where is not None:
            where = self._mask(where)
        if priority is not None:
            if _is_info(priority):
                raise TypeError(
                    "the sixth argument of step is the priority, and this looks like the "
                    "environment's info; leave it out, and pass what you want stored as extras="
                )
            priority = as_priorities(priority)
        while self._early_starts is not None and self._lacks_signature(timeout):
            coerce(terminated, FLAG, "terminated", self._lead)
            coerce(truncated, FLAG, "truncated", self._lead)
            if observation is None:
                self._check_early_order(where, are_started=True)
            first_step = step | {"extras": extras}
            self._infer_signature(first_step, self._lead, priority, timeout, observation)
        if extras is not None or self._has_extras:
            step["extras"] = extras
        observed_blobs = None
        if observation is not None and self._firsts.vary:
            observation, observed_blobs = self._firsts.encode(observation, next_observation)
        final_rows = None
        while True:
            keys = self._core.step(
                self._row.packer,
                step,
                terminated,
                truncated,
                final_observation,
                final_rows,
                where,
                priority,
                timeout,
                observation,
                observed_blobs,
            )
            if keys is not None:
                if self._watches_stacks:
                    self._warn_of_first_break()
                return keys
            # Convert the flags and the final observations to arrays, and try again.
            terminated = coerce(terminated, FLAG, "terminated", self._lead).copy()
            truncated = coerce(truncated, FLAG, "truncated", self._lead).copy()
            ends = (terminated | truncated) & (True if where is None else where)
            if self._final_steps and ends.any():
                ended = np.flatnonzero(ends).tolist()
                final_rows = self._final_steps.rows(step, ended, final_observation)

    def extend(
        self,
        observations: Nest,
        actions: Nest,
        rewards: Any,
        next_observations: Nest,
        terminated: Any,
        truncated: Any,
        priority: Any = None,
        *,
        extras: Nest = None,
        where: Any = None,
        breaks: str = "error",
        timeout: float | None = None,
    ) -> Keys:
        """Adds recorded steps: whole rows, as data sets and compiled rollouts hold them.

        Every array has a leading time axis, in front of any environment axis. It needs no `start`,
        and `autoreset` plays no part. The first rows continue any episodes that are open.

        Args:
            observations, actions, rewards, next_observations: Of each row.
            terminated, truncated: Flags. A row that has either ends its episode.
            priority: Of the items that this completes: one number, one for each environment, or
                None for the highest in the table.
            extras: What the signature declares under "extras".
            where: A mask of the rows to store. The others, such as those that only reset an
                environment, are skipped. The default is all.
            breaks: What to do about a row that does not end its episode, and whose next
                observation is not, bit for bit, the observation of the row after it. "error"
                refuses the write, and "truncate" ends the episode there.
            timeout: Seconds to wait for the rate limiter. None waits for ever.

        Returns:
            The keys of the completed items.

        Raises:
            SignatureError: A value does not fit.
            ValueError: The rows have a break. Or, with a timeout, the rate limiter could never
                admit all the items at once.
            DeadlineExceededError: The timeout ran out.

        Example:
            >>> from shmreplay import Server, Spec, Table, Transitions
            >>> signature = {"observation": Spec((), "float32"), "action": Spec((), "int64")}
            >>> table = Table.queue("moves", 10, signature=signature, items=Transitions(2, 1.0))
            >>> with Server([table]) as own, own.attach("moves") as moves:
            ...     with moves.stream() as stream:
            ...         keys = stream.extend(
            ...             observations=[0, 1, 7],
            ...             actions=[0, 0, 1],
            ...             rewards=[1, 2, 4],
            ...             next_observations=[1, 2, 8],
            ...             terminated=[False, True, False],
            ...             truncated=[False, False, True],
            ...         )
            ...     moves.sample(3).data["reward"].tolist()
            [3.0, 2.0, 4.0]
        """
        if not isinstance(breaks, str) or breaks not in ("error", "truncate"):
            raise ValueError(f"breaks must be 'error' or 'truncate', not {breaks!r}")
        priority = as_priorities(priority)
        while self._lacks_signature(timeout):
            step = {"observation": next_observations, "action": actions, "extras": extras}
            step["reward"] = without_unit_axis(rewards, 1 + len(self._lead))
            # Every array must agree with the others before any of them fixes the signature.
            schema = Schema.infer(step, 1 + len(self._lead))
            for given in (step, step | {"observation": observations}):
                length = Pieces(schema, given, self._lead, whole=False).length
            flags_of(terminated, "terminated", (length, *self._lead))
            flags_of(truncated, "truncated", (length, *self._lead))
            self._mask(where, (length,))
            self._infer_signature(step, (None, *self._lead), priority, timeout)
        if self._layout.reward.shape == ():
            rewards = without_unit_axis(rewards, 1 + len(self._lead))
        rows = {"observations": observations, "next_observations": next_observations}
        rows |= {"actions": actions, "rewards": rewards}
        if extras is not None or self._has_extras:
            rows["extras"] = extras
        whole = must_go_whole(self._core, timeout)
        pieces = Pieces(self._recorded.schema, rows, self._lead, whole=whole)
        shape = (pieces.length, *self._lead)
        flags = Flags(
            flags_of(terminated, "terminated", shape),
            flags_of(truncated, "truncated", shape),
            self._mask(where, (pieces.length,)),
        )
        keys = self._recorded.write(pieces, flags, breaks == "error", priority, timeout)
        if self._watches_stacks:
            self._warn_of_first_break()
        return keys

    @property
    def waiting(self) -> Array:
        """How many steps of each environment are not items yet, for want of later ones.

        Example:
            >>> from shmreplay import Server, Table, Transitions
            >>> table = Table.queue("moves", 10, signature="infer", items=Transitions(n_step=3))
            >>> with Server([table]) as own, own.attach("moves").stream() as stream:
            ...     keys = stream.step(1, 4.0, 0.1, False, False, observation=0.0)
            ...     int(stream.waiting)
            1
        """
        return self._core.count_waiting().reshape(self._lead)

    @lazy
    def _recorded(self) -> RecordedRows:
        return RecordedRows(self._layout, self._attachment.core, self._core, self._lead)

    def _warn_of_first_break(self) -> None:
        if not self._core.stack_breaks():
            return
        self._watches_stacks = False
        items = self._layout.items
        logger().warning(
            "in table %r, an observation in mid-episode does not continue the stack before it, so "
            "it is kept whole, which takes %d times the memory. If that happens at every step, "
            "check that axis %d holds the frames, oldest first, and that no wrapper changes them "
            "after they are stacked. This stream does not warn again",
            *(self._attachment.config.name, items.frame_stack, items.stack_axis),
        )


def is_reset_pair(value: Any) -> bool:
    """Whether it could be all that `env.reset()` returned."""
    return type(value) is tuple and len(value) == 2 and _is_info(value[1])


def _is_info(value: Any) -> bool:
    """Whether it could be an environment's info: a dict, or a list with one for each."""
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, dict)
