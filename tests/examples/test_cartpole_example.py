"""The main job, examples/cartpole_dqn.py."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import ROOT, has_ended, wait_until

from shmreplay.coordinator import registry

pytest.importorskip("gymnasium")


@contextlib.contextmanager
def training(*arguments):
    """The job, once it has begun to learn. When it has ended, nothing of it may be left."""
    command = [sys.executable, ROOT / "examples/cartpole_dqn.py", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as job:
        try:
            server = re.search(r"<ReplayBuffer (.*)/", job.stdout.readline())[1]
            assert "updates" in job.stdout.readline()
            children = psutil.Process(job.pid).children(recursive=True)
            yield job
            assert job.stderr.read() == ""
            wait_until(lambda: all(has_ended(child.pid) for child in children))
        finally:
            job.kill()
    assert list(Path("/dev/shm").glob(f"*{registry.server_id(server)}*")) == []


@pytest.mark.slow
def test_the_example_learns_cartpole():
    with training() as job:
        score = re.search(r"Solved: .* averages ([\d.]+) over 20", job.stdout.read())[1]
        assert float(score) >= 195
        assert job.wait() == 0


def test_ctrl_c_ends_the_example_quietly():
    with training("--seconds", "100") as job:
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(30) == 128 + signal.SIGINT
