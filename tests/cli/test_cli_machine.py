"""stop, clean and doctor, and how the command behaves as a process."""

import json
import mmap
import os
import pwd
import signal
import subprocess

import numpy as np
import psutil
import pytest
from cli_support import COMMAND, HOSTILE, error_of, kill_coordinator, run, run_json, running
from support import make_table, run_python, wait_until, with_own_mounts

from shmreplay import ServerStoppedError, Spec, __version__
from shmreplay.cli import doctor, targets
from shmreplay.coordinator import registry


def listed(name):
    return [server for server in run_json("ls")["servers"] if server["name"] == name]


def test_stop_ends_even_a_stopped_server_and_frees_it(server_name, serve):
    server = serve(make_table(), name=server_name)
    handle = server.attach("replay")
    psutil.Process(server.pid).suspend()
    run("stop", server_name)
    assert listed(server_name) == []
    with pytest.raises(ServerStoppedError):
        handle.insert(1)
    assert "found no server" in error_of("stop", server_name)


def test_stop_signals_no_stranger_that_has_the_recorded_id(server_name, serve, monkeypatch):
    server = serve(make_table(), name=server_name)
    with running(["sleep", "100"]) as stranger:
        record = registry.read(registry.server_id(server.name))
        object.__setattr__(record, "pid", stranger.pid)
        with monkeypatch.context() as patch:
            patch.setattr(registry, "read", lambda _: record)
            assert "PID namespace" in error_of("stop", server_name)
        assert stranger.poll() is None


def test_a_server_whose_names_were_removed_is_found_and_can_be_stopped(server_name, serve):
    server = serve(make_table(), name=server_name)
    for name in os.listdir("/dev/shm"):
        if registry.server_id(server_name) in name:
            os.unlink(f"/dev/shm/{name}")
    assert server_name in doctor.check_leftovers().finding
    run("stop", server_name)
    server.wait()


def test_clean_removes_dead_servers_only(server_name, serve):
    live, dead = serve(make_table()), serve(make_table(), name=server_name)
    kill_coordinator(dead)
    assert [(s["state"], s["resumable"]) for s in listed(server_name)] == [("dead", True)]
    assert "resume=True" in run("ls")
    assert "`shmreplay clean`" in doctor.check_leftovers().remedy
    assert "dead already" in error_of("stop", server_name)
    names = [server["name"] for server in run_json("clean", "--dry-run")["servers"]]
    assert server_name in names and live.name not in names
    assert "is running" in error_of("clean", server_name, live.name)
    assert listed(server_name)
    assert f"Removed {server_name}" in run("clean", server_name)
    assert not [name for name in os.listdir("/dev/shm") if registry.server_id(server_name) in name]
    live.attach("replay").insert(1)


def test_clean_does_not_pass_over_a_server_whose_name_is_held(server_name, serve, monkeypatch):
    kill_coordinator(serve(make_table(), name=server_name))
    held = wait_until(lambda: registry.NameLock.take(registry.server_id(server_name)))
    with monkeypatch.context() as patch:
        patch.setattr("shmreplay.cli.ending._LONGEST_WAIT_FOR_A_NAME", 0.05)
        assert "has held the name" in error_of("clean", server_name)
    del held
    assert f"Removed {server_name}" in run("clean", server_name)


def test_a_small_dev_shm_is_diagnosed_and_a_bare_clean_empties_it():
    code = """
        import os, shmreplay
        from shmreplay.cli.commands import app
        server = shmreplay.Server([shmreplay.Table.queue("queue", 1)], name="killed")
        os.kill(server.pid, 9)
        server.wait()
        for command in (["doctor", "--json"], ["clean"], ["ls"]):
            try:
                app(command)
            except SystemExit as end:
                assert not end.code
        assert os.listdir("/dev/shm") == []
    """
    output = run_python(code, prefix=with_own_mounts(**{"/dev/shm": "64m"})).stdout
    report, end = json.JSONDecoder().raw_decode(output)
    checks = {check["name"]: check for check in report["checks"]}
    assert not report["ok"] and not checks["leftovers"]["ok"]
    assert "of 64.0 MiB" in checks["shared_memory"]["finding"]
    assert "--shm-size" in checks["shared_memory"]["remedy"]
    assert "Removed killed" in output[end:] and "No server is running." in output[end:]


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


SYSTEMD = {"run/systemd/system/unit": ""}
MAIN, DROP_INS = "etc/systemd/logind.conf", "systemd/logind.conf.d"


@pytest.mark.parametrize(
    ("user", "files", "safe"),
    [
        (1000, {}, True),
        (0, SYSTEMD, True),
        (1000, SYSTEMD, False),
        (1000, SYSTEMD | {MAIN: "[Login]\n#RemoveIPC=no\n"}, False),
        (1000, SYSTEMD | {MAIN: "[Login]\nRemoveIPC = False\n"}, True),
        (
            1000,
            SYSTEMD | {MAIN: "RemoveIPC=no", f"usr/lib/{DROP_INS}/1.conf": "RemoveIPC=1"},
            False,
        ),
        (
            1000,
            SYSTEMD | {f"etc/{DROP_INS}/1.conf": "", f"run/{DROP_INS}/1.conf": "RemoveIPC=0"},
            False,
        ),
        (1000, SYSTEMD | {"var/lib/systemd/linger/ada": ""}, True),
    ],
)
def test_doctor_knows_when_a_logout_removes_segments(tmp_path, monkeypatch, user, files, safe):
    monkeypatch.setattr(pwd, "getpwuid", lambda _: pwd.struct_passwd(["ada"] * 7))
    write_files(tmp_path, files)
    assert (doctor.check_logout(tmp_path, user).remedy is None) == safe


@pytest.mark.parametrize(
    ("kernel", "setting", "remedy"),
    [
        ("6.10.2-generic", "always [never] deny", None),
        ("6.8.0", "always never [deny]", "advise"),
        ("5.15.0", "always [never] deny", "6.1"),
        ("5.15.0", "always never [force]", None),
        ("6.8.0", None, "CONFIG_TRANSPARENT_HUGEPAGE"),
    ],
)
def test_doctor_knows_when_huge_pages_work(tmp_path, monkeypatch, kernel, setting, remedy):
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [])
    monkeypatch.setattr(mmap, "PAGESIZE", 4096)
    if setting:
        write_files(tmp_path, {"sys/kernel/mm/transparent_hugepage/shmem_enabled": setting})
    found = doctor.check_huge_pages(tmp_path, kernel).remedy
    assert remedy in found if remedy else found is None


def test_doctor_promises_no_huge_pages_where_they_have_512_mb(tmp_path, monkeypatch):
    monkeypatch.setattr(mmap, "PAGESIZE", 65536)
    write_files(tmp_path, {"sys/kernel/mm/transparent_hugepage/shmem_enabled": "[never]"})
    assert "pages of 64 KB" in doctor.check_huge_pages(tmp_path, "6.8.0").finding


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inf"], "inf"),
        (["info"], "TABLE"),
        (["ls", "--jsn"], "--jsn"),
        (["peek", "replay", "-n", "many"], "--count"),
        (["peek", "replay", "-k", 2**63], "--key"),
    ],
)
def test_a_usage_error_is_one_line(arguments, cause):
    assert cause in (line := error_of(*arguments, code=2)) and "--help" in line


def test_it_introduces_itself():
    assert run("--version") == f"shmreplay {__version__}\n"
    assert "doctor" in run() and "--dry-run" in run("clean", "-h")
    assert "shared memory" in run("doctor")


def test_a_closed_pipe_is_quiet(open_table):
    open_table(name="long", signature=Spec((100_000,), "int64")).insert(np.arange(100_000))
    with running([*COMMAND, "peek", "long", "--json"]) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", -signal.SIGPIPE)


def test_output_that_cannot_be_written_is_one_line_of_error():
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [*COMMAND, "metrics"], stdout=full, stderr=subprocess.PIPE, text=True, env=buffered
        )
    assert (result.returncode, result.stderr) == (1, "shmreplay: No space left on device\n")


def test_the_shell_completes_table_names(server_name, serve):
    serve(*map(make_table, (f"{server_name}-a", f"{server_name}$(x)", HOSTILE)), name=server_name)
    words = {"COMP_WORDS": f"shmreplay info {server_name}", "COMP_CWORD": "2"}
    environment = os.environ | words | {"_SHMREPLAY_COMPLETE": "complete_bash"}
    output = subprocess.run(COMMAND, env=environment, capture_output=True, text=True).stdout
    assert output.splitlines() == [f"{server_name}-a", f"{server_name}/{server_name}-a"]
    assert targets.complete_server(server_name[:-1]) == [server_name]


def test_starting_imports_nothing_that_a_command_may_not_need():
    code = """
        import sys, shmreplay
        assert "typer" not in sys.modules
        import shmreplay.cli.commands
        assert not {"psutil", "rich.progress", "shmreplay.cli.status"} & set(sys.modules)
    """
    run_python(code)


@pytest.mark.parametrize("command", [[], ["peek"], ["export"]])
def test_the_help_shows_no_value_beside_a_flag(command):
    flags = [line for line in run(*command, "--help").splitlines() if " --" in line]
    assert flags and not any("bool" in line.lower() for line in flags)
