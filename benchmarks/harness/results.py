"""What a benchmark finds, and whether that meets its target."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from benchmarks.harness.timing import Figure

OURS = "shmreplay"
COPY_LOOP = "Copy loop"
RING = "NumPy"
SB3_EXTRA = "sb3-extra-buffers"
NUMBA = "Numba"
PEERS = (RING, NUMBA, "rlox", "SB3", SB3_EXTRA, "cpprb", "TorchRL", "Reverb")
FASTEST_PEER = "Fastest peer"
SPEED_UP = "Speed-up"


@dataclass(frozen=True)
class Check:
    """A value beside its target. Checks reach the console and the JSON, and never the manual."""

    what: str
    value: float
    at_least: float = -math.inf
    at_most: float = math.inf

    @property
    def met(self) -> bool:
        return self.at_least <= self.value <= self.at_most

    @property
    def target(self) -> str:
        return f"≥ {self.at_least:g}" if self.at_most == math.inf else f"≤ {self.at_most:g}"

    def __str__(self) -> str:
        verdict = "" if self.met else ", MISSED"
        return f"{self.what} {number(self.value)} (target {self.target}{verdict})"


@dataclass
class Row:
    """A line of one of the report's tables. `figures` and then `notes` are its cells, by column."""

    table: str
    name: str
    unit: str
    figures: dict[str, Figure]
    notes: dict[str, str] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)

    @classmethod
    def of_times(cls, table: str, name: str, seconds: dict[str, Figure]) -> Row:
        """Makes a row in microseconds.

        Of a side's set-ups, which are named "side: set-up", the fastest stands for it.
        """
        fastest: dict[str, Figure] = {}
        for label, figure in seconds.items():
            side = label.partition(": ")[0]
            scaled = Figure(figure.median * 1e6, figure.low * 1e6, figure.high * 1e6)
            if side not in fastest or scaled.median < fastest[side].median:
                fastest[side] = scaled
        return cls(table, name, "µs", fastest)

    def ratio(self, side: str, to: str = OURS) -> float:
        return self.figures[side].median / self.figures[to].median

    def against_fastest_peer(self, at_least: float | None = None) -> Row:
        """Names the peer that took the least time, and gives our speed-up over it."""
        peers = [side for side in self.figures if side in PEERS]
        if not peers:
            return self
        fastest = min(peers, key=self.ratio)
        self.notes[FASTEST_PEER] = fastest
        self.notes[SPEED_UP] = factor(self.ratio(fastest))
        return self if at_least is None else self.expect_lead(fastest, at_least)

    def expect_lead(self, side: str, at_least: float) -> Row:
        """Sets a target for a side's time over ours, if that side took part."""
        if side in self.figures:
            self.checks.append(Check(f"{side} / ours", self.ratio(side), at_least))
        return self

    def with_ratio(self, side: str, to: str, at_most: float | None = None) -> Row:
        """Adds a column with one figure over another."""
        ratio = self.ratio(side, to)
        self.notes["Ratio"] = factor(ratio)
        if at_most is not None:
            self.checks.append(Check(f"{side} / {to}", ratio, at_most=at_most))
        return self


def measured(table: str, name: str, unit: str, figure: Figure, at_most: float) -> Row:
    """Makes a row of a single figure that has a limit."""
    check = Check("median", figure.median, at_most=at_most)
    return Row(table, name, unit, {"Measured": figure}, checks=[check])


def number(value: float) -> str:
    if value >= 1e6:
        return f"{value / 1e6:.3g} M"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def factor(ratio: float) -> str:
    digits = f"{ratio:,.0f}" if ratio >= 9.95 else f"{ratio:#.2g}"
    return digits + "\N{MULTIPLICATION SIGN}"
