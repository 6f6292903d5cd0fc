"""What many tests share."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from shmreplay import Spec, Table, _core, rate_limiters, selectors

ROOT = Path(__file__).parent.parent
NUMBER = Spec((), "int64")


def make_table(name="replay", signature=NUMBER, max_size=100, **changes):
    """Uniform, first in first out, and sampled from one item on, but for the changes."""
    arguments = {
        "sampler": selectors.Uniform(),
        "remover": selectors.Fifo(),
        "rate_limiter": rate_limiters.MinSize(1),
    }
    return Table(name, max_size=max_size, signature=signature, **(arguments | changes))


def audit(handle):
    """The invariants that the table breaks."""
    return handle._attached().core.audit(30)


def usage(handle):
    """The table's bytes and rows in use, after released pins have been applied."""
    assert audit(handle) == []
    return handle._attached().core.usage()


def stored_steps(handle):
    """How many distinct rows the live items cover."""
    return len(_core.Snapshot(handle._attached().core, 30).rows())


def rows_in_chunks(handle, *stretches):
    """The rows of the chunks that hold stretches of steps of these lengths, each from its start."""
    size = usage(handle)["chunk_rows"]
    return sum(-(-length // size) * size for length in stretches)


def without_origins(description):
    """JSON as text, less the names of the classes that its namedtuples were made from."""
    return re.sub(r', "origin": "[^"]*"', "", json.dumps(description))


def wait_until(condition, timeout=30):
    """Returns the condition's first true value. The timeout only turns a hang into a failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def retry_if_stalled(attempt, seconds):
    """For what the product promises only of processes that are not held up for so many seconds.

    A failure that came sooner than that is real. So is one that comes five times in a row.
    """
    for attempts_left in reversed(range(5)):
        began = time.monotonic()
        try:
            return attempt()
        except (Exception, pytest.fail.Exception):
            if not attempts_left or time.monotonic() - began < seconds:
                raise


def stop_child(pid):
    """Returns once every thread of this descendant of ours has stopped."""
    os.kill(pid, signal.SIGSTOP)
    if psutil.Process(pid).ppid() == os.getpid():
        os.waitid(os.P_PID, pid, os.WSTOPPED)
        return
    threads = [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]
    wait_until(lambda: all(thread.status() == psutil.STATUS_STOPPED for thread in threads))


def replace_text(path, text):
    """Changes a file at one stroke, for a record that any other process may be reading."""
    draft = path.with_name(f"new.{path.name}")
    draft.touch(0o600)
    draft.write_text(text)
    draft.replace(path)


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run_python(code, *arguments, prefix=(), **options):
    """Runs the code in a new interpreter, which must succeed."""
    command = [*prefix, *python_command(code, *arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def with_own_mounts(**sizes_by_folder):
    """A command prefix that mounts a new tmpfs, seen by that command alone, on each folder.

    `with_own_mounts(**{"/dev/shm": "8m"})`. Skips the test where the kernel does not allow it.
    """
    mounts = "".join(
        f"mount -t tmpfs -o size={size} tmpfs '{folder}' && "
        for folder, size in sizes_by_folder.items()
    )
    namespaces = "-m" if os.geteuid() == 0 else "-rm"
    prefix = ["unshare", namespaces, "sh", "-c", mounts + 'exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    return prefix


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
