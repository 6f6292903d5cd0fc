"""What the Python layers know of each selector. They ask for a trait, and never test a kind."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple


class SelectorTraits(NamedTuple):
    """How a selector chooses. No trait has a default, so a new selector has to state each."""

    draws: Literal["independently", "in_epochs", "in_order"]
    """Whether it chooses by chance, and whether one draw then bears on the next.

    Only a choice by chance has a `probability` that importance weights can use.
    """
    follows: Literal["nothing", "priority", "age"]
    """What makes it prefer one item to another."""
    first: Literal["lowest", "highest"] | None
    """For a choice in order: which priority, or which age, comes first."""


TRAITS = {
    "uniform": SelectorTraits("independently", "nothing", None),
    "prioritized": SelectorTraits("independently", "priority", None),
    "recent": SelectorTraits("independently", "age", None),
    "fifo": SelectorTraits("in_order", "age", "highest"),
    "lifo": SelectorTraits("in_order", "age", "lowest"),
    "min_heap": SelectorTraits("in_order", "priority", "lowest"),
    "max_heap": SelectorTraits("in_order", "priority", "highest"),
    "without_replacement": SelectorTraits("in_epochs", "nothing", None),
}


class SelectorConfig(NamedTuple):
    """A selector's kind and arguments. Pickles and checkpoints hold these fields."""

    kind: str
    exponent: float = 0.0
    stratified: bool = False
    half_life: float = 0.0

    def to_json(self) -> dict[str, Any]:
        """Leaves out the later fields that are not in use, which older formats do not have."""
        always = ("kind", "exponent")
        return {name: value for name, value in self._asdict().items() if value or name in always}

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of its public class."""
        if self.weighs_priorities:
            stratified = {"stratified": True} if self.stratified else {}
            return {"priority_exponent": self.exponent, **stratified}
        return {"half_life": self.half_life} if self.has_weights else {}

    @property
    def traits(self) -> SelectorTraits:
        return TRAITS[self.kind]

    @property
    def has_weights(self) -> bool:
        """Whether it chooses by chance, and some items' chances are higher than others'."""
        return self.traits.follows != "nothing" and self.traits.draws != "in_order"

    @property
    def weighs_priorities(self) -> bool:
        """Whether an item's chance goes with its priority to the power of `exponent`."""
        return self.traits.follows == "priority" and self.has_weights

    @property
    def takes_oldest(self) -> bool:
        return self.traits == ("in_order", "age", "highest")


FIFO = SelectorConfig("fifo")
