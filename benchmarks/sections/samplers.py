"""Sampling by age or by strata, beside the plain sampler that each varies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from benchmarks.harness.results import Check, Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import repeated
from benchmarks.workloads import ours
from benchmarks.workloads.items import ALPHA, VECTOR
from shmreplay import Server, selectors

TARGET = 1.3


def rows(settings: Settings) -> Iterator[Row]:
    workload = settings.scaled(VECTOR)
    recent, uniform = selectors.Recent(workload.capacity // 4), selectors.Uniform()
    stratified = selectors.Prioritized(ALPHA, stratified=True)
    cases = {
        "`Recent`, beside `Uniform`": (recent, uniform),
        "`Recent`, beside `Uniform`, with gaps": (recent, uniform),
        "stratified, beside `Prioritized`": (stratified, selectors.Prioritized(ALPHA)),
    }
    for name in filter(settings.wants, cases):
        with contextlib.ExitStack() as stack:
            turns = {}
            for side, sampler in zip(("Varied", "Plain"), cases[name], strict=True):
                server = stack.enter_context(Server([workload.table(sampler=sampler)]))
                replay = server.attach("replay")
                ours.fill(replay, workload)
                if "gaps" in name:
                    replay.delete(replay.keys()[::100])
                turns[side] = repeated(ours.sample(replay, workload.batch))
            row = settings.times("samplers", name, turns)
        row.checks.append(Check("over plain", row.ratio("Varied", "Plain"), at_most=TARGET))
        yield row
