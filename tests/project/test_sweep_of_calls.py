"""The sweep of the ways in and out covers them, and what it calls "by hand" does the same work."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).resolve().parents[2]))

from benchmarks.harness.results import OURS, Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure
from benchmarks.peers import list_ring
from benchmarks.sections import doors
from benchmarks.sections.doors.cases import BY_HAND, Case
from shmreplay import Ragged, Spec


def test_the_list_pads_and_packs_as_a_ragged_does():
    arrays = [np.arange(2 * length, dtype="int32").reshape(-1, 2) for length in (2, 0, 3)]
    ragged = Ragged(arrays, Spec((None, 2), "int32"))
    np.testing.assert_equal(list_ring.padded(arrays), ragged.padded())
    np.testing.assert_equal(list_ring.packed(arrays), ragged.packed())


def test_every_target_belongs_to_a_case():
    with contextlib.ExitStack() as stack:
        groups = [group(stack, Settings((), True)) for group in doors.fixed.GROUPS]
        names = [case.name for group in groups for case in group]
    assert len(set(names)) == len(names) and set(doors.fixed.LEADS) <= set(names)


def test_the_worst_case_is_printed_first_and_stands_for_its_call(monkeypatch, capsys):
    pytest.importorskip("torch")

    def measured(door, detail, ratio):
        case = Case(door, detail, lambda: (dict, dict))
        return case, Row("", case.name, "µs", {OURS: Figure.of([1]), BY_HAND: Figure.of([ratio])})

    found = [measured("a", "fair", 2), measured("b", "good", 8), measured("b", "poor", 0.5)]
    monkeypatch.setattr(doors, "measure", lambda _: found)
    rows = list(doors.rows(Settings((), True)))
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == [
        "poor",
        "fair",
        "good",
    ]
    assert [(row.name, row.notes["The worst case"]) for row in rows] == [
        ("b", "poor"),
        ("a", "fair"),
    ]
