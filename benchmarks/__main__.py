"""Runs the benchmarks, and writes their results as JSON, tables and a chart."""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks import growth, load, operations, report, torchrl_cells, waiting
from benchmarks.results import PEERS
from benchmarks.settings import Settings

# Those that fork come first, while no peer has started a thread.
SECTIONS = {
    "waiting": waiting.rows,
    "load": load.rows,
    "operations": operations.rows,
    "growth": growth.rows,
    "torchrl": torchrl_cells.rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--quick", action="store_true", help="only show that everything runs")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    arguments = parser.parse_args()
    settings = Settings(tuple(arguments.peers), arguments.quick)
    sections: report.Sections = {}
    for name in arguments.only:
        print(f"\n## {name}", flush=True)
        for row in SECTIONS[name](settings):
            sections.setdefault(name, []).append(row)
            print(report.line(row), flush=True)
        report.write(sections, arguments.output)
    checks = [check for rows in sections.values() for row in rows for check in row.checks]
    print(f"\n{sum(not check.met for check in checks)} targets missed; see {arguments.output}")


if __name__ == "__main__":
    main()
