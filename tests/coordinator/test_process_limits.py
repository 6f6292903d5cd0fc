"""A server under `ulimit`, on a full /dev/shm, and under Ctrl-C."""

import re

import pytest
from support import run_python, with_own_mounts

pytestmark = pytest.mark.slow

PRELUDE = """
        import os, sys
        import numpy as np
        from shmreplay import *

        def windows(signature=Spec((17,), "float32"), max_bytes=None):
            limiter, place = rate_limiters.MinSize(1), storage.SharedMemory(max_bytes)
            return Table("replay", selectors.Uniform(), selectors.Fifo(), 1000, limiter,
                         signature=signature, items=Windows(4), storage=place)

        def use(table):
            with Server([table]) as server:
                replay = server.attach("replay")
                with replay.stream() as stream:
                    stream.extend(np.ones((3000, 17), np.float32))
                assert replay.sample(8).data.shape == (8, 4, 17)

        def refusal(table):
            try:
                use(table)
            except OSError as error:
                return str(error)
"""


def under(limit):
    return [
        *with_own_mounts(**{"/dev/shm": "64g"}),
        *("bash", "-c", f'ulimit {limit} && exec "$@"', "bash"),
    ]


def test_under_a_limit_on_address_space_the_default_max_bytes_fits():
    if "asan" in open("/proc/self/maps").read():  # noqa: SIM115
        pytest.skip("AddressSanitizer reserves terabytes")
    code = """
        from shmreplay.private_server import PrivateServer

        for signature in (Spec((17,), "float32"), "infer"):
            use(windows(signature))
        use(windows().replace(compress=True))
        with PrivateServer(windows, windows().replace(max_size=10**9), must_fit=False) as server:
            server.attach("replay").stream().extend(np.ones((3000, 17), np.float32))
        print(refusal(windows(max_bytes=8 << 30)))
        print(refusal(windows().replace(max_size=10**8)))
    """
    output = run_python(PRELUDE + code, prefix=under(f"-v {4 << 20}")).stdout
    too_high, too_large = output.splitlines()
    assert "`ulimit -v`" in too_high and "max_bytes" in too_high
    assert "`ulimit -v`" in too_large and "max_bytes" not in too_large


def test_under_a_limit_on_file_size_the_max_bytes_that_is_offered_works(tmp_path):
    code = """
        import resource

        message = refusal(windows())
        print(message)
        use(windows(max_bytes=int(message.split("max_bytes=")[1])))
        with Server([Table.queue("queue", 1, storage=storage.SharedMemory(4 << 20))]) as server:
            server.attach("queue").insert(np.ones(2 << 20, np.uint8))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
            try:
                server.attach("queue").save(sys.argv[1])
            except OutOfSpaceError as error:
                print(error)
        print(refusal(windows()))
        assert os.listdir("/dev/shm") == os.listdir(sys.argv[1]) == []
    """
    output = run_python(PRELUDE + code, tmp_path, prefix=under(f"-f {512 << 10}")).stdout
    offered, unsaved, hopeless = output.splitlines()
    assert "`ulimit -f` allows 536870912 bytes" in offered and "raise `ulimit -f`" in unsaved
    assert re.search(r"needs a sparse file of \d+ bytes, .*; raise it$", hopeless)


def test_the_most_memmap_tables_fit_the_usual_limit_on_open_files_and_a_lower_is_named(tmp_path):
    code = """
        import resource
        from shmreplay.server import MOST_TABLES

        folder = sys.argv[1]
        options = {"signature": Spec((), "int8"), "storage": storage.Memmap(folder, 1 << 20)}
        tables = [Table.queue(str(number), 1, **options) for number in range(MOST_TABLES)]
        with Server(tables) as server:
            for table in tables:
                server.attach(table.name).insert(1)
            server.attach("0").save(f"{folder}/saved")
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        try:
            Server(tables[:20])
        except OSError as error:
            print(error)
        assert os.listdir(folder) == ["saved"] and os.listdir("/dev/shm") == []
    """
    assert (
        "raise `ulimit -n`" in run_python(PRELUDE + code, tmp_path, prefix=under("-n 1024")).stdout
    )


def test_on_a_full_dev_shm_a_server_is_resumed_saved_exported_and_ended(tmp_path):
    code = """
        import contextlib
        from shmreplay import checkpoint
        from shmreplay.cli import export

        def fill():
            with open("/dev/shm/hog", "ab", buffering=0) as hog, contextlib.suppress(OSError):
                while True:
                    hog.write(bytes(4096))

        folder = sys.argv[1]
        table = Table.queue("queue", 100, signature=Spec((None,), "uint8"))
        server = Server([table], name="job")
        server.attach("queue").extend([[1], [2, 3]])
        server.attach("queue").save(f"{folder}/own")
        checkpointer = checkpointers.DefaultCheckpointer(folder + "/longer" * 300, every=3600)
        for _ in range(2):
            fill()
            os.kill(server.pid, 9)
            server.wait()
            server = Server([table], name="job", resume=True, checkpointer=checkpointer)
        fill()
        server.attach("queue").save(f"{folder}/own")
        export.run("job/queue", None, export.Path(folder, "out.npz"), force=False)
        server.checkpoint()
        server.attach("queue").sample(1)
        server.stop()
        assert len(checkpoint.Checkpoint(checkpointer.path).table()) == 1
        assert np.load(f"{folder}/out.npz")["data"].tolist() == [1, 2, 3]
        assert os.listdir("/dev/shm") == ["hog"]
    """
    result = run_python(PRELUDE + code, tmp_path, prefix=with_own_mounts(**{"/dev/shm": "16m"}))
    assert result.stderr == ""


def test_ctrl_c_at_any_point_of_an_attach_or_in_a_start_leaks_no_descriptor():
    code = """
        import gc, itertools, subprocess
        import shmreplay
        from shmreplay.coordinator import finding

        def is_interrupted(point, call):
            points = itertools.count()

            def trace(frame, event, _):
                if not frame.f_globals.get("__name__", "").startswith(WATCHED):
                    return None
                frame.f_trace_opcodes = True
                if next(points) == point:
                    raise KeyboardInterrupt
                return trace

            sys.settrace(trace)
            try:
                call()
            except KeyboardInterrupt:
                return True
            finally:
                sys.settrace(None)
            return False

        def walk(call):
            before = os.listdir("/proc/self/fd")
            for point in itertools.count():
                if not is_interrupted(point, call):
                    return point
                if os.listdir("/proc/self/fd") != before:
                    gc.collect()
                    assert os.listdir("/proc/self/fd") == before, point

        table = Table.queue("queue", 1)
        with Server([table]) as server:
            finding._attachments.clear()
            WATCHED = ("shmreplay.storage", "shmreplay.engine.table_files")
            assert walk(lambda: attach(f"{server.name}/queue")) > 300

        import signal

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        before = os.listdir("/proc/self/fd")
        for delay in (0.005, 0.02, 0.06):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                Server([table]).stop()
                signal.pause()
            except KeyboardInterrupt:
                assert os.listdir("/proc/self/fd") == before
    """
    run_python(PRELUDE + code)
