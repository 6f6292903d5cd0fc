"""How thorough a run is, and which peers take part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.results import Row
from benchmarks.timing import Turn, interleave
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Settings:
    peers: tuple[str, ...]
    quick: bool
    """Small tables and few rounds: shows that the benchmarks run, not how fast anything is."""

    def scaled(self, workload: Workload) -> Workload:
        return workload.resized(max(1000, workload.capacity // 50)) if self.quick else workload

    def rounds(self, wanted: int = 15) -> int:
        return 1 if self.quick else wanted

    def times(self, name: str, turns: Mapping[str, Turn], rounds: int = 15) -> Row:
        return Row.of_times(name, interleave(turns, self.rounds(rounds), self.rounds(3)))
