"""A process whose daemon threads are inside the core ends as if they were not."""

import subprocess

import pytest
from support import make_table, python_command

from shmreplay import Server, Spec, Windows

VECTOR = Spec((2000,), "float32")

PROGRAM = """
    import sys, threading, time
    import numpy as np
    import shmreplay

    class Slow:
        '''Gives up the GIL in each of the ways in which the core can call it.'''
        def __float__(self):
            time.sleep(0.001)
            return 1.0
        def __index__(self):
            time.sleep(0.001)
            return 1
        def __array__(self, *_, **__):
            time.sleep(0.001)
            return np.zeros(2000)

    plain, windows = (shmreplay.attach(f"{sys.argv[1]}/{name}") for name in ("plain", "windows"))
    stream, integers = windows.stream(), np.zeros(2000, np.int64)
    key = plain.insert(integers)
    calls = {
        "conversion": lambda: plain.insert(integers),
        "array": lambda: stream.append(Slow()),
        "priority": lambda: plain.insert(integers, Slow()),
        "timeout": lambda: plain.keys(timeout=Slow()),
        "batch size": lambda: plain.sample(Slow()),
        "cast": lambda: plain.update_priorities(np.full(10**5, key), np.ones(10**5, np.float32)),
    }

    all_are_busy = threading.Barrier(len(calls) + 1)

    def repeat(call):
        call()
        all_are_busy.wait()
        while True:
            call()

    for call in calls.values():
        threading.Thread(target=repeat, args=(call,), daemon=True).start()
    all_are_busy.wait(30)
    time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def server():
    tables = [make_table("plain", VECTOR), make_table("windows", VECTOR, items=Windows(2))]
    with Server(tables) as running:
        yield running


@pytest.mark.parametrize("attempt", range(3))
def test_daemon_threads_that_the_core_calls_back_let_their_process_exit(server, attempt):
    command = python_command(PROGRAM, server.name)
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
