"""Which item a table samples next, and which it removes when it is full."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from shmreplay.common.arguments import real_number
from shmreplay.engine.config import SelectorConfig

__all__ = [
    "Fifo",
    "Lifo",
    "MaxHeap",
    "MinHeap",
    "Prioritized",
    "Selector",
    "Uniform",
    "WithoutReplacement",
]


@dataclass(frozen=True)
class Selector:
    """A choice, with no state of its own: one object can serve any number of tables."""

    _kind: ClassVar[str]

    def _config(self) -> SelectorConfig:
        return SelectorConfig(self._kind)


class Uniform(Selector):
    """Any item, each as likely as the others."""

    _kind = "uniform"


@dataclass(frozen=True)
class Prioritized(Selector):
    """An item in proportion to `priority ** priority_exponent`. Priority 0 has no weight."""

    _kind = "prioritized"
    priority_exponent: float

    def __post_init__(self) -> None:
        real_number("priority_exponent", self.priority_exponent)

    def _config(self) -> SelectorConfig:
        return SelectorConfig(self._kind, float(self.priority_exponent))


class Fifo(Selector):
    """The oldest item."""

    _kind = "fifo"


class Lifo(Selector):
    """The newest item."""

    _kind = "lifo"


class MinHeap(Selector):
    """The lowest priority. Of equals, the item least recently inserted or updated."""

    _kind = "min_heap"


class MaxHeap(Selector):
    """The highest priority. Of equals, the item least recently inserted or updated."""

    _kind = "max_heap"


class WithoutReplacement(Selector):
    """Every item once an epoch, in random order. The epoch belongs to the table."""

    _kind = "without_replacement"
