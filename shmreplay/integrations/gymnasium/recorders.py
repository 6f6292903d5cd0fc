"""Writing an environment's steps into each kind of table."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema
from shmreplay.errors import SignatureError
from shmreplay.handle.table_handle import TableHandle
from shmreplay.integrations.gymnasium.rollout import Step, layout_of

Transform = Callable[[dict[str, Any]], Nest] | None

FIELDS = (
    "observation",
    "action",
    "reward",
    "next_observation",
    "terminated",
    "truncated",
    "extras",
)


def check_table(handle: TableHandle, has_transform: bool) -> None:
    if _kind(handle) == "transitions":
        if has_transform:
            raise ValueError(
                "a Transitions table takes no transform; wrap the environment, or return a Decision"
            )
    elif not has_transform and (schema := handle._attached().schema):
        fields = schema.signature
        if not isinstance(fields, dict) or set(fields) - set(FIELDS):
            raise SignatureError(
                f"a collector fills a signature that is a dict of some of {FIELDS}; for {fields}, "
                "pass a transform that makes it from such a dict"
            )


def _kind(handle: TableHandle) -> str | None:
    items = handle._attached().config.items
    return items.kind if items else None


@contextlib.contextmanager
def make_recorder(handle: TableHandle, env: Any, transform: Transform) -> Iterator[Recorder]:
    num_envs, autoreset = layout_of(env)
    kind = _kind(handle)
    if kind is None:
        yield _Items(handle, _Fields(handle, env, transform), num_envs)
    elif kind == "transitions":
        with handle.stream(num_envs, autoreset=autoreset) as stream:
            yield _Transitions(stream, "extras" in handle.signature)
    else:
        with handle.stream(num_envs) as stream:
            yield _Steps(stream, _Fields(handle, env, transform))


class Recorder:
    def start(self, observation: Nest, where: Any) -> None:
        """After `env.reset()`."""

    def record(self, step: Step) -> None:
        raise NotImplementedError


class _Transitions(Recorder):
    def __init__(self, stream: Any, keeps_extras: bool) -> None:
        self._stream, self._keeps_extras = stream, keeps_extras

    def start(self, observation: Nest, where: Any) -> None:
        self._stream.start(observation, where=where)

    def record(self, step: Step) -> None:
        self._stream.step(
            step.action,
            step.reward,
            step.next_observation,
            step.terminated,
            step.truncated,
            extras=step.extras if self._keeps_extras else None,
            final_observation=step.final_observation,
        )


class _Steps(Recorder):
    def __init__(self, stream: Any, fields: _Fields) -> None:
        self._stream, self._fields = stream, fields

    def record(self, step: Step) -> None:
        self._stream.append(self._fields.of(step), where=step.stepped)
        if step.episodes:
            self._stream.end_episode(where=step.terminated | step.truncated)


class _Items(Recorder):
    def __init__(self, handle: TableHandle, fields: _Fields, num_envs: int | None) -> None:
        self._handle, self._fields, self._num_envs = handle, fields, num_envs
        self._unsigned = handle._attached().config.signature is None

    def record(self, step: Step) -> None:
        item = self._fields.of(step)
        if self._num_envs is None:
            self._handle.insert(item)
        elif step.stepped is None and not self._unsigned:
            self._handle.extend(item)
        elif step.size:
            rows = np.arange(step.size) if step.stepped is None else np.flatnonzero(step.stepped)
            schema = self._handle._attached().schema or Schema.infer(item, 1)
            leaves = schema.flatten(item)
            if self._unsigned:
                items = [schema.unflatten([leaf[row] for leaf in leaves]) for row in rows]
            else:
                items = schema.unflatten([_take(leaf, rows) for leaf in leaves])
            self._handle.extend(items)


def _take(leaf: Any, rows: Any) -> Any:
    return leaf[rows] if isinstance(leaf, np.ndarray) else [leaf[row] for row in rows]


class _Fields:
    """A step as the table's signature has it."""

    def __init__(self, handle: TableHandle, env: Any, transform: Transform) -> None:
        self._env, self._transform = env, transform
        signature = None if transform else handle.signature
        self._names = tuple(signature or FIELDS)

    def of(self, step: Step) -> Nest:
        fields = {name: getattr(step, name) for name in self._names}
        if step.extras is None:
            fields.pop("extras", None)
        if step.final_observation is not None and "next_observation" in fields:
            fields["next_observation"] = self._with_final_observations(step)
        return self._transform(fields) if self._transform else fields

    def _with_final_observations(self, step: Step) -> Nest:
        schema = Schema(self._env.single_observation_space)
        columns = [
            leaf.copy() if isinstance(leaf, np.ndarray) else list(leaf)
            for leaf in schema.flatten(step.next_observation)
        ]
        for row in np.flatnonzero(step.terminated | step.truncated):
            finals = schema.flatten(step.final_observation[row])
            for column, final in zip(columns, finals, strict=True):
                column[row] = final
        return schema.unflatten(columns)
