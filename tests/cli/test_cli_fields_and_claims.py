"""Compression, mutable leaves, versions and claims, under info, top and metrics."""

import re
import subprocess
import sys

import numpy as np
import pytest
from cli_support import HOSTILE, HOSTILE_SHOWN, is_plain, run, run_json, running
from support import make_table, wait_until

from shmreplay import Server, Spec, Table, Windows
from shmreplay.cli import config, status

STEP = {"pixels": Spec((64, 64), "uint8"), HOSTILE: Spec((), "int8"), "policy": Spec((), "int64")}


@pytest.fixture(scope="module")
def server():
    tables = [
        make_table("steps", STEP, compress=["pixels"], mutable=[HOSTILE], version="policy"),
        Table.queue("jobs", 3, signature=Spec((), "int64")),
        make_table("plain"),
    ]
    with Server(tables) as started:
        steps = started.attach("steps")
        pixels = np.zeros((10, 64, 64), np.uint8)
        steps.extend({"pixels": pixels, HOSTILE: np.zeros(10, np.int8), "policy": np.arange(-5, 5)})
        steps.expire(-2)
        yield started


def views(table):
    return [run("info", table), run("top", table, "-i", 0.05)]


def json_views(table):
    return [run_json("info", table), *run_json("top", table, "-i", 0.05)["tables"]]


def series(table):
    lines = [line for line in run("metrics", table).splitlines() if not line.startswith("#")]
    return dict(re.sub(r'server="[^"]*",table="\w*",?', "", line).rsplit(" ", 1) for line in lines)


def test_the_views_show_the_fields_the_ratio_and_the_floor(server):
    ratio = server.attach("steps").info.compression_ratio
    assert ratio > 2
    for output in views("steps"):
        assert is_plain(output) and re.search(f"Mutable +{re.escape(HOSTILE_SHOWN)}", output)
        assert re.search(f"Compressed +{ratio:.1f} to 1: pixels", output)
        assert re.search("Version +policy, from -2 on; 3 expired", output)
    expected = {"compress": ["pixels"], "mutable": [HOSTILE], "version": "policy"}
    expected |= {"compression_ratio": ratio, "min_version": -2, "expired": 3, "size": 7}
    for facts in json_views("steps"):
        assert {name: facts[name] for name in expected} == expected
    found = series("steps")
    assert float(found["shmreplay_compression_ratio{}"]) == ratio
    assert (found["shmreplay_min_version{}"], found["shmreplay_expired_total{}"]) == ("-2", "3")
    [fields] = [name for name in found if "fields_info" in name]
    assert fields.isprintable()
    assert re.search(r'{compress="pixels",mutable="\[bold.*",version="policy"}', fields)


def test_a_checkpoint_shows_them_too(server, tmp_path):
    run("save", "steps", tmp_path, "--incremental")
    output = run("info", tmp_path)
    assert re.search("Compressed +pixels", output) and "from -2 on; 3 expired" in output
    assert len(run_json("peek", tmp_path, "-n", 9)["items"]) == 7
    assert "Drew 5 frames" in run("peek", tmp_path, "--png", tmp_path / "sheet.png")


def test_the_toml_file_takes_them_all(tmp_path):
    path = tmp_path / "server.toml"
    path.write_text("""
        checkpointer = { path = "saves", incremental = true }
        [tables.steps]
        type = "queue"
        max_size = 9
        compress = ["observation.pixels"]
        mutable = ["extras.value"]
        version = "extras.policy"
        [tables.steps.signature]
        observation = { pixels = "uint8[84, 84, 9]", goal = "float32[3]" }
        action = "int64"
        reward = "float32[2]"
        extras = { value = "float32", policy = "int64" }
        [tables.steps.items]
        type = "transitions"
        frame_stack = 3
        stacked = ["pixels"]
        stack_axis = -1
        future = ["goal"]
        keep_rewards = true
        [tables.chunks]
        type = "queue"
        max_size = 9
        signature = "infer"
        compress = true
        items = { type = "windows", length = 4, pad = true, tails = true, before = 2 }
    """)
    arguments = config.read(path)
    assert arguments["checkpointer"].incremental is True
    with Server(arguments["tables"]) as server:
        steps, chunks = (run_json("info", f"{server.name}/{name}") for name in ("steps", "chunks"))
        assert "tails True, before 2" in run("info", f"{server.name}/chunks")
    assert (chunks["compress"], chunks["items"]["tails"]) == (True, True)
    assert (steps["compress"], steps["mutable"]) == (["observation.pixels"], ["extras.value"])
    assert steps["version"] == "extras.policy"
    assert [steps["items"][key] for key in ("stack_axis", "future")] == [-1, ["goal"]]
    assert steps["items"]["keep_rewards"] is True
    assert {"name": "reward", "shape": [2], "dtype": "float32"} in steps["signature"]
    assert {"name": "observation.pixels", "shape": [84, 84, 9], "dtype": "uint8"} in steps[
        "signature"
    ]


def test_a_table_without_them_shows_none(server):
    for output in views("plain"):
        assert not re.search("Compressed|Mutable|Version|Claims|expired", output)
    facts = run_json("info", "plain")
    assert facts["compression_ratio"] is facts["min_version"] is facts["version"] is None
    assert not re.search("ratio|version|fields_info|process_claimed", " ".join(series("plain")))


def test_the_holder_of_a_claim_is_named_until_it_dies(server, tmp_path):
    jobs = server.attach("jobs")
    jobs.extend(np.arange(3))
    script = tmp_path / "grader\x1b.py"
    script.write_text("import shmreplay, sys\nc = shmreplay.attach(sys.argv[1]).claim(2)\ninput(1)")
    command = [sys.executable, "-u", script, f"{server.name}/jobs", "--token=secret"]
    with running(command, stdin=subprocess.PIPE) as holder:
        assert holder.stdout.read(1) == "1"  # its prompt, so its call has returned
        assert jobs.info.current_claimed == 2
        for output in [*views("jobs"), run("ls")]:
            assert f"2 items claimed: 2 by grader\\x1b.py (process {holder.pid})" in output
        for facts in json_views("jobs"):
            [found] = facts["claim_holders"]
            assert (facts["claimed"], found["pid"], found["claimed"]) == (2, holder.pid, 2)
        name = f'shmreplay_process_claimed_items{{pid="{holder.pid}",process="grader\\\\x1b.py"}}'
        assert series("jobs")[name] == series("jobs")["shmreplay_claimed_items{}"] == "2"
        assert "secret" not in run("metrics")
    wait_until(lambda: jobs.info.num_abandoned == 2)
    assert all(re.search("Claims +2 abandoned", output) for output in views("jobs"))
    assert series("jobs")["shmreplay_abandoned_total{}"] == "2"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/usr/bin/python3.11 -X dev -m agents.grader --fast", "agents.grader"),
        ("python -c code argument", "python"),
        ("ray::Grader --port 1", "ray::Grader"),
        ("", "unknown"),
    ],
)
def test_a_process_has_a_short_name(command, name):
    assert status._short_name(command.split()) == name


def test_the_views_count_the_episodes_that_were_shorter_than_a_window(serve):
    server = serve(make_table("windows", items=Windows(2)))
    with server.attach("windows").stream() as stream:
        stream.extend(range(4), ends=[True, True, False, False])
    for output in views(f"{server.name}/windows"):
        assert re.search("Too short +2 episodes shorter than a window", output)
    assert [facts["short_episodes"] for facts in json_views(f"{server.name}/windows")] == [2, 2]
