"""The short way in: a table of transitions, its server and its streams, as one object."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Mapping
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from shmreplay import _core, rate_limiters, selectors
from shmreplay.common import forks
from shmreplay.common.arguments import whole_number
from shmreplay.data.attachment import Attachment
from shmreplay.data.formats import make_format
from shmreplay.data.nests import Nest, is_namedtuple
from shmreplay.data.schema import Schema
from shmreplay.data.values import as_array
from shmreplay.engine.config import check_room
from shmreplay.errors import OutOfSpaceError, ReplayError, SignatureError
from shmreplay.handle.autoreset import declared_mode, final_observation_in
from shmreplay.handle.overwrites import OverwriteWatch
from shmreplay.handle.stream_base import MOST_ENVIRONMENTS
from shmreplay.handle.table_handle import Keys, TableHandle
from shmreplay.handle.transition_stream import TransitionStream, is_reset_pair
from shmreplay.items import Transitions
from shmreplay.private_server import PrivateServer
from shmreplay.table import Table, checked_name

_SPACES = ("observation", "action")
_LAST_STEPS_TIMEOUT = 5.0  # a stopped process that holds the lock must not hold up an exit
_LESS_ROOM = (
    "A ReplayBuffer's max_size is its capacity, and images take far less with frame_stack and "
    "compress"
)


class _Environment(NamedTuple):
    """What a buffer knows of its environment."""

    specs: dict[str, Nest]
    """Of the observation and the action. It is empty if there was no environment to ask."""
    num_envs: int | None = None
    autoreset: str = "disabled"


class ReplayBuffer(TableHandle):
    """A replay buffer of transitions, which other processes can fill and sample too.

    It is a handle of a table of `Transitions`, so it has every call of a `TableHandle`. A batch has
    "observation", "action", "reward", "next_observation" and "bootstrap_discount", which is 0 where
    the episode terminated. So the target is `reward + bootstrap_discount * value(next)`.

    Hand it to another process, by fork or by pickle, and the copy uses the same table. The original
    owns the table's server, which ends on `close()`, when the original is collected, or with its
    process. Copies and views then raise `ServerStoppedError`. A pickle holds no steps: `save` does.

    Args:
        capacity: The most transitions that it holds. The oldest make way.
        env: A Gymnasium environment, for its spaces and, if it is a vector, for their number and
            autoreset mode. It is only looked at. Without it there is one environment, and the first
            `add` in any process fixes the shapes and dtypes.
        n_step: How many steps' rewards a transition adds up. A step can be sampled once it has
            that many, or its episode has ended.
        discount: The factor, from 0 to 1, by which each later reward counts less.
        priority_exponent: Samples in proportion to the priority to this power. None is uniformly.
        frame_stack, stack_axis: As for `Transitions`. With both, the environment's own stacks are
            stored a frame at a time. With `frame_stack` alone, samples stack its single frames.
        compress: As for `Table`. True compresses images, without loss.
        min_size: `sample` waits until it holds this many transitions.
        name: Lets any process `attach(name)`, and is what the CLI shows.
        seed: Makes the same calls draw the same transitions, in this process.

    Raises:
        ValueError: An argument is out of range, or a vector `env` declares no autoreset mode.
        OutOfSpaceError: /dev/shm has no room for a full buffer. Without `env`, `add` raises it.

    Example:
        >>> with shmreplay.ReplayBuffer(1_000_000) as buffer:
        ...     keys = buffer.add(np.zeros(4), 1, 0.5, np.ones(4), False, False)
        ...     info, batch = buffer.sample(256)
        >>> batch["observation"].shape, batch["reward"][:2].tolist()
        ((256, 4), [0.5, 0.5])
    """

    _own_server: PrivateServer | None = None
    """None in a pickle's copy."""
    _is_handed_out = False

    def __init__(
        self,
        capacity: int | float,
        env: Any = None,
        *,
        n_step: int = 1,
        discount: float = 0.99,
        priority_exponent: float | None = None,
        frame_stack: int | None = None,
        stack_axis: int | None = None,
        compress: Any = False,
        min_size: int | float = 1,
        name: str | None = None,
        seed: int | None = None,
    ) -> None:
        capacity = whole_number("capacity", capacity, 1)
        if name is not None and "/" in checked_name("a buffer", name):
            raise ValueError(f"the name of a buffer cannot contain '/', as {name!r} does")
        environment = _Environment({}) if env is None else _read_environment(env)
        table = Table(
            name or f"replay-{os.urandom(3).hex()}",  # tables of one name take each other's keys
            sampler=None if priority_exponent is None else selectors.Prioritized(priority_exponent),
            max_size=capacity,
            rate_limiter=rate_limiters.MinSize(whole_number("min_size", min_size, 1, capacity)),
            signature="infer",  # even with spaces, since they tell nothing of the extras
            items=Transitions(n_step, discount, frame_stack, stack_axis=stack_axis),
            compress=compress,
        )
        if environment.specs:
            _check_fit(table, environment.specs)
        self._set_up("", table.name, seed, environment)  # before the server, as it checks the seed
        server = PrivateServer(self, table, lasts_for_forks=False, is_listed=name is not None)
        self._own_server, self._server = server, server.name
        self._attachment = server._attachments[table.name]

    def _set_up(self, server: str, table: str, seed: int | None, environment: _Environment) -> None:
        super().__init__(server, table, None, seed)
        self._environment, self._num_envs = environment, environment.num_envs
        self._none_truncated = np.zeros(self._num_envs, bool) if self._num_envs else False
        self._streams: dict[int, TransitionStream] = {}
        """By thread. A forked child finds its parent's here."""

    def add(
        self,
        observation: Nest,
        action: Nest,
        reward: Any,
        next_observation: Nest,
        terminated: Any,
        truncated: Any = False,
        info: Any = None,
        *,
        extras: Nest = None,
        priority: Any = None,
    ) -> Keys:
        """Stores a step of the environment, or of each in a vector environment. It never waits.

        The steps of each process, and of each thread, are episodes of their own. An observation
        that is not, bit for bit, the last step's `next_observation` starts a new episode, and the
        one before it is truncated. All values are copied.

        Args:
            observation, action: Where the step began, and what was done there.
            reward, next_observation, terminated, truncated, info: As `env.step` returned them. Pass
                every step: one that only resets an environment is left out here. Of `info`, only
                the final observations of same-step autoreset are read.
            extras: A nest of other values, which a batch has under "extras". Give it with every
                step or with none.
            priority: Of the transitions that this completes: one number, or one for each
                environment. None is the highest in the buffer.

        Returns:
            The keys of the transitions that it completed.

        Raises:
            SignatureError: A value does not fit the spaces, or the first step.
            ValueError: The environment has overwritten `observation` with `next_observation`.

        Example:
            >>> with shmreplay.ReplayBuffer(100, n_step=2, discount=0.5) as buffer:
            ...     keys = buffer.add(0.0, 1, 4.0, 0.1, False)
            ...     keys = buffer.add(0.1, 0, 2.0, 0.2, True)
            ...     buffer.get(keys).data["reward"].tolist()
            [5.0, 2.0]
        """
        stream = self._streams.get(get_ident())
        if stream is None or stream._pid != forks.pid or stream._watch is not None:
            stream = self._own_stream()
            stream._check_overwrites(observation, next_observation)
            if stream._attachment.format is None:
                extras = _with_arrays(extras)
                if not self._environment.specs:
                    action, next_observation = _with_arrays((action, next_observation))
        if truncated is False:
            truncated = self._none_truncated
        final = final_observation_in(info) if info else None
        if final is not None and self._num_envs is None:
            next_observation, final = final, None
        try:
            if stream._is_plain and extras is priority is final is None:
                step = {"action": action, "observation": next_observation, "reward": reward}
                keys = stream._core.step_from(
                    observation, stream._row.packer, step, terminated, truncated
                )
                if keys is not None:
                    return keys
            if observation is None:
                raise TypeError("observation is None; pass what env.reset() or env.step() gave")
            return stream.step(
                action,
                reward,
                next_observation,
                terminated,
                truncated,
                priority,
                observation=observation,
                extras=extras,
                final_observation=final,
            )
        except SignatureError as error:
            if hint := self._likely_mistake(observation, action, reward, next_observation):
                error.args = (f"{error}. {hint}",)
            raise
        except OutOfSpaceError as error:
            error.args = (f"{error}. {_LESS_ROOM}",)
            raise

    def _likely_mistake(self, observation: Nest, action: Nest, reward: Any, after: Nest) -> str:
        """Explains a step that was refused, if it looks like a common mistake."""
        if is_reset_pair(observation):
            return "observation looks like the pair (observation, info); pass env.reset()[0]"
        first, second, fourth = (
            getattr(each, "shape", ()) for each in (observation, action, after)
        )
        if first and first == second != fourth:
            return "The order is add(observation, action, reward, next_observation, terminated)"
        if self._environment.specs:
            return ""
        if getattr(reward, "shape", ()):
            return "A ReplayBuffer without env= takes the steps of one environment"
        return "The first add has fixed the fields, shapes and dtypes" if self.signature else ""

    def _own_stream(self) -> TransitionStream:
        stream = self._streams.get(get_ident())
        if stream is None or stream._pid != forks.pid:
            stream = self.stream(self._num_envs, autoreset=self._environment.autoreset)
            stream._watch = OverwriteWatch()
            self._streams[get_ident()] = stream
            items = stream._attachment.config.items
            if items and items.length > 1:
                _keep_last_steps(self, self._streams)
        return stream

    def stream(self, num_envs: int | None = None, *, autoreset: Any = None) -> TransitionStream:
        specs = self._environment.specs
        return TransitionStream(self._running(), self._random, num_envs, autoreset, specs)

    stream.__doc__ = TableHandle.stream.__doc__

    @property
    def signature(self) -> Nest:
        """The nest of specs. Until the first `add` it has just the spaces of `env`, or is None."""
        return super().signature or self._environment.specs or None

    def _draw(
        self, attachment: Attachment, count: int, timeout: float | None, borrowing: bool = False
    ) -> _core.Pinned:
        """A handle's first sample comes this way, and is the one that could wait for ever."""
        size, least = len(self), attachment.config.limiter.min_size_to_sample
        if size < least and timeout is None and self._is_alone():
            attachment.core.refuse_if_finished()
            raise ValueError(
                f"sample would wait for ever: the buffer has {size:,} transitions, min_size is "
                f"{least:,}, and no other process or thread is there to add more. Sample only once "
                f"len(replay) >= {least:,}, or start the actors first"
            )
        return super()._draw(attachment, count, timeout, borrowing)

    def _is_alone(self) -> bool:
        server = self._own_server
        if server is None or self._is_handed_out or threading.active_count() > 1:
            return False
        return server.is_out_of_reach()

    def reset(self, *, timeout: float | None = None) -> None:
        stream = self._streams.get(get_ident())
        if stream and stream._pid == forks.pid and stream.waiting.any():
            if self._attached().core.finished():  # it would refuse the waiting steps
                super().reset(timeout=timeout)
            stream.end_episode(timeout=timeout)  # or they would turn up afterwards
        super().reset(timeout=timeout)
        self._known_format = self._native_sample = None  # the next sample is a first one again

    reset.__doc__ = TableHandle.reset.__doc__

    def close(self) -> None:
        """Ends the server if this is the original. A copy truncates its episodes, and lets go.

        Example:
            >>> shmreplay.ReplayBuffer(100).close()
        """
        streams = self._streams.copy()
        self._streams.clear()
        super().close()
        if self._own_server:
            self._own_server.stop()  # which does nothing in a forked child
        for stream in streams.values():
            with contextlib.suppress(RuntimeError):  # another thread is in its last add
                stream.close()

    def __enter__(self) -> ReplayBuffer:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        self._is_handed_out = True
        of_subclass = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return _copy_of, (type(self), self._server, self._table, self._environment), of_subclass

    def __repr__(self) -> str:
        return f"<ReplayBuffer {self._server}/{self._table}>"


def _copy_of(
    kind: type[ReplayBuffer], server: str, table: str, environment: _Environment
) -> ReplayBuffer:
    copy = object.__new__(kind)
    copy._set_up(server, table, None, environment)
    return copy


def _keep_last_steps(buffer: ReplayBuffer, streams: dict[int, TransitionStream]) -> None:
    """Has the open episodes truncated when the buffer is collected, or this process exits."""
    with forks.delaying_forks():
        from multiprocessing import util

    def end_episodes() -> None:
        in_use = {thread.ident for thread in threading.enumerate()} - {get_ident()}
        for thread, stream in streams.copy().items():
            if stream._pid != forks.pid or (util.is_exiting() and thread in in_use):
                continue
            with contextlib.suppress(ReplayError):
                if stream.waiting.any():
                    stream.end_episode(timeout=_LAST_STEPS_TIMEOUT)

    # Unlike weakref.finalize, this also runs in multiprocessing's forks, which skip atexit.
    util.Finalize(buffer, end_episodes, exitpriority=0)


def _read_environment(env: Any) -> _Environment:
    is_vector = hasattr(env, "single_observation_space")
    prefix = "single_" if is_vector else ""
    spaces = {name: getattr(env, f"{prefix}{name}_space", None) for name in _SPACES}
    if any(space is None for space in spaces.values()):
        raise TypeError(
            f"env must be an environment, with an observation_space and an action_space, not "
            f"{env!r}; pass gymnasium.make(...), or leave it out"
        )
    specs = Schema(spaces).signature
    if not is_vector:
        return _Environment(specs, None, "next_step" if _resets_itself(env) else "disabled")
    num_envs = whole_number("env.num_envs", env.num_envs, 1, MOST_ENVIRONMENTS)
    remedy = "Set env.metadata = {**env.metadata, 'autoreset_mode': ...}"
    return _Environment(specs, num_envs, declared_mode(env, remedy))


def _resets_itself(env: Any) -> bool:
    """Says whether a single environment lies in Gymnasium's `Autoreset` wrapper."""
    while env is not None and type(env).__name__ != "Autoreset":
        env = getattr(env, "__dict__", {}).get("env")
    return env is not None


def _check_fit(table: Table, specs: dict[str, Nest]) -> None:
    """Raises now what the first `add` would, for steps of these specs."""
    config = table._config
    row = make_format(Schema(specs), config.items, config.leaf_options).row
    try:
        check_room([(config, row.row_bytes)])
    except OutOfSpaceError as error:
        raise OutOfSpaceError(f"{error}. {_LESS_ROOM}") from None


def _with_arrays(nest: Nest) -> Nest:
    """Turns lists of numbers into arrays. A first step's lists would count as nests."""
    if isinstance(nest, Mapping):
        return {key: _with_arrays(part) for key, part in nest.items()}
    if is_namedtuple(nest):
        return tuple.__new__(type(nest), map(_with_arrays, nest))
    if type(nest) not in (list, tuple):
        return nest
    innermost = nest
    while type(innermost) is list and innermost:
        innermost = innermost[0]
    if isinstance(innermost, int | float | np.number | np.bool_):
        with contextlib.suppress(ValueError):  # its parts differ in shape
            return as_array(nest)
    return type(nest)(map(_with_arrays, nest))
