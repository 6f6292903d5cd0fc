"""What the commands write, whatever they write it to."""

import itertools
import os
import subprocess

import pytest
from cli_support import COMMAND, error_of, run
from support import make_table

import shmreplay
from shmreplay.cli import metrics
from shmreplay.coordinator import registry


def test_top_into_a_pipe_is_as_wide_as_a_terminal(open_table, monkeypatch):
    monkeypatch.setenv("COLUMNS", "90")
    open_table(name="piped").insert(1)
    lines = run("top", "piped", "--once", "-i", 0.05).splitlines()
    assert max(map(len, lines)) == 90


def test_metrics_are_utf_8_in_any_locale(serve):
    server = serve(make_table("é"), make_table("表"), make_table("\\u8868"))
    environment = os.environ | {"PYTHONIOENCODING": "latin-1"}
    output = subprocess.run([*COMMAND, "metrics"], env=environment, capture_output=True).stdout
    start = f'shmreplay_items{{server="{server.name}",table='
    lines = [line for line in output.decode().splitlines() if line.startswith(start)]
    assert [line[len(start) :] for line in lines] == ['"é"} 0', '"表"} 0', '"\\\\x5cu8868"} 0']


def test_no_two_names_have_the_same_label():
    parts = ["\\", "\t", "t", "\n", "n", "\x1b", "x1b", "x5c", '"', "\ud800", "ud800"]
    names = {"".join(chosen) for n in range(5) for chosen in itertools.product(parts, repeat=n)}
    labels = {metrics._escaped(name) for name in names}
    assert len(labels) == len(names) and all(label.isprintable() for label in labels)


def test_nothing_says_that_a_server_whose_names_were_removed_is_not_running(serve):
    server = serve(make_table())
    copy = shmreplay.TableHandle(server.name, "replay")
    for name in os.listdir("/dev/shm"):
        if registry.server_id(server.name) in name:
            os.unlink(f"/dev/shm/{name}")
    messages = [error_of(command, server.name) for command in ("info", "save", "clean")]
    for call in (server.checkpoint, copy.keys, lambda: shmreplay.attach("absent", timeout=0)):
        with pytest.raises(shmreplay.ReplayError) as refusal:
            call()
        messages.append(str(refusal.value))
    for message in messages:
        assert "runs, but its names were removed" in message
        assert "no server is running" not in message and "not running" not in message
    assert "No server is running" not in run("ls")


def test_an_error_with_stderr_closed_does_not_go_to_stdout():
    command = ["sh", "-c", 'exec "$@" 2>&-', "sh", *COMMAND, "metrics", "absent"]
    result = subprocess.run(command, capture_output=True)
    assert (result.returncode, result.stdout) == (1, b"")
