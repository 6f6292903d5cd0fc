"""A full /dev/shm, closed standard descriptors, locked memory and PID namespaces."""

import contextlib
import os
import subprocess

import psutil
import pytest
from support import audit, make_table, python_command, run_python, wait_until, with_own_mounts

from shmreplay import DeadlineExceededError, Spec, Windows

PRELUDE = """
        import contextlib, os, shutil, sys
        import numpy as np
        from shmreplay import *

        FIXED, VARIABLE = Spec((250,), "int32"), Spec((None,), "int32")

        def items(first, count):
            return np.repeat(np.arange(first, first + count, dtype="int32")[:, None], 250, axis=1)

        def numbers(data):
            data = np.array(data).reshape(-1, 250)
            assert (data == data[:, :1]).all()
            return data[:, 0].tolist()

        def used():
            return shutil.disk_usage("/dev/shm").used
"""
FULL = {
    "blobs": "[Table.queue('a', 100_000, signature=VARIABLE)]",
    "several": """[
            Table.queue("a", 20_000, signature=FIXED, items=Windows(1)),
            Table.queue("b", 20_000, signature=VARIABLE, items=Windows(1)),
            Table.queue("c", 20_000, signature=FIXED),
        ]""",
}


@pytest.mark.parametrize("case", FULL)
def test_every_acknowledged_item_gets_out_of_a_full_dev_shm(tmp_path, case):
    code = """
        from shmreplay import checkpoint
        from shmreplay.cli import export

        def take_the_rest():
            with open("/dev/shm/other", "ab", buffering=0) as other, contextlib.suppress(OSError):
                while True:
                    other.write(bytes(4096))

        def writer_of(handle):
            return handle.stream() if handle._attached().config.items else handle

        folder, tables = sys.argv[1], eval(sys.argv[2])
        checkpointer = checkpointers.DefaultCheckpointer(f"{folder}/last", every=3600)
        server = Server(tables, name="job", checkpointer=checkpointer)
        with open("/dev/shm/other", "wb") as other:  # a table that could not fit does not start
            os.posix_fallocate(other.fileno(), 0, 52 << 20)
        handles = {table.name: server.attach(table.name) for table in tables}
        writers = {name: writer_of(handle) for name, handle in handles.items()}
        counts = dict.fromkeys(handles, 0)
        while writers:
            for name, writer in list(writers.items()):
                try:
                    counts[name] += len(writer.extend(items(counts[name], 100), timeout=0))
                except OutOfSpaceError as error:
                    counts[name] += len(error.keys)
                    del writers[name]
        assert sum(counts.values()) > 3_000, counts

        take_the_rest()
        for name, handle in handles.items():
            handle.save(f"{folder}/{name}")
            assert len(checkpoint.Checkpoint(f"{folder}/{name}").table()) == counts[name]
            take_the_rest()
            export.run(f"job/{name}", None, export.Path(folder, f"{name}.npz"), force=False)
            assert numbers(np.load(f"{folder}/{name}.npz")["data"]) == list(range(counts[name]))
            take_the_rest()
        os.kill(server.pid, 9)
        server.wait()
        take_the_rest()
        server = Server(tables, name="job", resume=True, checkpointer=checkpointer)
        for table in tables:
            take_the_rest()
            handle = server.attach(table.name)
            assert numbers(handle.sample(1000).data) == list(range(1000))
            writer_of(handle).extend(items(counts[table.name], 500))
        take_the_rest()
        server.stop()

        os.remove("/dev/shm/other")
        with Server(tables, checkpointer=checkpointer) as server:
            for name, count in counts.items():
                handle = server.attach(name)
                assert numbers(handle.get(handle.keys()).data) == list(range(1000, count + 500))
    """
    prefix = with_own_mounts(**{"/dev/shm": "64m"})
    run_python(PRELUDE + code, tmp_path, FULL[case], prefix=prefix)


def test_a_stopped_table_that_is_still_referenced_leaves_room_for_the_next():
    code = """
        kept = []
        for signature in (VARIABLE, FIXED):
            with Server([Table.queue("queue", 40_000, signature=signature)]) as server:
                handle = server.attach("queue")
                handle.extend(items(0, 40_000))
                kept.append((handle, handle.batches(1), handle.borrow(3)))
            assert used() < 8 << 20, used()
        for _, _, views in kept:
            assert numbers(np.array([view.data for view in views])) == [0, 1, 2]
    """
    run_python(PRELUDE + code, prefix=with_own_mounts(**{"/dev/shm": "64m"}))


def test_a_load_that_finds_no_room_fixes_no_signature(tmp_path):
    code = """
        signatures = {"big": VARIABLE, "new": "infer"}
        tables = [Table.queue(name, 9000, signature=signatures[name]) for name in signatures]
        with Server(tables) as server:
            big, new = server.attach("big"), server.attach("new")
            big.extend(items(0, 9000))
            big.save(sys.argv[1])
            try:
                new.load(sys.argv[1])
            except OutOfSpaceError:
                assert (new.signature, len(new)) == (None, 0)
                new.insert({"other": 1.5})
                print(new.sample(1).data["other"].tolist())
    """
    prefix = with_own_mounts(**{"/dev/shm": "20m"})
    assert run_python(PRELUDE + code, tmp_path, prefix=prefix).stdout == "[1.5]\n"


def test_a_client_without_standard_descriptors_writes_no_output_into_the_table(serve, tmp_path):
    server = serve(make_table(signature=Spec((None,), "int64"), items=Windows(1)))
    code = """
        import contextlib, os, sys
        import shmreplay

        def use_and_print(table):
            table.stream().append([7])
            views = table.borrow(1)
            for descriptor in range(3):
                with contextlib.suppress(OSError):
                    os.write(descriptor, b"output" * 1000)
            assert table.sample(1).data[0][0].tolist() == [7]

        table = shmreplay.attach(sys.argv[1])
        use_and_print(table)
        if os.fork() == 0:  # a daemon closes them later, and the core opens its own anew
            os.closerange(0, 3)
            use_and_print(table)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run_python(code, f"{server.name}/replay", prefix=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"])
    table = server.attach("replay")
    assert len(table) == 2 and audit(table) == []


def test_a_client_that_locks_its_memory_takes_only_what_the_table_uses():
    code = """
        import ctypes

        CURRENT, FUTURE = 1, 2
        limiter = rate_limiters.MinSize(1)
        tables = [
            Table(name, selectors.Prioritized(1), selectors.Fifo(), 99_000, limiter, signature=spec)
            for name, spec in (("rows", FIXED), ("blobs", VARIABLE))
        ]
        with Server(tables) as server:
            if ctypes.CDLL(None).mlockall(FUTURE):
                sys.exit(print("not allowed"))
            handles = [attach(table.name) for table in tables]
            for first in (0, 1000):
                views = []
                for handle in handles:
                    handle.extend(items(first, 1000))
                    views += handle.borrow(2)
                    assert numbers(handle.get(handle.keys()).data) == list(range(first + 1000))
                print(used())
                assert ctypes.CDLL(None).mlockall(CURRENT | FUTURE) == 0
                print(used())
    """
    if "asan" in open("/proc/self/maps").read():  # noqa: SIM115
        pytest.skip("AddressSanitizer ignores mlockall")
    if os.geteuid():
        pytest.skip("only root may lock that much address space")
    output = run_python(PRELUDE + code, prefix=with_own_mounts(**{"/dev/shm": "256m"})).stdout
    if output == "not allowed\n":
        pytest.skip("memory cannot be locked here")
    assert max(map(int, output.split())) < 32 << 20


CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
BUSY = """
    import sys, numpy as np, shmreplay
    table = shmreplay.attach(sys.argv[1])
    table.insert(int(sys.argv[2]))
    keys = np.tile(table.keys(), 1000)
    print(flush=True)
    while True:
        table.update_priorities(keys, np.ones(len(keys)))
"""


@contextlib.contextmanager
def busy_container(table, item):
    """Gives process 1 of a new PID namespace, as this one knows it."""
    command = [*CONTAINER, *python_command(BUSY, table, item)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as container:
        try:
            assert container.stdout.readline() == b"\n"
            yield psutil.Process(container.pid).children()[0]
        finally:
            container.kill()


def test_a_lock_holder_in_another_pid_namespace_is_waited_for_until_it_is_killed(serve):
    if subprocess.run([*CONTAINER, "true"], capture_output=True).returncode:
        pytest.skip("PID namespaces are not allowed here")
    server = serve(make_table())
    table, name = server.attach("replay"), f"{server.name}/replay"
    core = table._attached().core

    def is_stopped_with_the_lock(process):
        process.resume()
        wait_until(core.lock_holder)
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        return core.lock_holder() == -1

    with busy_container(name, 1) as victim:
        wait_until(lambda: is_stopped_with_the_lock(victim))
        code = "import sys, shmreplay; shmreplay.attach(sys.argv[1]).insert(2)"
        # It is process 1 too, and must not take the holder for itself.
        with subprocess.Popen([*CONTAINER, *python_command(code, name)]) as namesake:
            try:
                with pytest.raises(
                    DeadlineExceededError, match="process 1 of another PID namespace"
                ):
                    table.insert(9, timeout=0)
                wait_until(lambda: [pid for pid, *_ in core.clients()].count(-1) == 2)
                assert namesake.poll() is None and len(table) == 1
            finally:
                victim.kill()
            assert namesake.wait(30) == 0
    table.insert(3)
    assert table.get(table.keys()).data.tolist() == [1, 2, 3]
    assert audit(table) == []
