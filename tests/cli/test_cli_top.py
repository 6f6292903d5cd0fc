"""top."""

import contextlib
import io
import os
import re
import select
import signal
import termios

import numpy as np
import pytest
from cli_support import COMMAND, error_of, run_json, running
from rich.console import Console
from support import make_table, wait_until

from shmreplay import Server
from shmreplay.cli import dashboard, status, top, watching

NAMES = [f"a-table-with-a-rather-long-name-{number:02}" for number in range(30)]


@pytest.fixture(scope="module")
def server():
    with Server([make_table("replay", max_size=1000), *map(make_table, NAMES)]) as started:
        yield started


@pytest.fixture(autouse=True)
def own_servers_only(monkeypatch):
    """Other servers may come and go on this machine meanwhile."""
    every = status.ready_servers
    monkeypatch.setattr(
        status, "ready_servers", lambda: [s for s in every() if s.owner_pid == os.getpid()]
    )


def test_rates_are_changes_over_time(server, monkeypatch):
    handle = server.attach("replay")
    monkeypatch.setattr(watching.time, "monotonic", lambda: now)
    now = 100.0
    view = top.View("replay")
    handle.extend(np.arange(50))
    handle.sample(200)
    now = 102.0
    view.measure()
    assert list(view.watches[0].rates().values()) == [25, 100, 4]
    handle.reset()
    now = 103.0
    view.measure()
    assert list(view.watches[0].rates().values()) == [0, 0, None]


def test_histograms_count_every_item_once(server):
    handle = server.attach(NAMES[0])
    keys = handle.extend(np.arange(100), np.repeat([0.0, 10.0], [75, 25]))
    [table] = run_json("top", NAMES[0], "-i", 0.05)["tables"]
    assert table["priority"]["counts"] == [75, *[0] * 8, 25]
    assert table["priority"]["edges"] == pytest.approx(list(range(11)))
    assert sum(table["age_seconds"]["counts"]) == 100
    handle.update_priorities(keys, np.repeat(np.geomspace(1e-5, 1e5, 10), 10))
    [table] = run_json("top", NAMES[0], "-i", 0.05)["tables"]
    assert (table["priority"]["logarithmic"], table["priority"]["counts"]) == (True, [10] * 10)


@pytest.mark.parametrize("values", [[5.0] * 3, [-1.7e308, 1.7e308], [1, 1 + 2e-16], [1e-5, 0.3, 7]])
@pytest.mark.parametrize("logarithmic", [False, True])
def test_a_histogram_loses_no_value(values, logarithmic):
    found = watching.histogram(np.array(values), 7, logarithmic=logarithmic and values[0] > 0)
    assert sum(found["counts"]) == len(values)


def test_graphs_scale_from_zero_to_the_peak():
    assert dashboard.sparkline([0, 1e-9, 4, 8], 5, 1) == ["  ▁▄█"]
    assert dashboard.sparkline([0, 2, 4, 6, 8], 5, 2) == ["   ▄█", " ▄███"]
    assert [dashboard.bar(share, 2) for share in (0, 1e-9, 0.75, 1)] == ["", "▏", "█▌", "██"]


@pytest.mark.parametrize(("width", "height"), [(80, 23), (110, 30), (200, 60), (64, 16)])
def test_the_screen_fits_the_terminal_and_shows_the_chosen_table(server, width, height):
    server.attach(NAMES[-1]).extend(np.arange(50), np.arange(50))
    view = top.View(None)
    view.move(1000)
    view.measure()
    console = Console(file=io.StringIO(), width=width)
    console.print(dashboard.screen(view.watches, view.chosen, width, height))
    lines = console.file.getvalue().splitlines()
    assert len(lines) <= height
    assert [line for line in lines if re.match(r"▸ .*-29 .* (50|100)% .* [KM]iB", line)]
    assert height < 23 or [line for line in lines if re.match("Priority  0 to 49 +Age", line)]


def test_a_tiny_window_is_no_error(server):
    view = top.View(None)
    for width, height in ((1, 1), (10, 40), (30, 3)):
        console = Console(file=io.StringIO(), width=width, height=height)
        console.print(top._layout(view, width, height, 1))
        assert len(console.file.getvalue().splitlines()) == height


def test_it_follows_servers_as_they_come_and_go(server, serve):
    view = top.View(None)
    before = len(view.watches)
    late = serve(make_table("late"))
    view.measure()
    view.move(1000)
    assert view.watches[view.chosen].facts["table"] == "late"
    late.stop()
    view.measure()
    assert (len(view.watches), view.chosen) == (before, 0)


def test_a_bad_interval_is_refused():
    assert "--interval" in error_of("top", "-i", "0", code=2)


@pytest.mark.parametrize("ending", ["q", signal.SIGINT, signal.SIGTERM])
def test_keys_work_and_the_terminal_is_given_back(server, ending):
    ours, theirs = os.openpty()
    before = termios.tcgetattr(theirs)
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "24"}
    seen = bytearray()

    def shows(pattern):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65_536))
        return re.search(pattern, seen)

    with contextlib.ExitStack() as stack:
        stack.callback(os.close, ours), stack.callback(os.close, theirs)
        process = stack.enter_context(
            running([*COMMAND, "top"], stdin=theirs, stdout=theirs, env=environment)
        )
        wait_until(lambda: shows(rb" 1 of \d\d"))
        os.write(ours, b"\x1b[Bj\x1b[6~k ")
        wait_until(lambda: shows(rb" 12 of \d\d") and shows(b"paused"))
        os.write(ours, b"q") if ending == "q" else process.send_signal(ending)
        wait_until(lambda: shows(rb"\x1b\[\?1049l") and shows(rb"\x1b\[\?25h"))
        assert process.wait() == (0 if ending == "q" else 128 + ending)
        assert process.stderr.read() == ""
        assert termios.tcgetattr(theirs) == before
