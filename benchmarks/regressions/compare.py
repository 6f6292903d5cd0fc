"""Prints the runs that scripts/compare-benchmarks left in the current folder, side by side."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.harness.results import number

NOTABLE_CHANGE = 0.05


def median_runs(side: str) -> dict[str, dict[str, Any]]:
    """For each benchmark, the statistics of its run of middle speed."""
    runs: dict[str, list[dict[str, Any]]] = {}
    for path in Path().glob(f"{side}-*.json"):
        for benchmark in json.loads(path.read_text())["benchmarks"]:
            runs.setdefault(benchmark["name"], []).append(benchmark["stats"])
    return {
        name: sorted(found, key=lambda stats: stats["ops"])[len(found) // 2]
        for name, found in runs.items()
    }


def main(revision: str) -> None:
    table = Table("Name", "Max", "Mean", "Ops", f"Ops at {revision}", "Change", box=None)
    for column in table.columns[1:]:
        column.justify = "right"
    before = median_runs("revision")
    for name, stats in median_runs("tree").items():
        change = stats["ops"] / before[name]["ops"] - 1
        mark, style = ("faster", "green") if change > 0 else ("SLOWER", "red")
        table.add_row(
            Text(name),
            *(f"{number(stats[field] * 1e6)} µs" for field in ("max", "mean")),
            number(stats["ops"]),
            number(before[name]["ops"]),
            Text(f"{mark} {change:+.1%}", style)
            if abs(change) > NOTABLE_CHANGE
            else f"{change:+.1%}",
        )
    Console(width=110).print(table)


if __name__ == "__main__":
    main(sys.argv[1])
