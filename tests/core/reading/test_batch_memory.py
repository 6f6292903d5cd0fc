"""Batches reuse the memory of dropped ones, and never that of one which is still held."""

import copy
import os
import pickle
import resource
import weakref

import numpy as np
import psutil
import pytest
from core_support import in_thread
from support import make_table, run_python

from shmreplay import Episodes, Server, Spec, Transitions, mix

MIB = 1 << 20
FRAME = Spec((MIB // 4,), "uint8")


def frame(number):
    return np.full(FRAME.shape, number, np.uint8)


@pytest.fixture(scope="module")
def server():
    tables = [
        make_table("plain", FRAME),
        make_table("undeclared", None),
        make_table("episodes", FRAME, items=Episodes()),
        make_table(
            "transitions",
            {"observation": FRAME, "action": Spec((), "int64")},
            items=Transitions(frame_stack=2),
        ),
    ]
    with Server(tables) as running:
        for name in ("plain", "undeclared"):
            running.attach(name).extend([frame(number) for number in range(50)])
        with running.attach("episodes").stream() as stream:
            for number in range(10):
                stream.extend(np.stack([frame(number)] * (1 + number % 2)))
                stream.end_episode()
        with running.attach("transitions").stream() as stream:
            stream.start(frame(0))
            for number in range(20):
                stream.step(0, 0.0, frame(number), False, False)
        yield running


def page_faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


@pytest.mark.parametrize(
    "name", ["plain", "undeclared", "episodes", "transitions", "mix", "padded"]
)
@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="ASan gives small objects new pages too")
def test_batches_in_a_loop_stop_faulting(server, name):
    table = {"mix": "plain", "padded": "episodes"}.get(name, name)
    replay = server.attach(table, seed=0)
    source = mix({replay: 1}) if name == "mix" else replay
    faults = []
    for _ in range(7):
        before = page_faults()
        data = source.sample(160).data  # 40 MiB or more, which the C library would never keep
        if name == "padded":
            data.padded()
        del data
        faults.append(page_faults() - before)
    assert np.median(faults[2:]) < 15  # new memory takes 20 even in huge pages


def as_tensor(array):
    return pytest.importorskip("torch").from_numpy(array)


@pytest.mark.parametrize("hold", [lambda array: array, lambda array: array[1:, ::2], memoryview])
def test_a_batch_that_is_held_never_changes(server, hold):
    replay = server.attach("plain")
    held = hold(replay.sample(4).data)
    before = np.array(held)
    for _ in range(5):
        replay.sample(4).data[...] = 255
    np.testing.assert_array_equal(held, before)


def test_a_batch_that_a_tensor_holds_never_changes(server):
    test_a_batch_that_is_held_never_changes(server, lambda array: as_tensor(array).numpy())


def test_a_batch_is_an_array_like_any_other(server):
    data = server.attach("plain").sample(4).data
    assert type(data) is np.ndarray and data.base is None
    assert data.flags.owndata and data.flags.writeable and data.flags.aligned
    expected = data.copy()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(data)), expected)
    np.testing.assert_array_equal(copy.deepcopy(data), expected)
    data.resize((9, *FRAME.shape), refcheck=False)
    assert np.array_equal(data[:4], expected) and not data[4:].any()
    data.resize((3,), refcheck=False)
    np.testing.assert_array_equal(data, expected[0, :3])


def test_other_arrays_keep_numpys_allocator(server):
    multiarray = pytest.importorskip("numpy._core.multiarray")
    batch = server.attach("plain").sample(4).data
    assert multiarray.get_handler_name(batch) == "shmreplay_batches"
    assert multiarray.get_handler_name(batch + 1) == "default_allocator"


def test_threads_get_batches_of_their_own(server):
    def work(mark):
        replay = server.attach("plain")
        for _ in range(100):
            data = replay.sample(2).data
            data[...] = mark
            replay.sample(2)
            assert (data == mark).all()

    for working in [in_thread(work, mark) for mark in (201, 202, 203)]:
        working.result(100)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_shares_no_batch_with_its_parent(server):
    replay = server.attach("plain")
    held = replay.sample(4).data
    before = held.copy()
    if (child := os.fork()) == 0:
        try:
            del held
            replay.sample(4).data[...] = 255
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(held, before)


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="it keeps freed memory")
def test_the_memory_that_is_kept_has_a_bound(server):
    replay = server.attach("plain")
    batches = [replay.sample(160) for _ in range(12)]
    holding = psutil.Process().memory_info().rss
    del batches
    assert holding - psutil.Process().memory_info().rss >= (12 * 40 - 256) * MIB


def test_a_process_ends_while_batches_are_held_and_made(server):
    code = """
        import sys, threading, shmreplay
        replay = shmreplay.attach(sys.argv[1])
        held = replay.sample(4)
        is_busy = threading.Event()
        def work():
            while True:
                replay.sample(4)
                is_busy.set()
        threading.Thread(target=work, daemon=True).start()
        assert is_busy.wait(30)
    """
    assert run_python(code, f"{server.name}/plain").stderr == ""


def test_a_small_batch_is_used_again_only_when_nothing_refers_to_it():
    with Server([make_table("t", Spec((2,), "int64"))]) as server:
        table = server.attach("t")
        table.extend(np.arange(200).reshape(100, 2))
        held = []
        for hold in (lambda a: a, lambda a: a[1:], memoryview, np.from_dlpack) * 3:
            info, data = table.sample(8)
            held += [(hold(array), np.array(hold(array))) for array in (info.key, data)]
            del info, data
            for _ in range(3):
                table.sample(8)
        assert all(np.array_equal(kept, copy) for kept, copy in held)

        weak = weakref.ref(table.sample(8).data)
        assert all(table.sample(8).data is not weak() for _ in range(3))
        table.sample(8).data.flags.writeable = False
        assert table.sample(8).data.flags.writeable
        table.sample(8).data.resize((2, 8), refcheck=False)
        assert table.sample(8).data.shape == (8, 2)

        address = table.sample(8).data.ctypes.data
        others = [np.empty((8, 2), np.int64) for _ in range(20)]
        assert address not in [other.ctypes.data for other in others]
        assert table.sample(8).data.ctypes.data == address
