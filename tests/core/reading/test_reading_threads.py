"""Several threads read a large batch: it is the same as with one, and the process stays safe."""

import os
import signal
import subprocess
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from pixel_scenes import frames
from support import NUMBER, audit, make_table, python_command, run_python, usage, wait_until

from shmreplay import Server, Spec, Transitions, Windows, _core

SHAPE = (96, 96)
PIXELS = Spec(SHAPE, "uint8")
ITEM = {"pixels": PIXELS, "again": PIXELS, "number": NUMBER}
STEPS = 300
LAYOUTS = {
    "plain": {"signature": ITEM},
    "mutable": {"signature": ITEM, "mutable": ["again"]},
    "windows": {"signature": ITEM, "items": Windows(5, pad=True)},
    "stacks": {
        "signature": {"observation": PIXELS, "action": NUMBER},
        "items": Transitions(3, frame_stack=4, frame_padding="zero", future=[""]),
    },
    "interleaved": {
        "signature": {"observation": Spec((*SHAPE, 4), "uint8"), "action": NUMBER},
        "items": Transitions(2, frame_stack=4, stack_axis=-1),
    },
}
NAMES = [f"{layout} {how}" for layout in LAYOUTS for how in ("raw", "compressed")]


def pixels(numbers):
    return frames(numbers, shape=SHAPE)


def items(numbers):
    return {"pixels": pixels(numbers), "again": pixels(numbers + 1), "number": numbers}


def fill(table, layout):
    if layout in ("plain", "mutable"):
        table.extend(items(np.arange(STEPS)))
        return
    with table.stream() as stream:
        for number in range(STEPS):
            is_last = number % 50 == 49
            if layout == "windows":
                stream.append(items(np.array(number)))
                if is_last:
                    stream.end_episode()
                continue
            seen, following = pixels([number, number + 1])
            if layout == "interleaved":
                seen, following = (
                    np.stack(pixels(range(n, n + 4)), -1) for n in (number, number + 1)
                )
            if number % 50 == 0:
                stream.start(seen)
            stream.step(number, 1.0, following, is_last, False)


@pytest.fixture(scope="module")
def server():
    def table(name):
        layout, how = name.split()
        return make_table(name, max_size=STEPS, compress=how == "compressed", **LAYOUTS[layout])

    with Server([table(name) for name in NAMES]) as running:
        for name in NAMES:
            fill(running.attach(name), name.split()[0])
        yield running


@pytest.fixture(autouse=True)
def usual_threads():
    yield
    _core.force_thread_count(0)


PRELUDE = f"""
import os, signal, sys, threading, time
from pathlib import Path
sys.path[:0] = {[str(Path(__file__).parents[1]), str(Path(__file__).parents[2])]}
import numpy as np
import shmreplay
from pixel_scenes import frames
from shmreplay import _core

def workers():
    tasks = Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text() == "shmreplay-read\\n"]

def attach(name="plain compressed"):
    return shmreplay.attach(f"{{sys.argv[1]}}/{{name}}")

def check(table, size=256):
    data = table.sample(size).data
    assert np.array_equal(data["pixels"], frames(data["number"], shape={SHAPE}))
"""


def program(code, threads=3):
    return f"{PRELUDE}\n_core.force_thread_count({threads})\n{textwrap.dedent(code)}"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [1, 37, 700])
def test_any_number_of_threads_gives_the_same_seeded_batch(server, name, size):
    def batch(name, threads):
        _core.force_thread_count(threads)
        return server.attach(name, seed=size).sample(size).data

    expected = batch(name, 1)
    for threads in (2, 5):
        np.testing.assert_equal(batch(name, threads), expected)
    if name.startswith("interleaved"):
        for field, steps in (("observation", 0), ("next_observation", 2)):
            first = np.minimum(expected["action"] + steps, expected["action"] // 50 * 50 + 50)
            stacks = np.moveaxis(pixels(first[:, None] + np.arange(4)), 1, -1)
            assert np.array_equal(expected[field], stacks)
    elif name.startswith(("plain", "mutable")):
        np.testing.assert_equal(expected, items(expected["number"]))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("signature", [None, Spec((None, *SHAPE), "uint8")])
def test_threads_read_leaves_of_varying_size(signature, compress):
    _core.force_thread_count(3)
    clips = [pixels(range(number, number + 1 + number % 5)) for number in range(200)]
    with Server([make_table("clips", signature, 200, compress=compress)]) as running:
        table = running.attach("clips")
        read = table.get(table.extend(clips)).data
    assert all(np.array_equal(one, other) for one, other in zip(read, clips, strict=True))


def test_callers_on_several_threads_each_get_their_own_batch(server):
    _core.force_thread_count(3)
    written, right = pixels(range(STEPS)), []

    def read(name):
        table = server.attach(name)
        for _ in range(30):
            data = table.sample(128).data
            right.append(np.array_equal(data["pixels"], written[data["number"]]))

    threads = [threading.Thread(target=read, args=[name]) for name in NAMES[:4]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 120


def test_each_distinct_leaf_is_decoded_once(server):
    code = """
        import watched_zstd
        decoded = watched_zstd.calls["decode"]
        for name in ("plain compressed", "interleaved compressed"):
            table = attach(name)
            keys = table.keys()[-40:]
            counts = []
            for batch in (keys, np.tile(keys, 20)):
                decoded.clear()
                table.get(batch)
                counts.append(len(decoded))
            print(*counts)
    """
    assert run_python(program(code), server.name).stdout.split() == ["80", "80", "44", "44"]


def test_an_error_in_a_worker_reaches_the_caller_and_the_next_batch_is_right(server):
    code = """
        import watched_zstd
        failed = threading.Event()

        def fail_in_workers():
            if threading.get_native_id() == os.getpid():
                return not failed.wait(60)
            failed.set()
            return True

        table = attach()
        watched_zstd.hooks["decode"] = fail_in_workers
        try:
            table.sample(256)
        except ValueError as error:
            print(failed.is_set(), error)
        watched_zstd.hooks.clear()
        check(table)
    """
    assert "True compressed data is damaged" in run_python(program(code), server.name).stdout
    assert audit(server.attach("plain compressed")) == []


def test_small_batches_start_no_thread_and_idle_threads_do_not_run(server):
    code = """
        check(attach(), 2)
        check(attach("plain raw"), 16)
        assert not workers()
        check(attach("plain raw"))
        assert len(workers()) == 2

        def states():
            return [(task / "status").read_text().split("State:")[1] for task in workers()]

        def switches():
            return [state[state.index("voluntary_ctxt"):] for state in states()]

        while not all(state.split()[0] == "S" for state in states()):
            time.sleep(0.01)
        time.sleep(0.05)
        before = switches()
        time.sleep(0.3)
        assert switches() == before
    """
    run_python(program(code), server.name)


@pytest.mark.parametrize(
    ("value", "most"), [(None, 8), ("1", 1), ("1,4", 1), ("24", 24), ("", 8), ("0", 8), ("all", 8)]
)
def test_the_count_follows_the_affinity_and_omp_num_threads(value, most):
    code = """
        print(_core.thread_count())
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(_core.thread_count())
    """
    environment = {name: text for name, text in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment |= {} if value is None else {"OMP_NUM_THREADS": value}
    counts = run_python(program(code, threads=0), env=environment).stdout.split()
    assert counts == [str(min(most, len(os.sched_getaffinity(0)))), "1"]


def test_workers_keep_to_the_callers_processors(server):
    code = """
        check(table := attach())
        os.sched_setaffinity(0, allowed := {max(os.sched_getaffinity(0))})
        check(table)
        assert [os.sched_getaffinity(int(task.name)) for task in workers()] == [allowed] * 2
    """
    run_python(program(code), server.name)


def test_a_fork_amid_reads_leaves_both_processes_their_own_threads(server):
    code = """
        table, done = attach(), threading.Event()

        def read():
            while not done.is_set():
                table.sample(512)

        (reader := threading.Thread(target=read)).start()
        for _ in range(8):
            check(table)
            if (child := os.fork()) == 0:
                check(table)
                os._exit(len(workers()))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        done.set()
        reader.join()
        check(table)
        assert len(workers()) == 2
    """
    run_python(program(code), server.name)


def test_ctrl_c_reaches_the_caller_and_never_a_worker(server):
    code = """
        check(table := attach())
        for task in workers():
            blocked = int((task / "status").read_text().split("SigBlk:")[1].split()[0], 16)
            assert all(blocked >> number - 1 & 1 for number in (signal.SIGINT, signal.SIGTERM))
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(10):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.005)
                while True:
                    table.sample(512)
            except KeyboardInterrupt:
                check(table)
    """
    run_python(program(code), server.name)


def test_the_interpreter_exits_amid_a_read(server):
    code = """
        table, begun = attach(), threading.Event()

        def read():
            while True:
                table.sample(2048)
                begun.set()

        threading.Thread(target=read, daemon=True).start()
        begun.wait()
    """
    assert run_python(program(code), server.name).stderr == ""


def test_a_kill_amid_a_read_gives_its_rows_back(server):
    code = """
        import watched_zstd

        def die_in_a_worker():
            if threading.get_native_id() != os.getpid():
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(60)

        watched_zstd.hooks["decode"] = die_in_a_worker
        attach().sample(256)
    """
    table = server.attach("plain compressed")
    before = usage(table)["rows_in_use"]
    command = python_command(program(code), server.name)
    assert subprocess.run(command, timeout=100).returncode == -signal.SIGKILL
    fill(table, "plain")
    wait_until(lambda: usage(table)["rows_in_use"] == before)


def test_a_process_that_cannot_start_threads_reads_alone(server):
    code = """
        import ctypes
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(256)

        def set_stack_size(size):
            libc.pthread_attr_init(attributes)
            libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size))
            assert libc.pthread_setattr_default_np(attributes) == 0

        table = attach()
        set_stack_size(1 << 60)
        check(table)
        assert not workers()
        set_stack_size(1 << 20)
        while not workers():
            check(table)
    """
    run_python(program(code), server.name)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
def test_a_worker_that_keeps_the_caller_waiting_is_left_out_for_a_while(server):
    code = """
        import watched_zstd
        helped, has_begun = [], threading.Event()

        def stall_the_worker_once():
            if threading.get_native_id() == os.getpid():
                return not has_begun.wait(60)
            if not has_begun.is_set():
                has_begun.set()
                time.sleep(0.3)
            helped.append(time.monotonic())
            return False

        watched_zstd.hooks["decode"] = stall_the_worker_once
        check(table := attach())
        first = len(helped)
        while len(helped) == first:
            check(table)
        assert helped[first] - helped[first - 1] > 0.9
    """
    run_python(program(code, threads=0), server.name, env=os.environ | {"OMP_NUM_THREADS": "2"})
