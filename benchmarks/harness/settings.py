"""Which rows a run measures, how thoroughly, and beside which peers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.harness.results import Row
from benchmarks.harness.timing import Turn, interleave
from benchmarks.workloads.items import Workload


@dataclass(frozen=True)
class Settings:
    peers: tuple[str, ...]
    quick: bool
    """Small tables and few rounds: shows that the benchmarks run, not how fast anything is."""
    match: tuple[str, ...] = ()

    def wants(self, *names: str) -> bool:
        """Whether any of these rows is to be measured. Ask before setting anything up for them."""
        if not self.match:
            return True
        return any(text.lower() in name.lower() for text in self.match for name in names)

    def scaled(self, workload: Workload) -> Workload:
        return workload.resized(max(2000, workload.capacity // 50)) if self.quick else workload

    def rounds(self, wanted: int) -> int:
        return 1 if self.quick else wanted

    def times(self, table: str, name: str, turns: Mapping[str, Turn], rounds: int = 11) -> Row:
        seconds = interleave(turns, self.rounds(rounds), warm_up=self.rounds(3))
        return Row.of_times(table, name, seconds)
