"""Every public way of writing and reading, beside the nearest fast thing written by hand.

It prints every case, the worst first. The manual gets one row for each way in or out.
"""

from __future__ import annotations

import contextlib
import importlib.util
import statistics
from collections.abc import Iterator

from benchmarks.harness.results import OURS, Check, Row, factor, number
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import repeated
from benchmarks.sections.doors import fixed, steps, varying
from benchmarks.sections.doors.cases import BY_HAND, Case

TURN_SECONDS, ROUNDS = 0.004, 9


def rows(settings: Settings) -> Iterator[Row]:
    if not importlib.util.find_spec("torch"):
        return
    found = sorted(measure(settings), key=lambda pair: pair[1].ratio(pair[0].beside) / pair[0].lead)
    doors: dict[str, list[Row]] = {}
    for case, row in found:
        ours, theirs = (number(figure.median) for figure in row.figures.values())
        print(f"{factor(row.ratio(case.beside)):>6} {ours:>8} µs, beside {theirs:>8}: {row.name}")
        if case.beside == BY_HAND:
            doors.setdefault(case.door, []).append(row)
    for door, own in doors.items():
        yield _summary(door, own)
    for case, row in found:
        if case.beside != BY_HAND:
            yield row.with_ratio(OURS, case.beside)


def measure(settings: Settings) -> Iterator[tuple[Case, Row]]:
    for group in (*fixed.GROUPS, *steps.GROUPS, *varying.GROUPS):
        with contextlib.ExitStack() as stack:
            for case in group(stack, settings):
                if settings.wants(case.name):
                    yield case, _timed(settings, case)


def _timed(settings: Settings, case: Case) -> Row:
    turns = [repeated(call, TURN_SECONDS) for call in case.make_calls()]
    sides = dict(zip((OURS, case.beside), turns, strict=True))
    row = settings.times("beside the plain call", case.name, sides, ROUNDS)
    check = Check(f"{case.name}: its time over ours", row.ratio(case.beside), case.lead)
    if case.lead != 1 or not check.met:
        row.checks.append(check)
    return row


def _summary(door: str, cases: list[Row]) -> Row:
    ratios = [row.ratio(BY_HAND) for row in cases]
    worst = cases[ratios.index(min(ratios))]
    notes = {
        "Cases": str(len(cases)),
        "Mean speed-up": factor(statistics.geometric_mean(ratios)),
        "Best": factor(max(ratios)),
        "Worst": factor(min(ratios)),
        "The worst case": worst.name.removeprefix(f"{door}: "),
    }
    return Row("doors", door, "Call", {}, notes, [check for row in cases for check in row.checks])
