"""The benchmarks' peers do the work that they stand for, and the report keeps its promises."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT))

from benchmarks.harness import report  # noqa: E402
from benchmarks.harness.results import OURS, Row  # noqa: E402
from benchmarks.harness.timing import Figure  # noqa: E402
from benchmarks.peers import numpy_ring  # noqa: E402
from benchmarks.sections import cores  # noqa: E402
from benchmarks.workloads import items as workloads  # noqa: E402


def test_the_ring_keeps_the_newest_items_across_its_end():
    workload = workloads.TINY.resized(10)
    ring, items = numpy_ring.Ring(workload), workload.items(14)
    for rows in (slice(0, 6), slice(6, 12)):
        ring.extend(*(array[rows] for array in items.values()))
    ring.add({name: array[12] for name, array in items.items()})
    ring.add_transition(*(array[13] for array in items.values()))
    for name, array in items.items():
        np.testing.assert_array_equal(ring.arrays[name], array[[10, 11, 12, 13, *range(4, 10)]])
    assert set(ring.sample(500)["reward"]) == set(items["reward"][4:])


def test_the_rings_windows_stay_within_an_episode():
    workload = workloads.TINY.resized(300)
    step_of = {obs.tobytes(): step for step, obs in enumerate(workload.items(300)["obs"])}
    sample = numpy_ring.windows(workload)
    for window in np.concatenate([sample()["obs"] for _ in range(100)]):
        steps = [step_of[obs.tobytes()] for obs in window]
        assert steps == list(range(steps[0], steps[0] + workloads.WINDOW))
        assert steps[0] // workloads.EPISODE == steps[-1] // workloads.EPISODE


def test_the_numba_ring_samples_whole_items_by_priority():
    pytest.importorskip("numba")
    from benchmarks.peers import numba_ring

    workload = workloads.TINY.resized(70)
    ring, items = numba_ring.Ring(workload), workload.items(75)
    ring.extend(*(array[:74] for array in items.values()))
    ring.add(*(array[74] for array in items.values()))
    item_at = np.array([*range(70, 75), *range(5, 70)])
    priorities = workloads.priorities(70)
    ring.set_priorities(np.arange(70, dtype=np.uint64), priorities)
    batch, chosen, weights = ring.sample_by_priority(200_000)
    for name, array in items.items():
        np.testing.assert_array_equal(batch[name], array[item_at[chosen]])
    chances = priorities**workloads.ALPHA / (priorities**workloads.ALPHA).sum()
    np.testing.assert_allclose(np.bincount(chosen.astype(int)) / len(chosen), chances, atol=0.001)
    np.testing.assert_allclose(weights, (chances / chances.min())[chosen] ** -workloads.BETA)
    assert set(ring.sample(5000)["reward"]) == set(items["reward"][5:])


def test_episodes_end_apart_and_at_their_stated_lengths():
    flags = np.array(list(itertools.islice(workloads.episode_ends(64), 3000)))
    assert flags[:, 0].any() and flags[:, 1].any()
    ended = flags.any(axis=1)
    assert ended.sum(axis=1).max() < 8
    lengths = np.concatenate([np.diff(np.flatnonzero(env)) - 1 for env in ended.T])
    assert 200 <= lengths.min() < 300 and 900 < lengths.max() <= 1000


@pytest.mark.parametrize(("count", "expected"), [(1, []), (2, [2]), (12, [2, 4, 8, 12])])
def test_processes_go_up_to_the_number_of_cores(count, expected):
    assert cores.process_counts(count) == expected


def published(rows, root, page, readme=""):
    """The lines of the performance page and of the README, after the rows are published."""
    (root / "docs").mkdir(exist_ok=True)
    paths = root / "docs" / "performance.md", root / "README.md"
    for path, text in zip(paths, (page, readme), strict=True):
        path.write_text(text)
    report.publish(rows, root)
    return [path.read_text(encoding="utf-8").splitlines() for path in paths]


def row_of(table, name):
    seconds = {OURS: 4e-6, "cpprb": 9e-6, "TorchRL: slow": 20e-6, "TorchRL: fast": 2e-6}
    figures = {side: Figure.of([value]) for side, value in seconds.items()}
    return Row.of_times(table, name, figures).against_fastest_peer(at_least=7)


def test_the_manual_gets_the_fastest_peer_and_no_target(tmp_path):
    row = row_of("some", "insert")
    assert "MISSED" in report.line(row)
    old = "Before\n\n<!-- table: some -->\n| old |\n|---|\n\n<!-- table: other -->\n| other |\n"
    assert published([row], tmp_path, old)[0][3:] == [
        "| µs | shmreplay | cpprb | TorchRL | Fastest peer | Speed-up |",
        "|---|---|---|---|---|---|",
        "| insert | 4 | 9 | 2 | TorchRL | 0.50\N{MULTIPLICATION SIGN} |",
        "",
        "<!-- table: other -->",
        "| other |",
    ]


def test_a_peer_never_comes_before_the_subject_of_a_table():
    row = Row("some", "add", "µs", {side: Figure.of([1]) for side in ("Buffer", "NumPy")})
    assert report.markdown_table([row]).startswith("| µs | Buffer | NumPy |")


def test_a_page_shows_the_rows_that_it_names_and_misses_none_silently(tmp_path, capsys):
    rows = [row_of("some", name) for name in ("insert one", "extend", "sample")]
    page, _ = published(rows, tmp_path, "<!-- table: some; rows: sample | insert -->\n")
    assert [line.split(" | ")[0] for line in page[3:]] == ["| insert one", "| sample"]
    page, _ = published(rows, tmp_path, "<!-- table: some; rows: sample | delete -->\n| old |\n")
    assert page[1:] == ["| old |"]
    assert "'some' keeps its old figures: the run lacks 'delete'" in capsys.readouterr().out


def test_the_readme_and_the_machine_come_from_the_run_of_the_main_table(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "chart", lambda *arguments: None)
    rows = [row_of(report.MAIN_TABLE, name) for name in ("unshown", *report.HEADLINE)]
    marks = "<!-- table: machine -->\n", "<!-- table: headline -->\n| old |\n"
    page, readme = published(rows, tmp_path, *marks)
    assert f"numpy {np.__version__}" in page[3]
    cells = "4 | 2 (TorchRL) | 0.50\N{MULTIPLICATION SIGN}"
    assert readme[3:] == [f"| {title} | {cells} |" for title in report.HEADLINE.values()]


def test_a_benchmark_writes_each_table_of_the_manual():
    source = "".join(path.read_text() for path in (ROOT / "benchmarks").rglob("*.py"))
    page = (ROOT / "docs" / "performance.md").read_text()
    names = [place["name"] for place in report.PLACE.finditer(page)]
    assert names and [name for name in names if f'"{name}"' not in source] == []


def test_a_run_measures_only_the_rows_that_match(tmp_path):
    options = ["--quick", "--only", "private", "stalls", "--peers", "--output", tmp_path]
    matches = ["--match", "environments, tiny", "`reset`, 1 M items"]
    subprocess.run([sys.executable, "-m", "benchmarks", *options, *matches], cwd=ROOT, check=True)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [(row["name"], list(row["figures"])) for row in rows] == [
        ("`reset`", ["1 M items"]),
        ("a step of 1,024 environments, tiny", [OURS]),
    ]
