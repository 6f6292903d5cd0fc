"""What the rows of a `Transitions` table hold.

A row holds an observation, with the action and the extras of the step that led to it. An episode's
first row has no such step, and what it holds beside its observation means nothing. An item's run
has its observation at the place `anchor`, and its action in the row after that.

**Rewards.** An item's run keeps the sum of its rewards. A row has the leaf "reward" too if the
signature declares it, if `mutable` names it, or with `keep_rewards` or `future`. It is float32, and
belongs to the same step as the row's action. Samples then read it from the rows, and the run's is
0. The exception is a single number summed over several steps: that cannot change, so the run still
has the sum.

**Terminal steps.** A run's `bootstrap_discount` is 0.0 if the last step of its transition
terminated, and -0.0 if it is zero for another reason. `has_terminated` tells them apart.

**With `stack_axis`,** a row holds one frame of each stacked leaf, and an observation is the
`frame_stack` rows that end with its own. One that does not continue the stack brings its older
frames in rows before its own, and so does an episode's first, less what padding supplies. All the
rows of one observation have the same other leaves, until an update changes the first of them: the
row after the earlier observation's, from which samples read the action. The uint32 leaf
"step_number" tells the rows apart. It rises by one, modulo 2**32, at each observation's own row.
"""

from __future__ import annotations

import math

import numpy as np

from shmreplay.data.fields import dotted, select_leaves
from shmreplay.data.nests import Nest
from shmreplay.data.row_format import RowFormat
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec, is_fixed
from shmreplay.data.values import Array
from shmreplay.engine.config import LeafOptions
from shmreplay.engine.items_config import ItemsConfig

STEP_NUMBER = "step_number"

_OBSERVATION = ("observation",)
_SINGLE_REWARD = Spec((), "float32")


def has_terminated(bootstrap_discounts: Array) -> Array:
    """Tells, from the discounts that runs keep, which transitions end with a terminal step."""
    terminal: Array = (bootstrap_discounts == 0) & ~np.signbit(bootstrap_discounts)
    return terminal


class TransitionLayout:
    """Works out the rows of a table from its signature. Raises ValueError for what cannot work.

    A leaf has the same number in `written` and in `row`.
    """

    def __init__(self, signature: Schema, items: ItemsConfig, options: LeafOptions) -> None:
        self.items = items
        step = _checked_step(signature)
        self.reward: Spec = step.get("reward", _SINGLE_REWARD)
        """Of one step."""
        is_mutable = "reward" in (options.mutable or ())
        if is_mutable or items.keep_rewards or items.future is not None:
            step["reward"] = self.reward
        schema = Schema(step) if len(step) > len(signature.numbers) else signature
        self.reward_leaf: int | None = schema.numbers.get("reward")
        is_summed = items.length > 1 and self.reward.shape == ()
        self.runs_have_rewards = self.reward_leaf is None or is_summed
        """Whether samples take the reward from the item's run, and not from its rows."""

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

        _check_options(schema, items, options)
        self.row = RowFormat(self._with_frames(schema), options)
        self.written = self.row if items.stack_axis is None else RowFormat(schema)
        """A step as a stream takes it: with whole stacks, and with the reward if rows have it."""
        self.number_leaf: int | None = self.row.schema.numbers.get(STEP_NUMBER)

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
        # Its name sorts last, so the other leaves keep their numbers.
        return Schema(schema.unflatten(specs) | {STEP_NUMBER: Spec((), "uint32")})

    def sampled_spec(self, leaf: int) -> Spec:
        """Returns what a leaf of a step is in a sampled item."""
        spec = self.written.schema.specs[leaf]
        if leaf in self.stack_axes or leaf not in self.stacked:
            return spec
        return Spec((self.items.frame_stack, *spec.shape), spec.dtype)

    def stretches(self, leaf: int) -> int:
        """Counts the separate stretches of memory that one frame takes in a stack of this leaf."""
        sizes = self.written.schema.specs[leaf].shape[: self.stack_axes.get(leaf, 0)]
        return max(1, math.prod(size or 0 for size in sizes))

    def join_frames(self, leaf: int, frames: Array) -> Array:
        """Makes a batch of stacks as they were written, of [batch, frame_stack, ...] frames."""
        side_by_side = np.moveaxis(frames, 1, 1 + self.stack_axes[leaf])
        sizes = [size or 0 for size in self.written.schema.specs[leaf].shape]
        return np.ascontiguousarray(side_by_side).reshape(len(frames), *sizes)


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


def _check_options(schema: Schema, items: ItemsConfig, options: LeafOptions) -> None:
    # Against the step as it is written, so that no field can name the step's number.
    if isinstance(options.compress, list):
        select_leaves(schema, options.compress, "compress")
    if options.version is not None:
        select_leaves(schema, [options.version], "version")
    for leaf in select_leaves(schema, options.mutable or [], "mutable"):
        path = schema.paths[leaf]
        if path[0] not in ("extras", "reward"):
            raise ValueError(
                "in a Transitions table only parts of 'extras', and 'reward', can be mutable, not "
                f"{dotted(path)!r}; keep a value that changes in 'extras'"
            )
        if path[0] == "reward" and items.length > 1:
            raise ValueError(
                f"'reward' can be mutable only with n_step=1, since with n_step={items.length} an "
                "item's reward is a sum; keep the reward that changes in 'extras'"
            )
