"""A server of a release with another layout is refused everywhere, and keeps its tables."""

import contextlib
import json
import re
from pathlib import Path

import pytest
from cli_support import error_of, kill_coordinator, run, run_json
from support import make_table, replace_text
from typer.testing import CliRunner

import shmreplay
from shmreplay.cli.commands import app
from shmreplay.coordinator import registry

REFUSAL = r"layout version 999.*same release.*`shmreplay save SERVER PATH`"


@contextlib.contextmanager
def as_another_release(name):
    """Gives the server a record that this release could not make tables from."""
    (path,) = Path("/dev/shm").glob(f"*{registry.server_id(name)}.json")
    text = path.read_text()
    changes = {"layout_version": 999, "tables": [{"name": name, "new": 1}], "newer": 2}
    replace_text(path, json.dumps(json.loads(text) | changes))
    try:
        yield
    finally:
        replace_text(path, text)


def assert_refused_by_servers_and_commands(name, tmp_path, *views):
    for resume in (False, True):
        with pytest.raises(RuntimeError, match=REFUSAL):
            shmreplay.Server([make_table(name)], name=name, resume=resume)
    for command in (
        *([verb, name] for verb in ("info", "peek", "top", "metrics", "stop", "clean", "save")),
        *([verb, name, tmp_path / "out"] for verb in ("save", "load", "export")),
    ):
        assert re.search(REFUSAL, error_of(*command)), command
    for command in (["ls"], ["clean", "--dry-run"], *views):
        result = CliRunner().invoke(app, command)
        assert result.exit_code == 0 and re.search(REFUSAL, result.stderr), command
        assert "No server is running" not in result.stdout
    assert re.search(REFUSAL, run_json("doctor")["checks"][-1]["finding"])


def test_it_is_refused_alive_and_dead_and_nothing_removes_it(server_name, serve, tmp_path, capfd):
    server = serve(make_table(server_name), name=server_name)
    server.attach(server_name).insert(7)
    with as_another_release(server_name):
        for address in (server_name, f"{server_name}/{server_name}"):
            with pytest.raises(RuntimeError, match=REFUSAL):
                shmreplay.attach(address, timeout=None)
        with pytest.raises(RuntimeError, match=REFUSAL):
            shmreplay.Client(f"localhost:{server.port}").insert(1, {server_name: 1.0})
        assert_refused_by_servers_and_commands(
            server_name, tmp_path, ["metrics"], ["top", "-i", "0.05"]
        )
        kill_coordinator(server)
        assert_refused_by_servers_and_commands(server_name, tmp_path)
        assert registry.remove_if_dead(registry.server_id(server_name), resumable_too=True) is None
    assert capfd.readouterr().err == ""
    resumed = serve(make_table(server_name), name=server_name, resume=True)
    assert resumed.attach(server_name).sample(1).data == 7
    assert server_name in run("ls")
