import json
import os
import signal
import sys

import pytest
from support import make_table, run_python

from shmreplay import Server
from shmreplay.coordinator.interpreter import start_interpreter
from shmreplay.storage.descriptors import open_pipe

REPORTER = """
import json, os, signal, sys
import envs
pipe = int(sys.argv[-1])
report = {
    "envs": envs.WHICH,
    "path": sys.path,
    "arguments": sys.argv[1:-1],
    "environment": dict(os.environ),
    "blocked": len(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
    "inheritable": os.get_inheritable(pipe),
}
os.write(pipe, json.dumps(report).encode())
"""


def test_a_child_has_its_parents_path_and_passes_none_of_it_on(tmp_path, monkeypatch):
    script_folder = tmp_path / "exp:1"
    script_folder.mkdir()
    (tmp_path / "envs.py").write_text("WHICH = 'of the working directory'")
    (tmp_path / "json.py").write_text("raise SystemExit(3)")
    (script_folder / "envs.py").write_text("WHICH = 'beside the script'")
    (script_folder / "reporter.py").write_text(REPORTER)
    others = [entry for entry in sys.path if os.path.isabs(entry)]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["exp:1", "a hook's name", *others])
    reading, writing = open_pipe()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        with writing:
            child = start_interpreter(
                "reporter", "-a b", descriptors=[writing.fileno()], environment=os.environ
            )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    with reading:
        report = json.load(reading)
    assert child.wait() == 0
    report["environment"].pop("LC_CTYPE", None)  # which Python sets in the C locale
    assert report == {
        "envs": "beside the script",
        "path": [str(script_folder), "a hook's name", *others],
        "arguments": ["-a b"],
        "environment": {name: value for name, value in os.environ.items() if name != "LC_CTYPE"},
        "blocked": 0,
        "inheritable": False,
    }


def test_a_server_starts_under_a_sitecustomize_that_prints_and_reads(tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; print('hello', flush=True); sys.stdin.read(); open(r'{tmp_path}/ran', 'w')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Server([make_table()]) as server:
        server.attach("replay").insert(1)
    assert (tmp_path / "ran").exists()
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", "")])
def test_a_program_with_no_interpreter_is_refused(monkeypatch, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    before = os.listdir("/proc/self/fd")
    with pytest.raises(RuntimeError, match=r"frozen program.*shmreplay serve"):
        Server([make_table()])
    assert len(os.listdir("/proc/self/fd")) <= len(before)


def test_what_is_printed_to_closed_standard_descriptors_reaches_none_of_our_files(tmp_path):
    code = """
        import contextlib, os, sys
        from shmreplay import Server, Spec, Table, attach, checkpoint

        def print_everywhere(*_):
            for number in range(3):
                with contextlib.suppress(OSError):
                    os.write(number, b"x" * 5000)
                with contextlib.suppress(FileNotFoundError):
                    assert os.readlink(f"/proc/self/fd/{number}") == os.devnull

        with Server([Table.queue("q", 4, signature=Spec((), "int64"))]) as server:
            handle = attach("q")
            handle.insert(7)
            print_everywhere()
            os.closerange(0, 3)
            checkpoint.save([handle._attached()], sys.argv[1], progress=print_everywhere)
            handle.load(sys.argv[1])
            assert handle.sample(1).data.tolist() == [7]
    """
    run_python(code, tmp_path / "saved", prefix=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"])
