"""The results of a run: on the console, as JSON, as Markdown tables and as a chart."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness.results import COPY_LOOP, FASTEST_PEER, OURS, PEERS, SPEED_UP, Row, number
from benchmarks.harness.timing import Figure

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = (
    "shmreplay",
    "numpy",
    "numba",
    "rlox",
    "stable_baselines3",
    "sb3_extra_buffers",
    "cpprb",
    "torch",
    "torchrl",
    "ray",
)
SIDES = (OURS, *PEERS, COPY_LOOP)
MAIN_TABLE = "small items"
# The rows of the main table that the README shows, and what it calls them.
HEADLINE = {
    "insert one, vector": "Insert one item",
    "extend by 1,024, vector": "Insert 1,024 items",
    "a step of 1,024 environments, vector": "Add a step of 1,024 environments",
    "uniform sample, vector": "Sample 256 uniformly",
    "prioritized sample and update, vector": "Sample 256 by priority, and update them",
    "8 windows of 32 steps, vector": "Sample 8 windows of 32 steps",
}
# A table's place in a page, and its old lines. With "; rows: A | B", the page shows only the rows
# that have A or B in their names.
PLACE = re.compile(r"(?P<mark><!-- table: (?P<name>.+?)(; rows: (?P<rows>.+?))? -->\n)(\|.*\n)*")


def machine() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {found.name.lower(): found.version for found in importlib.metadata.distributions()}
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "kernel": platform.release(),
        "python": platform.python_version(),
    } | {name: installed[name] for name in PACKAGES if name in installed}


def _with_quartiles(figure: Figure, unit: str = "") -> str:
    median = f"{number(figure.median)} {unit}".rstrip()
    if figure.low == figure.high:
        return median
    return f"{median} ({number(figure.low)}\N{EN DASH}{number(figure.high)})"


def line(row: Row) -> str:
    """Formats a row for the console, with its targets."""
    parts = [f"{side} {_with_quartiles(figure, row.unit)}" for side, figure in row.figures.items()]
    parts += [f"{column}: {text}" for column, text in row.notes.items()]
    return "\n    ".join([row.name, "; ".join(parts), *map(str, row.checks)])


def _table_line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |\n"


def markdown_table(rows: list[Row]) -> str:
    """Formats rows for the manual, with no targets. Only the first figure has its quartiles."""
    sides = list(dict.fromkeys(side for row in rows for side in row.figures))
    if OURS in sides:  # otherwise the section has put its own subject first
        sides.sort(key=lambda side: SIDES.index(side) if side in SIDES else len(SIDES))
    notes = list(dict.fromkeys(column for row in rows for column in row.notes))
    one_unit = len({row.unit for row in rows}) == 1
    text = _table_line([rows[0].unit if one_unit else "What", *sides, *notes])
    text += "|---" * (1 + len(sides) + len(notes)) + "|\n"
    for row in rows:
        cells = dict(row.notes)
        for side, figure in row.figures.items():
            shown = figure if side == sides[0] else Figure.of([figure.median])
            cells[side] = _with_quartiles(shown, "" if one_unit else row.unit)
        text += _table_line([row.name, *(cells.get(column, "") for column in sides + notes)])
    return text


def _headline_table(rows: list[Row]) -> str:
    text = _table_line(["µs a call", OURS, FASTEST_PEER, SPEED_UP]) + "|---" * 4 + "|\n"
    by_name = {row.name: row for row in rows}
    for name, title in HEADLINE.items():
        row = by_name[name]
        peer = row.notes[FASTEST_PEER]
        ours, theirs = (number(row.figures[side].median) for side in (OURS, peer))
        text += _table_line([title, ours, f"{theirs} ({peer})", row.notes[SPEED_UP]])
    return text


def _machine_table() -> str:
    facts = machine()
    hardware = "{cores} cores of {processor}, {memory_gib} GiB".format(**facts)
    hardware += f", Linux {facts['kernel'].partition('-')[0]}"
    versions = ", ".join(f"{name} {facts[name]}" for name in ("python", *PACKAGES) if name in facts)
    return _table_line(["Machine", "Versions"]) + "|---|---|\n" + _table_line([hardware, versions])


def _by_table(rows: list[Row]) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = {}
    for row in rows:
        tables.setdefault(row.table, []).append(row)
    return tables


def _as_json(row: Row) -> dict[str, Any]:
    checks = [
        {"what": check.what, "value": check.value, "target": check.target, "met": check.met}
        for check in row.checks
    ]
    return dataclasses.asdict(row) | {"checks": checks}


def write(rows: list[Row], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    hardware = machine()
    results = {"machine": hardware, "rows": [_as_json(row) for row in rows]}
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    parts = [", ".join(f"{key} {value}" for key, value in hardware.items()) + "\n"]
    parts += [f"## {name}\n\n{markdown_table(found)}" for name, found in _by_table(rows).items()]
    (folder / "results.md").write_text("\n".join(parts), encoding="utf-8")


def _table_for(place: re.Match[str], tables: dict[str, list[Row]]) -> str:
    """Raises KeyError, with the name of a table or a row that the run did not measure."""
    if place["name"] == "headline":
        return _headline_table(tables[MAIN_TABLE])
    if place["name"] == "machine" and MAIN_TABLE in tables:
        return _machine_table()
    rows, texts = tables[place["name"]], (place["rows"] or "").split(" | ")
    for text in texts:
        if not any(text in row.name for row in rows):
            raise KeyError(text)
    return markdown_table([row for row in rows if any(text in row.name for text in texts)])


def publish(rows: list[Row], root: Path = ROOT) -> None:
    """Replaces the chart, and each table of the README and the manual that the run measured."""
    tables = _by_table(rows)

    def refreshed(place: re.Match[str]) -> str:
        try:
            return place["mark"] + _table_for(place, tables)
        except KeyError as missing:
            print(f"The table {place['name']!r} keeps its old figures: the run lacks {missing}")
            return place[0]

    for page in (root / "README.md", root / "docs" / "performance.md"):
        page.write_text(PLACE.sub(refreshed, page.read_text(encoding="utf-8")), encoding="utf-8")
    chart(rows, root / "docs")


def chart(rows: list[Row], folder: Path) -> None:
    """Draws performance.png, if the run compared small items with a peer."""
    rows = [row for row in rows if row.table == MAIN_TABLE and len(row.figures) > 1]
    if not rows:
        return
    from matplotlib.figure import Figure as Drawing

    lines = (len(rows) + 1) // 2
    drawing = Drawing(figsize=(10, 1.5 * lines + 0.6), layout="constrained")
    for place, row in enumerate(rows, 1):
        axes = drawing.add_subplot(lines, 2, place)
        sides = sorted(row.figures, key=row.ratio)
        figures = [row.figures[side] for side in sides]
        medians = [figure.median for figure in figures]
        below = [figure.median - figure.low for figure in figures]
        above = [figure.high - figure.median for figure in figures]
        colours = ["#d1495b" if side == OURS else "#8da9c4" for side in sides]
        bars = axes.barh(sides, medians, xerr=[below, above], color=colours)
        axes.bar_label(bars, [number(median) for median in medians], padding=3, fontsize=9)
        axes.set(xscale="log", xlim=(min(medians) / 3, max(medians) * 3), xticks=[])
        axes.set_title(row.name.replace("`", ""), fontsize=10, loc="left")
        axes.minorticks_off()
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    title = "Microseconds a call, on a log scale; shorter is faster. {cores} cores of {processor}"
    drawing.suptitle(title.format(**machine()), fontsize=11)
    drawing.savefig(folder / "performance.png", dpi=110)
