"""What a benchmark finds, and whether that meets its target."""

from __future__ import annotations

from dataclasses import dataclass, field

from benchmarks.timing import Figure

OURS = "shmreplay"
COPY_LOOP = "copy loop"
PEERS = ("cpprb", "TorchRL", "Reverb")


@dataclass(frozen=True)
class Check:
    what: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least or -1) <= self.value <= (self.at_most or float("inf"))

    def __str__(self) -> str:
        target = ""
        if self.at_least or self.at_most:
            bound = f"≥ {self.at_least:g}" if self.at_least else f"≤ {self.at_most:g}"
            target = f" (target {bound}{'' if self.met else ', MISSED'})"
        return f"{self.what} {number(self.value)}{target}"


@dataclass
class Row:
    name: str
    unit: str
    figures: dict[str, Figure]
    checks: list[Check] = field(default_factory=list)

    @classmethod
    def of_times(cls, name: str, seconds: dict[str, Figure]) -> Row:
        """In microseconds. Of a side's set-ups, named "side: set-up", the fastest stands for it."""
        fastest: dict[str, Figure] = {}
        for label, figure in seconds.items():
            side = label.partition(": ")[0]
            scaled = Figure(figure.median * 1e6, figure.low * 1e6, figure.high * 1e6)
            if side not in fastest or scaled.median < fastest[side].median:
                fastest[side] = scaled
        return cls(name, "µs", fastest)

    def ratio(self, side: str, to: str = OURS) -> float:
        return self.figures[side].median / self.figures[to].median

    def faster_than(self, side: str, at_least: float | None = None) -> Row:
        if side in self.figures:
            self.checks.append(Check(f"{side} / ours", self.ratio(side), at_least))
        return self

    def faster_than_every_peer(self, at_least: float) -> Row:
        peers = [side for side in self.figures if side in PEERS]
        return self.faster_than(min(peers, key=self.ratio), at_least) if peers else self

    def within(self, side: str, of: str, at_most: float | None) -> Row:
        self.checks.append(Check(f"{side} / {of}", self.ratio(side, of), at_most=at_most))
        return self


def number(value: float) -> str:
    if value >= 1e6:
        return f"{value / 1e6:.3g} M"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
