"""The rules by which a `StructuredWriter` cuts items from steps."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from shmreplay import _core
from shmreplay.common.arguments import real_number, whole_number
from shmreplay.data import nests
from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec
from shmreplay.reverb.leaves import map_leaves, take_apart

Pattern: TypeAlias = Any
ReferenceStep: TypeAlias = Any
PatternTransform: TypeAlias = Callable[[ReferenceStep], Pattern]


@dataclass(frozen=True)
class PatternNode:
    """One leaf at some of the last steps: the step `stop` or, with a `start`, a window."""

    flat_source_index: int
    start: int | None
    stop: int | None
    step: int | None

    def offsets(self) -> range:
        """Returns the steps as negative indices. As in Reverb, bad bounds are found only now."""
        start = self.start
        stop = self.stop or 0
        step = 1 if self.step is None else self.step
        if start is None:
            if stop >= 0:
                raise ValueError(f"a pattern counts back from the newest step, -1; got [{stop}]")
            return range(stop, stop + 1)
        if not (start < stop <= 0 and step > 0):
            raise ValueError(
                "a window in a pattern needs start < stop <= 0 and a step above 0, as in [-3:] or "
                f"[-5:-1:2]; got [{start}:{'' if self.stop is None else stop}:{step}]"
            )
        return range(start, stop, step)


class _ReferenceLeaf:
    def __init__(self, number: int) -> None:
        self._number = number

    def __getitem__(self, index: int | slice) -> PatternNode:
        if hasattr(index, "__index__"):
            return PatternNode(self._number, None, operator.index(index), None)
        if not isinstance(index, slice):
            raise ValueError(f"a pattern selects steps by an integer or a slice, not by {index!r}")
        if index.start is None:
            raise ValueError("a window in a pattern needs a start, as in [-3:] or [-3:-1]")
        bounds = (index.start, index.stop, index.step)
        return PatternNode(self._number, *(n if n is None else operator.index(n) for n in bounds))

    __iter__ = None  # or Python would iterate for ever, by index


@dataclass(frozen=True)
class Comparison:
    """A condition. `source` names a counter, or numbers a leaf of the newest step."""

    source: str | int
    modulus: int | None
    compare: Callable[[Any, Any], Any]
    number: int

    def holds(self, value: int | None) -> bool:
        if value is None:
            return False
        return bool(self.compare(value % self.modulus if self.modulus else value, self.number))

    def _check(self) -> None:
        if self.modulus is not None and (self.modulus <= 0 or self.number < 0):
            raise ValueError(
                "a condition 'x % m == r' needs m above 0 and r at least 0; got "
                f"m={self.modulus} and r={self.number}"
            )

    def __bool__(self) -> bool:
        raise TypeError("list conditions one by one: 'a < x < b' and 'and' would drop one of them")


@dataclass(frozen=True, eq=False)
class _Quantity:
    """Compare it with an integer, perhaps after `% m`, to make a condition."""

    source: str | int
    modulus: int | None = None

    def __mod__(self, modulus: int) -> _Quantity:
        if self.modulus is not None:
            raise ValueError("a condition can have only one %")
        return replace(self, modulus=operator.index(modulus))

    def _against(self, compare: Callable[[Any, Any], Any], number: int) -> Any:
        return Comparison(self.source, self.modulus, compare, operator.index(number))

    def __eq__(self, number: Any) -> Any:
        return self._against(operator.eq, number)

    def __ne__(self, number: Any) -> Any:
        return self._against(operator.ne, number)

    def __lt__(self, number: int) -> Any:
        return self._against(operator.lt, number)

    def __le__(self, number: int) -> Any:
        return self._against(operator.le, number)

    def __gt__(self, number: int) -> Any:
        return self._against(operator.gt, number)

    def __ge__(self, number: int) -> Any:
        return self._against(operator.ge, number)


class Condition:
    """The quantities that a config's conditions can test.

    Compare one with an integer, perhaps after `% m`, to make a condition.

    Example:
        >>> from shmreplay import structured
        >>> conditions = [
        ...     structured.Condition.step_index() % 4 == 3,
        ...     structured.Condition.steps_since_applied() >= 2,
        ...     structured.Condition.data({"lives": 0})["lives"] > 0,
        ...     structured.Condition.is_end_episode(),
        ... ]
    """

    @staticmethod
    def step_index() -> _Quantity:
        """Stands for the newest step's place in its episode, from 0."""
        return _Quantity("step_index")

    @staticmethod
    def steps_since_applied() -> _Quantity:
        """Stands for the steps since the config last made an item, the newest included.

        The count runs on across episodes.
        """
        return _Quantity("steps_since_applied")

    @staticmethod
    def is_end_episode() -> Comparison:
        """Makes a condition that holds only inside `end_episode`."""
        return Comparison("is_end_episode", None, operator.eq, 1)

    @staticmethod
    def data(step_structure: Nest) -> Nest:
        """Returns a nest of quantities, one for each leaf of the newest step.

        A condition on a leaf that is not one integer or bool never holds.

        Args:
            step_structure: A nest like a step. Its values are unused.
        """
        return map_leaves(step_structure, _Quantity)


@dataclass(frozen=True)
class TdError:
    max_priority_weight: float
    flat_source_index: int


def constant_priority_fn(value: float) -> float:
    """Makes the `priority` of a config whose items all get the same one.

    Args:
        value: That priority.

    Example:
        >>> from shmreplay import structured
        >>> structured.constant_priority_fn(2)
        2.0
    """
    return real_number("a priority", value)


def td_error(
    max_priority_weight: float, step_structure: Nest, get_field_from_step_fn: Callable[[Any], Any]
) -> TdError:
    """Makes the `priority` of a config from the values x of one field in each item.

    The priority is `w * max|x| + (1 - w) * mean|x|`. The pattern must hold the field.

    Args:
        max_priority_weight: The weight w.
        step_structure: A nest like a step. Its values are unused.
        get_field_from_step_fn: Picks the field out of such a nest.

    Example:
        >>> from shmreplay import structured
        >>> priority = structured.td_error(0.9, {"obs": 0, "error": 0}, lambda step: step["error"])
    """
    leaf = get_field_from_step_fn(map_leaves(step_structure, int))
    if not isinstance(leaf, int):
        raise TypeError(f"get_field_from_step_fn must return one leaf of the step, not {leaf!r}")
    return TdError(real_number("max_priority_weight", max_priority_weight), leaf)


@dataclass(frozen=True)
class Config:
    """A rule by which items are cut from steps. `create_config` makes it.

    Example:
        >>> from shmreplay import structured
        >>> step = structured.create_reference_step({"obs": 0, "reward": 0})
        >>> structured.create_config(step["obs"][-1], "replay").table
        'replay'
    """

    flat: tuple[PatternNode, ...]
    pattern_structure: Nest
    table: str
    conditions: list[Comparison]
    priority: float | TdError

    def _check(self) -> None:
        if not self.flat:
            raise ValueError("a pattern needs at least one leaf")
        for node in self.flat:
            whole_number("the depth of a pattern", -node.offsets()[0], 1)
        for condition in self.conditions:
            condition._check()
        used = {node.flat_source_index for node in self.flat}
        if isinstance(self.priority, TdError) and self.priority.flat_source_index not in used:
            raise ValueError("td_error reads its field from the item, so the pattern must hold it")


def create_reference_step(step_structure: Nest) -> ReferenceStep:
    """Returns a nest like a step, whose leaves are indexed to build a pattern.

    An index counts back from the newest step: `[-1]` is that step, and `[-3:]` the last three.

    Args:
        step_structure: A nest like a step. Its values are unused.

    Example:
        >>> from shmreplay import structured
        >>> step = structured.create_reference_step({"obs": 0, "reward": 0})
        >>> pattern = {"frames": step["obs"][-4:], "reward": step["reward"][-1]}
    """
    return map_leaves(step_structure, _ReferenceLeaf)


def pattern_from_transform(step_structure: Nest, transform: PatternTransform) -> Pattern:
    """Returns the pattern that a function makes of a reference step.

    Args:
        step_structure: A nest like a step. Its values are unused.
        transform: Takes `create_reference_step(step_structure)`, and returns a pattern.

    Example:
        >>> from shmreplay import structured
        >>> pattern = structured.pattern_from_transform({"obs": 0}, lambda step: step["obs"][-4:])
    """
    return transform(create_reference_step(step_structure))


def create_config(
    pattern: Pattern,
    table: str,
    conditions: Sequence[Comparison] = (),
    priority: float | TdError | None = None,
) -> Config:
    """Makes a rule that writes a pattern at each step where it is whole and the conditions hold.

    Args:
        pattern: A nest of indexed leaves of a reference step.
        table: The name of the table to write to.
        conditions: Comparisons of `Condition`'s quantities, which must all hold.
        priority: From `constant_priority_fn` or `td_error`. By default, 1.

    Raises:
        TypeError: A leaf of the pattern is not indexed, or a condition is no comparison.

    Example:
        >>> from shmreplay import structured
        >>> step = structured.create_reference_step({"obs": 0, "reward": 0})
        >>> every_other = structured.Condition.step_index() % 2 == 1
        >>> config = structured.create_config(step["obs"][-2:], "replay", [every_other])
    """
    numbers, paths, nodes = take_apart(pattern)
    for path, node in zip(paths, nodes, strict=True):
        if not isinstance(node, PatternNode):
            raise TypeError(
                f"{nests.name_of(path)} of the pattern must be an indexed leaf of a reference "
                "step, such as step['x'][-1]"
            )
    conditions = list(conditions)
    if not all(isinstance(condition, Comparison) for condition in conditions):
        raise TypeError("each condition must be a comparison, such as Condition.step_index() >= 1")
    if not isinstance(priority, TdError):
        priority = constant_priority_fn(1.0 if priority is None else priority)
    return Config(tuple(nodes), numbers, table, conditions, priority)


def unpack_pattern(config: Config) -> Pattern:
    """Returns the pattern that a config was made from.

    Args:
        config: From `create_config`.

    Example:
        >>> from shmreplay import structured
        >>> step = structured.create_reference_step({"obs": 0, "reward": 0})
        >>> pattern = {"frames": step["obs"][-4:]}
        >>> structured.unpack_pattern(structured.create_config(pattern, "replay")) == pattern
        True
    """
    return _core.Structure(config.pattern_structure).unflatten(list(config.flat))


def checked_configs(configs: Sequence[Config]) -> list[Config]:
    configs = list(configs)
    if not configs:
        raise ValueError("at least one config is needed")
    for config in configs:
        if not isinstance(config, Config):
            raise TypeError(f"configs come from structured.create_config; got {config!r}")
        config._check()
    return configs


def require_alike(configs: Sequence[Config]) -> None:
    tables = {config.table for config in configs}
    if len(tables) > 1:
        raise ValueError(f"the configs must all be for one table, not for {sorted(tables)}")
    first, *others = (take_apart(config.pattern_structure) for config in configs)
    if any(other != first for other in others):
        raise ValueError("the configs' patterns must all have the same structure")


def infer_signature(configs: Sequence[Config], step_spec: Nest) -> Nest:
    """Works out the signature of the items that some configs make.

    Args:
        configs: Rules for one table, whose patterns have one structure.
        step_spec: A nest with the spec of each leaf of a step.

    Returns:
        A nest of `Spec`s. A length on which the configs differ is None.

    Raises:
        ValueError: The configs differ in anything but lengths.

    Example:
        >>> from shmreplay import structured
        >>> spec = {"obs": shmreplay.Spec((3,), "float32")}
        >>> last_four = structured.create_reference_step(spec)["obs"][-4:]
        >>> structured.infer_signature([structured.create_config(last_four, "replay")], spec)
        Spec((4, 3), 'float32')
    """
    configs = checked_configs(configs)
    require_alike(configs)
    _, _, declared = take_apart(step_spec)
    _, paths, _ = take_apart(configs[0].pattern_structure)
    specs = []
    for number, path in enumerate(paths):
        first, *others = (_spec_of(config.flat[number], declared) for config in configs)
        for other in others:
            if _without_length(other) != _without_length(first):
                raise ValueError(f"the configs give {nests.name_of(path)} both {first} and {other}")
        specs.append(first if all(other == first for other in others) else _without_length(first))
    return _core.Structure(configs[0].pattern_structure).unflatten(specs)


def _spec_of(node: PatternNode, declared: list[Any]) -> Spec:
    if node.flat_source_index >= len(declared):
        raise ValueError(f"step_spec has {len(declared)} leaves, fewer than the pattern's step")
    spec = Schema([declared[node.flat_source_index]]).specs[0]
    return spec if node.start is None else Spec((len(node.offsets()), *spec.shape), spec.dtype)


def _without_length(spec: Spec) -> Spec:
    return Spec((None, *spec.shape[1:]), spec.dtype) if spec.shape else spec
