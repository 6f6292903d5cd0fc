"""What the rows of a `Transitions` table hold.

A row holds an observation, with the action, the reward and the extras of the step that led to it.
An episode's first row has no such step, and what it holds beside its observation means nothing. An
item is the row of its observation, so its action is in the row that this links to.

**With `stack_axis`,** a row holds one frame of each stacked leaf, and an observation is its own row
and the frames before it. One that does not continue the stack brings its older frames in extra
rows, and so does an episode's first, less what padding supplies. The links from step to step pass
over those rows.
"""

from __future__ import annotations

import math

import numpy as np

from shmreplay.data.fields import dotted, select_leaves
from shmreplay.data.leaf_roles import codecs_by_field
from shmreplay.data.nests import Nest
from shmreplay.data.plans import Read, Selection
from shmreplay.data.row_format import RowFormat
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, is_fixed
from shmreplay.engine.config import LeafOptions
from shmreplay.engine.items_config import ItemsConfig

_OBSERVATION = ("observation",)
_SINGLE_REWARD = Spec((), "float32")


class TransitionLayout:
    """Works out the rows of a table from its signature. Raises ValueError for what cannot work.

    A leaf has the same number in `written` and in `row`.
    """

    def __init__(self, signature: Schema, items: ItemsConfig, options: LeafOptions) -> None:
        self.items = items
        step = _checked_step(signature)
        self.reward: Spec = step.get("reward", _SINGLE_REWARD)
        """Of one step."""
        codecs = codecs_by_field(options.compress)
        if "" in codecs:  # naming its parts spares an undeclared reward
            whole = dict.fromkeys(step, codecs.pop(""))
            options = options._replace(compress=whole | codecs)
        schema = signature if "reward" in step else Schema(step | {"reward": self.reward})
        self.leaves = {path: leaf for leaf, path in enumerate(schema.paths)}
        self.reward_leaf = self.leaves["reward",]

        paths = enumerate(schema.paths)
        self.observed = tuple(leaf for leaf, path in paths if path[0] == "observation")
        stacked = self._select(schema, "stacked", items.stacked) if items.frame_stack else ()
        self.stacked = frozenset(stacked)
        self.future = () if items.future is None else self._select(schema, "future", items.future)
        self.stack_axes = {
            leaf: _checked_axis(schema, leaf, items)
            for leaf in stacked
            if items.stack_axis is not None
        }
        """For each leaf that is written as a stack, the axis that holds its frames."""

        _check_mutable(schema, options)
        self.row = RowFormat(self._with_frames(schema), options)
        self.written = self.row if items.stack_axis is None else RowFormat(schema)
        """A step as a stream takes it: with whole stacks."""
        for leaf, frames in self.row.roles.frames.items():
            if leaf in self.stack_axes:
                frames = frames.stacked(items.frame_stack or 1, self.stack_axes[leaf])
            self.written.schema.frames[leaf] = frames

    def _select(
        self, schema: Schema, argument: str, fields: list[str] | list[str | int] | None
    ) -> tuple[int, ...]:
        if fields is None:
            return self.observed
        return tuple(select_leaves(schema, fields, argument, _OBSERVATION))

    def _with_frames(self, schema: Schema) -> Schema:
        """Returns the schema of a row, given that of a step as it is written."""
        if self.items.stack_axis is None:
            return schema
        specs = list(schema.specs)
        for leaf, axis in self.stack_axes.items():
            shape = list(specs[leaf].shape)
            shape[axis] = (shape[axis] or 0) // (self.items.frame_stack or 1)
            specs[leaf] = Spec(shape, specs[leaf].dtype)
        return Schema(schema.unflatten(specs))

    def sampled_spec(self, leaf: int) -> Spec:
        """Returns what a leaf of a step is in a sampled item."""
        spec = self.written.schema.specs[leaf]
        if leaf in self.stack_axes or leaf not in self.stacked:
            return spec
        return Spec((self.items.frame_stack, *spec.shape), spec.dtype)

    def read_observed(self, leaf: int, steps: Selection) -> Read:
        """Reads a leaf of the observations at those steps: as a stack, if it is stacked."""
        if leaf not in self.stacked:
            return Read(steps, leaf)
        return Read(
            steps._replace(frames=self.items.frame_stack or 1), leaf, strips=self.strips(leaf)
        )

    def strips(self, leaf: int) -> int:
        """Counts the separate strips of memory that one frame takes in a stack of this leaf."""
        sizes = self.written.schema.specs[leaf].shape[: self.stack_axes.get(leaf, 0)]
        return max(1, math.prod(size or 0 for size in sizes))


def _checked_step(signature: Schema) -> dict[str, Nest]:
    step = signature.signature
    required = {"observation", "action"}
    if not isinstance(step, dict) or set(step) - {"extras", "reward"} != required:
        raise ValueError(
            "the signature of a Transitions table is a dict of 'observation', 'action' and, "
            "optionally, 'extras' and 'reward'"
        )
    reward = step.get("reward", _SINGLE_REWARD)
    if not isinstance(reward, Spec) or not is_fixed(reward) or reward.dtype != np.float32:
        raise ValueError(
            "'reward' must be one float32 leaf of fixed shape, such as Spec((3,), 'float32'), not "
            f"{reward}; leave it out for single numbers, and put other values in 'extras'"
        )
    return step


def _checked_axis(schema: Schema, leaf: int, items: ItemsConfig) -> int:
    """Returns the stack's axis in this leaf, counted from the first."""
    assert items.stack_axis is not None and items.frame_stack
    name, spec = schema.names[leaf], schema.specs[leaf]
    remedy = "name the parts of the observation that are stacks with stacked=[...]"
    if not is_fixed(spec):
        raise ValueError(f"stack_axis takes numbers of fixed size, and {name} is {spec}; {remedy}")
    if not -len(spec.shape) <= items.stack_axis < len(spec.shape):
        raise ValueError(
            f"{name} has shape {spec.shape}, and so no axis {items.stack_axis}; correct "
            f"stack_axis, or {remedy}"
        )
    if (spec.shape[items.stack_axis] or 0) % items.frame_stack:
        raise ValueError(
            f"{name} has shape {spec.shape}, whose axis {items.stack_axis} cannot hold "
            f"{items.frame_stack} frames of one size; declare the stacked shape, or {remedy}"
        )
    return items.stack_axis % len(spec.shape)


def _check_mutable(schema: Schema, options: LeafOptions) -> None:
    for leaf in select_leaves(schema, options.mutable or [], "mutable"):
        path = schema.paths[leaf]
        if path[0] not in ("extras", "reward"):
            raise ValueError(
                "in a Transitions table only parts of 'extras', and 'reward', can be mutable, not "
                f"{dotted(path)!r}; keep a value that changes in 'extras'"
            )
