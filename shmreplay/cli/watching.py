"""What `shmreplay top` measures: rates over time, and how priorities and ages are spread."""

from __future__ import annotations

import collections
import time

import numpy as np

from shmreplay.cli import status
from shmreplay.cli.status import Facts
from shmreplay.coordinator.registry import Record
from shmreplay.data.attachment import Attachment
from shmreplay.data.values import Array

_HISTORY = 500
_SURVEYED_ITEMS = 20_000
_LOGARITHMIC_FROM = 100


class Watch:
    """A table's latest facts, and the history of its rates."""

    def __init__(self, server: Record, attachment: Attachment) -> None:
        self._server = server
        self.attachment = attachment
        self.insert_rates: collections.deque[float] = collections.deque(maxlen=_HISTORY)
        self.sample_rates: collections.deque[float] = collections.deque(maxlen=_HISTORY)
        self.facts = self._read_facts()
        self._read_at = time.monotonic()
        self._survey: tuple[Array, Array, Array] | None = None

    def _read_facts(self) -> Facts:
        options = status.of_leaf_options(self.attachment.config)
        return status.of_table(self._server, self.attachment) | options

    def update(self) -> None:
        before, self.facts = self.facts, self._read_facts()
        began, self._read_at = self._read_at, time.monotonic()
        for counter, rates in (("inserted", self.insert_rates), ("sampled", self.sample_rates)):
            change = max(0, self.facts[counter] - before[counter])  # a reset turns counters back
            rates.append(change / (self._read_at - began))
        self._survey = None

    def rates(self) -> dict[str, float | None]:
        """Gives the rates over the last interval, which are None before one has passed."""
        inserts = self.insert_rates[-1] if self.insert_rates else None
        samples = self.sample_rates[-1] if self.sample_rates else None
        return {
            "inserts_per_second": inserts,
            "samples_per_second": samples,
            "samples_per_insert": (samples or 0) / inserts if inserts else None,
        }

    def histograms(self, bins: int) -> dict[str, Facts]:
        self._survey = self._survey or self.attachment.core.survey(_SURVEYED_ITEMS)
        _, priorities, ages = self._survey
        # TD errors span decades, and would all fall into the first of equal bins.
        spread = len(priorities) > 0 and 0 < priorities.min() < priorities.max() / _LOGARITHMIC_FROM
        return {
            "priority": histogram(priorities, bins, logarithmic=bool(spread)),
            "age_seconds": histogram(ages, bins, logarithmic=False),
        }


def histogram(values: Array, bins: int, *, logarithmic: bool) -> Facts:
    if not len(values):
        return {"edges": [], "counts": [], "logarithmic": False}
    low, high = float(values.min()), float(values.max())
    shares = np.linspace(0, 1, (bins if low < high else 1) + 1)
    # Neither form takes high - low, which can overflow.
    edges = (
        low ** (1 - shares) * high**shares if logarithmic else low * (1 - shares) + high * shares
    )
    edges = np.sort(edges.clip(low, high))
    counts = np.histogram(values, edges)[0]
    return {"edges": edges.tolist(), "counts": counts.tolist(), "logarithmic": logarithmic}


def refreshed(watches: list[Watch], tables: list[tuple[Record, Attachment]]) -> list[Watch]:
    """Returns an updated watch for each table, with the history of any that it had."""
    watched = {watch.attachment: watch for watch in watches}
    for _, attachment in tables:
        if attachment in watched:
            watched[attachment].update()
    return [watched.get(attachment) or Watch(server, attachment) for server, attachment in tables]
