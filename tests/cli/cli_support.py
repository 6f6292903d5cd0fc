"""Running the command, in this process and as a real one."""

import contextlib
import json
import signal
import subprocess
import sys

import psutil
from support import python_command, wait_until
from typer.testing import CliRunner

from shmreplay.cli.commands import app

COMMAND = [sys.executable, "-m", "shmreplay"]
HOSTILE = '[bold red]a\x1b[2J\x9b:smile:\n"b"\\\u202e[/]'
HOSTILE_SHOWN = '[bold red]a\\x1b[2J\\x9b:smile:\\n"b"\\\\u202e[/]'


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_json(*arguments):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(run(*arguments, "--json"), parse_constant=refuse)


def error_of(*arguments, code=1):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    [line] = result.stderr.splitlines()
    assert line.startswith("shmreplay: ") and line.isprintable()
    return line


def is_plain(output):
    return output.replace("\n", "").isprintable()


@contextlib.contextmanager
def running(command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **(pipes | options)) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def stopped_lock_holder(handle, name):
    """Gives the id of a process that was stopped while it held the table's lock."""
    code = """
        import sys, shmreplay
        core = shmreplay.attach(sys.argv[1])._attached().core
        while True:
            core.audit(None)
    """
    core = handle._attached().core
    with running(python_command(code, name)) as process:

        def caught():
            process.send_signal(signal.SIGCONT)
            wait_until(lambda: core.lock_holder() == process.pid)
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
            return core.lock_holder() == process.pid

        wait_until(caught)
        yield process.pid


def kill_coordinator(server):
    psutil.Process(server.pid).kill()
    server.wait()
