"""Timing several sides of a comparison in turns, so that a change in the machine hits them all."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Turn = Callable[[], float]
"""Does one turn's work, and returns the figure that it measured."""


@dataclass(frozen=True)
class Figure:
    """The median of the turns, and their quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Figure:
        if len(values) == 1:
            return cls(values[0], values[0], values[0])
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        return cls(median, low, high)


def repeated(call: Callable[[], object], seconds: float = 0.03) -> Turn:
    """Makes a turn that repeats the call for about that long, and gives the seconds a call."""
    count = 1

    def turn() -> float:
        nonlocal count
        began = time.perf_counter()
        for _ in range(count):
            call()
        each = (time.perf_counter() - began) / count
        count = max(1, min(100 * count, round(seconds / each)))
        return each

    return turn


def interleave(sides: Mapping[str, Turn], rounds: int = 15, warm_up: int = 3) -> dict[str, Figure]:
    values: dict[str, list[float]] = {name: [] for name in sides}
    gc.collect()
    for _ in range(warm_up + rounds):
        for name, turn in sides.items():
            values[name].append(turn())
    return {name: Figure.of(turns[warm_up:]) for name, turns in values.items()}
