"""ls, info and metrics."""

import os
import re
import threading
from unittest import mock

import numpy as np
import pytest
from cli_support import (
    HOSTILE,
    HOSTILE_SHOWN,
    error_of,
    is_plain,
    run,
    run_json,
    stopped_lock_holder,
)
from support import make_table, wait_until

from shmreplay import Server, Spec, Table, Transitions, rate_limiters, selectors
from shmreplay.cli import targets, text


@pytest.fixture(scope="module")
def server():
    tables = [
        make_table("short", rate_limiter=rate_limiters.MinSize(10)),
        make_table("warming", max_size=10_000, rate_limiter=rate_limiters.MinSize(7_321)),
        Table.queue("queue", 2, signature=Spec((), "int64")),
        make_table(
            "described",
            {"observation": {"image": Spec((4, 4), "uint8")}, "action": Spec((None,), "int32")},
            sampler=selectors.Prioritized(0.6),
            rate_limiter=rate_limiters.SampleToInsertRatio(4, 10, 20),
            items=Transitions(n_step=3),
        ),
        make_table("counted", max_size=5),
        make_table("locked", max_size=50_000),
        make_table("untouched"),
        make_table("inferred", "infer"),
        make_table("free", None),
        make_table(HOSTILE, {HOSTILE: Spec((), str)}),
    ]
    with Server(tables) as started:
        yield started


def test_info_says_what_sampling_lacks_though_nobody_waits(server):
    server.attach("short").extend(np.arange(3))
    assert "7 more items needed" in run("info", "short")
    assert "short: cannot sample yet: 7 more items needed" in run("ls")
    facts = run_json("info", "short")
    assert (facts["can_sample"], facts["missing_for_sample"]) == (False, "7 more items needed")


def test_info_says_who_is_blocked_and_why(server):
    warming, queue = server.attach("warming"), server.attach("queue")
    warming.extend(np.arange(3))
    queue.extend(np.arange(2))
    calls = [lambda: warming.sample(32), lambda: warming.sample(32), lambda: queue.insert(2)]
    threads = [threading.Thread(target=call, daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    wait_until(lambda: "2 learners wait: 7,318 more items needed" in run("info", "warming"))
    wait_until(lambda: "1 actor waits: 1 more sample needed" in run("info", "queue"))
    waiter = {"pid": os.getpid(), "call": "insert", "count": 1, "missing": "1 more sample needed"}
    wait_until(lambda: run_json("info", "queue")["waiting"] == [waiter])
    wait_until(lambda: re.search(r"waiting_samples{.*} 2\n", run("metrics", "warming")))
    warming.extend(np.arange(7_318))
    queue.sample(1)
    for thread in threads:
        thread.join()
    assert "nobody waits" in run("info", "warming")


def test_a_waiter_that_lacks_nothing_hides_none_that_does(server, monkeypatch):
    _, table = targets.live_table("untouched")
    line = [
        (1, "sample", 1, "older waiters have first claim"),
        (2, "sample", 9, "8 more items needed"),
    ]
    monkeypatch.setattr(table, "core", mock.Mock(wraps=table.core, waiters=lambda: line))
    assert "2 learners wait: 8 more items needed" in run("info", "untouched")
    line.pop()
    assert "1 learner waits: admitted, about to wake" in run("info", "untouched")


def test_info_gives_the_definition(server):
    facts = run_json("info", f"{server.name}/described")
    assert facts["sampler"] == {"type": "prioritized", "priority_exponent": 0.6}
    assert facts["rate_limiter"] == {
        "samples_per_insert": 4,
        "min_size_to_sample": 10,
        "min_diff": 20,
        "max_diff": 60,
    }
    assert (facts["items"]["type"], facts["items"]["n_step"]) == ("transitions", 3)
    assert facts["signature"] == [
        {"name": "action", "shape": [None], "dtype": "int32"},
        {"name": "observation.image", "shape": [4, 4], "dtype": "uint8"},
    ]
    assert re.search(r"observation\.image +uint8\[4, 4\]", run("info", "described"))
    assert run_json("info", "free")["signature"] is None
    assert run_json("info", "free")["rate_limiter"]["max_diff"] is None


def test_info_shows_a_signature_once_it_is_inferred(server):
    assert run_json("info", "inferred")["signature"] == "infer"
    server.attach("inferred").insert(np.zeros(3, "float16"))
    assert "float16[3]" in run("info", "inferred")


def test_looking_changes_no_counter(server, tmp_path):
    handle = server.attach("counted")
    keys = handle.extend(np.arange(8))
    handle.delete(keys[-1:])
    borrowed = handle.borrow(2)
    before = handle.info, handle.get(keys).info.times_sampled.tolist()
    run("ls"), run("info", "counted"), run("metrics"), run("top", "--once", "-i", 0.05)
    run("peek", "counted"), run("export", "counted", tmp_path / "items.npz")
    assert (handle.info, handle.get(keys).info.times_sampled.tolist()) == before
    facts = run_json("info", "counted")
    counts = [facts[name] for name in ("size", "inserted", "sampled", "evicted", "deleted")]
    assert counts == [4, 8, 2, 3, 1]
    [process] = facts["processes"]
    assert (process["pid"], process["pins"]["borrowing"]) == (os.getpid(), len(borrowed))


def test_status_views_do_not_enrol_as_clients(server):
    run("ls"), run("info", "untouched"), run("metrics"), run("top", "--once", "-i", 0.05)
    assert run_json("info", "untouched")["processes"] == []


def test_status_views_name_a_stopped_lock_holder_and_do_not_wait(server, monkeypatch):
    handle = server.attach("locked")
    handle.extend(np.arange(50_000))
    monkeypatch.setattr(targets, "LOCK_TIMEOUT", 0)
    with stopped_lock_holder(handle, f"{server.name}/locked") as pid:
        for view in (["ls"], ["info", "locked"], ["top", "locked", "-i", 0.05]):
            assert f"stopped process {pid} holds the lock" in run(*view)
        [table] = run_json("metrics", "locked")["tables"]
        assert table["metrics"]["shmreplay_lock_holder_stopped"] == 1
        assert str(pid) in error_of("peek", "locked")
    assert run_json("info", "locked")["stopped_lock_holder"] is None


def test_names_and_stored_text_print_as_text(server):
    server.attach(HOSTILE).insert({HOSTILE: HOSTILE})
    for view in (["ls"], ["info", HOSTILE], ["peek", HOSTILE], ["top", HOSTILE, "-i", 0.05]):
        assert is_plain(output := run(*view)) and HOSTILE_SHOWN in output
        assert is_plain(run(*view, "--json"))
    assert run_json("info", HOSTILE)["table"] == HOSTILE
    assert "[bold red]" in error_of("info", HOSTILE + "x")
    assert "[bold red]" in error_of("ls", HOSTILE, code=2)


def test_metrics_follow_the_text_format(server):
    value = r'"((?:[^"\\\n]|\\["\\n])*)"'
    # The tables of other tests' servers are listed too, and some of their series have more labels.
    more = r'((?:,[a-z]+="(?:[^"\\\n]|\\["\\n])*")*)'
    labels = rf"{{server={value},table={value}{more}}}"
    sample = re.compile(rf"(shmreplay_[a-z_]+){labels} (-?\d+(?:\.\d+)?)")
    types, samples = {}, {}
    for line in run("metrics").removesuffix("\n").split("\n"):
        assert line.isprintable()
        if line.startswith("# TYPE"):
            assert types.setdefault(line.split()[2], line) is line
        elif not line.startswith("# HELP"):
            name, *labels, number = sample.fullmatch(line).groups()
            assert name == list(types)[-1] and (name, *labels) not in samples
            samples[(name, *labels)] = float(number)
    assert types["shmreplay_inserted_total"].endswith(" counter")
    assert samples["shmreplay_max_items", server.name, "counted", ""] == 5
    escaped = r"[bold red]a\\x1b[2J\\x9b:smile:\n\"b\"\\\\u202e[/]"
    assert samples["shmreplay_max_items", server.name, escaped, ""] == 100


def test_a_bare_name_finds_the_only_table_of_that_name(server_name, serve, monkeypatch):
    serve(make_table(server_name), make_table("twin"), name=server_name)
    other = serve(make_table("twin"))
    assert f"{other.name}/twin" in (message := error_of("info", "twin"))
    assert f"{server_name}/twin" in message
    monkeypatch.setattr("shmreplay.coordinator.finding._lineage", lambda: ())
    assert run_json("info", server_name)["server"] == server_name
    monkeypatch.setenv("SHMREPLAY_SERVER", other.name)
    assert "SHMREPLAY_SERVER" in error_of("info", server_name)


@pytest.mark.parametrize(
    ("write", "cases"),
    [
        (text.brief, {0: "0", 0.25: "0.25", 999.6: "1k", 45_600_000: "45.6M", 1e300: "1e+300"}),
        (text.size, {0: "0 B", 1023: "1.0 KiB", 300 << 20: "300 MiB", 1 << 44: "16.0 TiB"}),
        (text.duration, {0.5: "0.5s", 59.9: "59s", 61: "1m01s", 3661: "1h01m", 90_000: "1d01h"}),
    ],
)
def test_numbers_are_short(write, cases):
    assert {number: write(number) for number in cases} == cases
