"""The names that Reverb programs use in annotations."""

from shmreplay.data.nests import Nest as SpecNest
from shmreplay.handle.info import TableInfo
from shmreplay.selectors import Fifo, Lifo, Prioritized, Uniform
from shmreplay.selectors import Selector as SelectorType

__all__ = ["Fifo", "Lifo", "Prioritized", "SelectorType", "SpecNest", "TableInfo", "Uniform"]
