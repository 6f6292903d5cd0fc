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

from benchmarks.harness.results import COPY_LOOP, OURS, PEERS, Row, number
from benchmarks.harness.timing import Figure

MANUAL = Path(__file__).resolve().parents[2] / "docs"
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
CHARTED_TABLE = "small items"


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


def markdown_tables(rows: list[Row]) -> dict[str, str]:
    """Gives each table's text, by the comment that marks its place in the manual."""
    tables: dict[str, list[Row]] = {}
    for row in rows:
        tables.setdefault(row.table, []).append(row)
    return {f"<!-- table: {name} -->\n": markdown_table(found) for name, found in tables.items()}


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
    parts += [mark + table for mark, table in markdown_tables(rows).items()]
    (folder / "results.md").write_text("\n".join(parts), encoding="utf-8")


def publish(rows: list[Row], manual: Path = MANUAL) -> None:
    """Replaces the manual's chart, and each of its tables that the run measured."""
    for mark, table in markdown_tables(rows).items():
        if not any(_replace_table(page, mark, table) for page in manual.glob("*.md")):
            print(f"No page of the manual has the line {mark.strip()}, so that table is left out")
    chart(rows, manual)


def _replace_table(page: Path, mark: str, table: str) -> bool:
    text = page.read_text(encoding="utf-8")
    old = re.search(re.escape(mark) + r"(\|.*\n)*", text)
    if old is None:
        return False
    page.write_text(text[: old.start()] + mark + table + text[old.end() :], encoding="utf-8")
    return True


def chart(rows: list[Row], folder: Path) -> None:
    """Draws performance.png, if the run compared small items with a peer."""
    rows = [row for row in rows if row.table == CHARTED_TABLE and len(row.figures) > 1]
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
