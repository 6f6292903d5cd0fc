"""Runs the benchmarks, and writes their results as JSON, Markdown tables and a chart."""

from __future__ import annotations

import argparse
import importlib
import os
import time
from pathlib import Path

from benchmarks.harness import report
from benchmarks.harness.results import PEERS, Row
from benchmarks.harness.settings import Settings

# Each section's module, in the order in which they run. Those that fork come first, while no peer
# has started a thread.
SECTIONS = {
    "waiting": "waiting",
    "cores": "cores",
    "locks": "locks",
    "stalls": "stalls",
    "recovery": "recovery",
    "load": "load",
    "private": "private",
    "buffer": "buffer",
    "samplers": "samplers",
    "removers": "removers",
    "doors": "doors",
    "memory": "memory",
    "large": "large",
    "sequences": "sequences",
    "views": "views",
    "recorded": "recorded",
    "claims": "claims",
    "pixels": "pixels",
    "reads": "reads",
    "decoding": "decoding",
    "camera": "camera",
    "growth": "growth",
    "torchrl": "torchrl_cells",
    "checkpoints": "checkpoints",
    "incremental": "incremental",
    "sb3": "sb3",
    "dreamer": "dreamer",
    "lerobot": "lerobot",
    "reverb": "reverb_api",
    "ray": "ray_cluster",
    "million": "million",
}
# "million" takes minutes, so it runs only when --only names it.
USUAL_SECTIONS = [section for section in SECTIONS if section != "million"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, default=USUAL_SECTIONS, help="only these sections")
    add("--match", nargs="+", default=[], metavar="TEXT", help="only rows with one in their name")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="compare with only these peers")
    add("--without", nargs="+", choices=PEERS, default=[], help="leave these peers out")
    add("--quick", action="store_true", help="only show that everything runs")
    add("--output", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    add("--publish", action="store_true", help="put the tables into the manual")
    arguments = parser.parse_args()
    if arguments.publish and (arguments.quick or arguments.match):
        parser.error("--publish needs whole tables at their full size: drop --quick and --match")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # Keeps Ray on the loopback address. Ray reads these as it is imported, and TorchRL imports it.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    peers = tuple(peer for peer in arguments.peers if peer not in arguments.without)
    settings = Settings(peers, arguments.quick, tuple(arguments.match))
    rows: list[Row] = []
    for section, module in SECTIONS.items():
        if section not in arguments.only:
            continue
        print(f"\n## {section}", flush=True)
        began = time.monotonic()
        for row in importlib.import_module(f"benchmarks.sections.{module}").rows(settings):
            rows.append(row)
            print(report.line(row), flush=True)
        print(f"({time.monotonic() - began:.0f} s)", flush=True)
        report.write(rows, arguments.output)
    if not rows:
        raise SystemExit("No row was measured. Widen --only, --match or --peers.")
    report.chart(rows, arguments.output)
    if arguments.publish:
        report.publish(rows)
    missed = sum(not check.met for row in rows for check in row.checks)
    print(f"\n{missed} targets missed; see {arguments.output}")


if __name__ == "__main__":
    main()
