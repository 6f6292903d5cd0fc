"""A child that is forked beside a busy thread inherits no lock that it will wait for."""

import pytest
from support import run_python

# The thread stops inside the work until the fork has begun, and then for as long as that lets it.
BESIDE_A_THREAD = """
import os, signal, sys, threading
import numpy as np
from shmreplay import Server, Spec, Table, Transitions

call, place = sys.argv[1:3]
step = {"observation": Spec((), "float32"), "action": Spec((), "int64")}
inside, forking, forked = threading.Event(), threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)

def extend():
    with handle.stream() as stream:
        stream.extend([0, 1], [0, 0], [0, 0], [1, 2], [False, True], [False, False])

def save():
    handle.save(f"{sys.argv[3]}/{os.getpid()}")

def stop_there(frame, event, _):
    if place in f"{frame.f_code.co_filename}:{frame.f_code.co_name}" and not inside.is_set():
        inside.set()
        forking.wait()
        forked.wait(0.3)

def work():
    sys.setprofile(stop_there)
    globals()[call]()

with Server([Table.queue("t", 100, signature=step, items=Transitions())]) as server:
    handle = server.attach("t")
    thread = threading.Thread(target=work)
    thread.start()
    assert inside.wait(30)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        globals()[call]()
        os._exit(0)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0, "the child hung"
"""


@pytest.mark.parametrize(
    ("call", "place"),
    [("extend", "handle/recorded.py:__init__"), ("save", "checkpoint/__init__.py:<module>")],
)
def test_a_child_can_do_what_a_thread_was_doing_for_the_first_time(call, place, tmp_path):
    run_python(BESIDE_A_THREAD, call, place, tmp_path)
