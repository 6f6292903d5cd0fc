"""The names that Reverb programs use in annotations."""

from shmreplay.selectors import Fifo, Lifo, Prioritized, Uniform
from shmreplay.selectors import Selector as SelectorType
from shmreplay.storage.nests import Nest as SpecNest
from shmreplay.table_info import TableInfo

__all__ = ["Fifo", "Lifo", "Prioritized", "SelectorType", "SpecNest", "TableInfo", "Uniform"]
