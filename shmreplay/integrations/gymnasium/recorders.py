"""Writing an environment's steps into each kind of table."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shmreplay.data import nests
from shmreplay.data.nests import Nest
from shmreplay.data.row_format import split_rows
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec
from shmreplay.errors import SignatureError
from shmreplay.handle.table_handle import TableHandle
from shmreplay.integrations.gymnasium.batching import as_columns, with_values
from shmreplay.integrations.gymnasium.rollout import Step, count_of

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
    """Raises unless a collector can fill this table."""
    schema = handle._attached().schema
    if _kind(handle) == "transitions":
        if has_transform:
            raise ValueError(
                "a Transitions table takes no transform; wrap the environment, or return a Decision"
            )
    elif schema and not has_transform:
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
def make_recorder(
    handle: TableHandle, env: Any, autoreset: Any, transform: Transform
) -> Iterator[Recorder]:
    """Gives the recorder for this kind of table, and closes its stream afterwards."""
    num_envs = count_of(env)
    kind = _kind(handle)
    fields = _Fields(handle, env, transform)
    if kind is None:
        yield _ItemRecorder(handle, fields, num_envs)
    elif kind == "transitions":
        with handle.stream(num_envs, autoreset=autoreset) as stream:
            yield _TransitionRecorder(stream, fields)
    else:
        with handle.stream(num_envs) as stream:
            yield _StepRecorder(stream, fields)


class Recorder:
    """Writes the steps of one worker's environment."""

    def start(self, observation: Nest, where: Any) -> None:
        """Notes what `env.reset()` returned. `where` is a vector environment's mask, or None."""

    def record(self, step: Step) -> None:
        """Writes one call of `env.step`."""
        raise NotImplementedError


class _TransitionRecorder(Recorder):
    def __init__(self, stream: Any, fields: _Fields) -> None:
        self._stream, self._fields = stream, fields

    def start(self, observation: Nest, where: Any) -> None:
        self._stream.start(self._fields.convert("observation", observation), where=where)

    def record(self, step: Step) -> None:
        convert = self._fields.convert
        self._stream.step(
            convert("action", step.action),
            convert("reward", step.reward),
            convert("observation", step.next_observation),
            convert("terminated", step.terminated),
            convert("truncated", step.truncated),
            extras=step.extras if "extras" in self._fields.declared else None,
            final_observation=step.final_observation,
        )


class _StepRecorder(Recorder):
    def __init__(self, stream: Any, fields: _Fields) -> None:
        self._stream, self._fields = stream, fields

    def record(self, step: Step) -> None:
        self._stream.append(self._fields.of(step), where=step.stepped)
        if step.episodes:
            self._stream.end_episode(where=step.ended)


class _ItemRecorder(Recorder):
    def __init__(self, handle: TableHandle, fields: _Fields, num_envs: int | None) -> None:
        self._handle, self._fields, self._num_envs = handle, fields, num_envs
        self._has_signature = handle._attached().config.signature is not None

    def record(self, step: Step) -> None:
        item = self._fields.of(step)
        if self._num_envs is None:
            self._handle.insert(item)
        elif step.stepped is None and self._has_signature:
            self._handle.extend(item)
        elif step.size:
            rows = np.arange(step.size) if step.stepped is None else np.flatnonzero(step.stepped)
            self._handle.extend(self._select(item, rows))

    def _select(self, batch: Nest, rows: Any) -> Nest:
        """Returns these environments' items, in the form that the table's `extend` takes."""
        schema = self._handle._attached().schema
        if schema is None:
            anything = Spec((), object)
            schema = Schema(nests.transform(batch, lambda path, leaf: anything))
        columns = []
        for leaf, name in zip(schema.flatten(batch), schema.names, strict=True):
            if isinstance(leaf, np.ndarray) and leaf.shape[:1] == (self._num_envs,):
                columns.append(leaf[rows])
            else:
                values, _ = split_rows(leaf, (self._num_envs,), name)
                columns.append([values[row] for row in rows])
        if self._has_signature:
            return schema.unflatten(columns)
        return [schema.unflatten(list(leaves)) for leaves in zip(*columns, strict=True)]


class _Fields:
    """Gives a step the form that the table's signature declares, or that a transform makes."""

    def __init__(self, handle: TableHandle, env: Any, transform: Transform) -> None:
        self._env, self._transform = env, transform
        schema = None if transform else handle._attached().schema
        self.declared: dict[str, Nest] = schema.signature if schema else {}
        self._names = tuple(self.declared or FIELDS)
        num_envs = count_of(env)
        self._lead = () if num_envs is None else (num_envs,)
        # The fields that hold a batch of a space. A transform gets them as Gymnasium made them.
        self._spaces = {}
        if num_envs is not None and transform is None:
            self._spaces["observation"] = env.single_observation_space
            self._spaces["next_observation"] = env.single_observation_space
            self._spaces["action"] = env.single_action_space
        # The fields that are one number for each environment, unless they have one for each agent.
        self._scalars = {
            name
            for name in ("reward", "terminated", "truncated")
            if not getattr(self.declared.get(name), "shape", ())
        }
        self._converted = {*self._spaces, *self._scalars}.intersection(self._names)

    def of(self, step: Step) -> Nest:
        """Returns what to store for this step."""
        if step.final_observation is not None and "next_observation" in self._names:
            step = step._replace(next_observation=self._with_final_observations(step))
        fields = {name: getattr(step, name) for name in self._names}
        for name in self._converted:
            fields[name] = self.convert(name, fields[name])
        if step.extras is None:
            fields.pop("extras", None)
        return self._transform(fields) if self._transform else fields

    def convert(self, name: str, value: Any) -> Any:
        """Returns one field of a step in the structure and shape that are declared for it."""
        if not isinstance(value, np.ndarray):
            space = self._spaces.get(name)
            return value if space is None else as_columns(space, value, self.declared.get(name))
        if name in self._scalars and value.shape != self._lead:
            return _without_unit_axes(value, self._lead)
        return value

    def _with_final_observations(self, step: Step) -> Nest:
        finals = {row: step.final_observation[row] for row in np.flatnonzero(step.ended).tolist()}
        return with_values(self._env.single_observation_space, step.next_observation, finals)


def _without_unit_axes(array: Any, lead: tuple[int, ...]) -> Any:
    """Takes a reward or a flag of shape (1,), as many environments give it, for a number."""
    if array.size != math.prod(lead):
        return array
    return array.reshape(lead) if lead else array.item()
