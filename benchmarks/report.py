"""The results of a run as JSON, as Markdown tables and as a chart."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import psutil

from benchmarks.results import COPY_LOOP, OURS, PEERS, Row, number
from benchmarks.timing import Figure

Sections = dict[str, list[Row]]

COLOURS = dict(
    zip(
        (OURS, *PEERS, COPY_LOOP),
        ("#d1495b", "#00798c", "#edae49", "#30638e", "#bbbbbb"),
        strict=True,
    )
)


def machine() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {found.name.lower(): found.version for found in importlib.metadata.distributions()}
    packages = ("shmreplay", "numpy", "cpprb", "torch", "torchrl", "ray")
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "kernel": platform.release(),
        "python": platform.python_version(),
    } | {name: installed[name] for name in packages if name in installed}


def _with_spread(figure: Figure) -> str:
    spread = (
        f" ({number(figure.low)} to {number(figure.high)})" if figure.low != figure.high else ""
    )
    return number(figure.median) + spread


def line(row: Row) -> str:
    figures = "; ".join(f"{side} {_with_spread(figure)}" for side, figure in row.figures.items())
    return f"| {row.name} | {row.unit} | {figures} | {'; '.join(map(str, row.checks))} |"


def write(sections: Sections, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    hardware = machine()
    rows = {name: [dataclasses.asdict(row) for row in found] for name, found in sections.items()}
    (folder / "results.json").write_text(json.dumps({"machine": hardware} | rows, indent=1) + "\n")
    lines = [", ".join(f"{key} {value}" for key, value in hardware.items())]
    for name, found in sections.items():
        lines += [
            "",
            f"## {name}",
            "",
            "| Case | Unit | Median (quartiles) | Ratios |",
            "|---|---|---|---|",
        ]
        lines += map(line, found)
    (folder / "results.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    if sections.get("operations"):
        chart(sections["operations"], hardware, folder / "chart.png")


def chart(rows: list[Row], hardware: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure as Drawing

    rows = [row for row in rows if any(peer in row.figures for peer in PEERS)]
    if not rows:
        return
    drawing = Drawing(figsize=(10, 1.35 * -(-len(rows) // 2) + 0.8), layout="constrained")
    for place, row in enumerate(rows):
        axes = drawing.add_subplot(-(-len(rows) // 2), 2, place + 1)
        sides = [side for side in COLOURS if side in row.figures]
        figures = [row.figures[side] for side in sides]
        medians = [figure.median for figure in figures]
        spread = [[f.median - f.low for f in figures], [f.high - f.median for f in figures]]
        bars = axes.barh(sides, medians, xerr=spread, color=[COLOURS[side] for side in sides])
        axes.bar_label(bars, [number(median) for median in medians], padding=3, fontsize=9)
        axes.set(xscale="log", xlim=(min(medians) / 3, max(medians) * 3), xticks=[])
        axes.set_title(row.name, fontsize=10, loc="left")
        axes.minorticks_off()
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    title = "Microseconds a call, on a log scale; shorter is faster. {cores} cores of {processor}"
    drawing.suptitle(title.format(**hardware), fontsize=11)
    drawing.savefig(path, dpi=110)
