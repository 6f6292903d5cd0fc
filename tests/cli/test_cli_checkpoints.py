"""save and load, and checkpoints under info, peek and export."""

import contextlib
import os

import numpy as np
import pytest
from cli_support import COMMAND, error_of, run, run_json, running
from support import make_table

from shmreplay import Server, Spec, Windows
from shmreplay.checkpointers import DefaultCheckpointer


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tables = [make_table("source"), make_table("copy"), make_table("objects", Spec((), object))]
    checkpointer = DefaultCheckpointer(tmp_path_factory.mktemp("series"))
    with Server(tables, checkpointer=checkpointer) as started:
        started.attach("source").extend(np.arange(10) + 1000, np.arange(10) % 7)
        started.attach("objects").insert({1, 2})
        yield started


def test_load_replaces_the_contents_with_what_was_saved(server, tmp_path):
    assert "Saved 10 items" in run("save", "source", tmp_path / "saved")
    copy = server.attach("copy")
    copy.insert(-1)
    assert "10 items into copy, in place of 1." in run("load", "copy", tmp_path / "saved")
    run("load", "copy", tmp_path / "saved")
    assert copy.get(server.attach("source").keys()).data.tolist() == list(range(1000, 1010))
    assert len(copy) == 10


def test_objects_load_only_with_the_flag(server, tmp_path):
    run("save", "objects", tmp_path)
    (objects := server.attach("objects")).reset()
    assert "pass --allow-pickle" in error_of("load", "objects", tmp_path)
    assert len(objects) == 0
    run("load", "objects", tmp_path, "--allow-pickle")
    assert objects.sample(1).data[0] == {1, 2}


def test_an_incremental_save_keeps_the_files_of_the_rows(server, tmp_path):
    names = []
    for _ in range(2):
        assert "Saved 10 items" in run("save", "source", tmp_path, "--incremental")
        names.append({file.stat().st_ino for file in tmp_path.rglob("*leaf0.npy")})
    assert names[0] == names[1] != set()
    assert "10 items into copy" in run("load", "copy", tmp_path)
    assert "needs a PATH" in error_of("save", server.name, "--incremental")


def test_a_whole_server_is_saved_and_read_table_by_table(server, tmp_path):
    run("save", server.name, tmp_path)
    assert all(f"{name} in {tmp_path}" in run("info", tmp_path) for name in ("source", "objects"))
    facts = run_json("info", tmp_path, "--table", "source")
    live = run_json("info", "source")
    assert facts.keys() - live.keys() == {"checkpoint", "saved_at"}
    assert {key for key in facts.keys() & live.keys() if facts[key] != live[key]} == {"bytes"}
    [item] = run_json("peek", tmp_path, "--table", "source", "--highest", "-n", 1)["items"]
    assert item["data"][0]["value"] == 1006
    assert "--table" in error_of("peek", tmp_path)
    assert "'source'" in error_of("info", tmp_path, "--table", "sauce")


def test_without_a_path_the_servers_checkpointer_saves(server):
    path = run("save", server.name).split(" to ")[1].strip()
    assert run_json("info", os.path.dirname(path), "--table", "source")["checkpoint"] == path
    assert "PATH" in error_of("save", "source")


def test_a_live_table_comes_before_a_folder_of_its_name(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("save", "source", "source")
    assert "server" in run_json("info", "source")
    assert "checkpoint" in run_json("info", "./source")
    assert "does not exist" in error_of("info", "./sauce")


def test_a_damaged_checkpoint_is_named_and_nothing_comes_of_it(server, tmp_path):
    run("save", "source", tmp_path / "saved")
    [file] = tmp_path.glob("saved/*/0.leaf0.npy")
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert file.name in error_of("export", tmp_path / "saved", tmp_path / "items.npz")
    assert file.name in error_of("load", "source", tmp_path / "saved")
    assert os.listdir(tmp_path) == ["saved"]
    assert run_json("peek", "source")["items"][0]["data"][0]["value"] == 1009


def test_a_terminal_gets_a_progress_bar(server, tmp_path):
    ours, theirs = os.openpty()
    command = [*COMMAND, "save", f"{server.name}/source", tmp_path]
    with running(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        drawn = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while True:
                drawn += terminal.read(65_536)
        assert b"Saving" in drawn and b"100%" in drawn
        assert process.stdout.read().startswith("Saved 10 items")


def test_saved_steps_are_exported_by_a_python_without_memfd_create(serve, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as conda-forge's is
    windows = serve(make_table("windows", items=Windows(2))).attach("windows")
    with windows.stream() as stream:
        stream.extend(np.arange(3))
    windows.save(tmp_path / "saved")
    run("export", tmp_path / "saved", tmp_path / "items.npz")
    assert np.load(tmp_path / "items.npz")["data"].tolist() == [[0, 1], [1, 2]]
