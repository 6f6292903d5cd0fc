"""A server's life, and finding its tables by name."""

import contextlib
import gc
import json
import logging
import os
import re
import signal
import stat
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from core_support import (
    FORK,
    blocked,
    forked,
    in_fork,
    in_thread,
    running,
    stop_while_it_holds_the_lock,
)
from support import (
    NUMBER,
    has_ended,
    make_table,
    replace_text,
    retry_if_stalled,
    run_python,
    usage,
    wait_until,
    with_own_mounts,
)

import shmreplay
from shmreplay import Server, ServerStoppedError, Spec, Table, TableNotFoundError
from shmreplay.coordinator import registry
from shmreplay.server import MOST_TABLES
from shmreplay.storage import Memmap, SharedMemory


@contextlib.contextmanager
def owned_server(table, name=None, storage=None, last_act=signal.pause):
    """Another process, with its server's name and its coordinator's id.

    SIGUSR1 makes that process call `last_act`.
    """

    def own():
        os.setsid()
        server = Server([make_table(table, storage=storage)], name=name)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        sender.send((server.name, server.pid))
        signal.sigwait([signal.SIGUSR1])
        last_act()

    receiver, sender = FORK.Pipe(duplex=False)
    with receiver, forked(own) as owner:
        sender.close()
        server_name, pid = receiver.recv()
        yield owner, server_name, pid
    wait_until(lambda: has_ended(pid))


def files_of(server_name):
    return sorted(Path("/dev/shm").glob(f"*{registry.server_id(server_name)}*"))


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: has_ended(pid))


@pytest.fixture
def table_name(server_name):
    """A name that no other server on this machine uses."""
    return f"table of {server_name}"


def test_a_server_is_a_private_process_and_stop_frees_all_of_it(storage):
    with Server([make_table(storage=storage)]) as server:
        folder = getattr(storage, "directory", None)
        data_files = list(Path(folder).iterdir()) if folder else []
        assert len(data_files) == (2 if folder else 0)
        files = files_of(server.name) + data_files
        assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
        coordinator = psutil.Process(server.pid)
        assert coordinator.parent().ppid() == os.getpid()
        descriptors = Path(f"/proc/{server.pid}/fd").iterdir()
        assert not any("socket" in os.readlink(fd) for fd in descriptors if int(fd.name) > 2)
        assert server.restored_from is None
        waiting = in_thread(server.wait)
        with pytest.raises(TableNotFoundError, match=r"no table 'typo'; it has \['replay'\]"):
            server.attach("typo")
        assert not waiting.done()
    waiting.result(30)
    assert not coordinator.is_running()
    assert not any(file.exists() for file in files)
    server.stop()
    with pytest.raises(ServerStoppedError):
        server.attach("replay")


def test_inserts_and_samples_need_nothing_from_the_coordinator(serve):
    server = serve(make_table(max_size=100_000))
    table = server.attach("replay")
    os.kill(server.pid, signal.SIGSTOP)
    table.extend(np.arange(100_000))
    assert len(table.sample(10).data) == 10
    server.stop()
    assert files_of(server.name) == []


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_every_call_raises_soon_after_the_server_has_ended(serve, ending):
    def end_beside_waiters():
        server = serve(*(Table.queue(name, 1, signature=NUMBER) for name in ("full", "empty")))
        full, empty = server.attach("full"), server.attach("empty")
        key = full.insert(1)
        waits = [blocked(full, full.insert, 2), blocked(empty, empty.sample, 1)]
        server.stop() if ending == "stop" else kill(server.pid)
        for wait in waits:
            assert isinstance(wait.exception(2), ServerStoppedError)
        return server, full, empty, key

    server, full, empty, key = retry_if_stalled(end_beside_waiters, 2)
    for call, *arguments in [
        (empty.insert, 1),
        (empty.extend, [1]),
        (empty.reserve().__enter__,),
        (full.sample, 1),
        (full.borrow, 1),
        (next, full.batches(1)),
        (full.update_priorities, key, 1),
        (full.delete, key),
        (full.get, [key]),
        (full.keys,),
        (full.finish,),
        (full.reset,),
        (len, full),
        (getattr, full, "info"),
    ]:
        with pytest.raises(ServerStoppedError, match="stopped" if ending == "stop" else "died"):
            call(*arguments)
    server.stop()
    wait_until(lambda: files_of(server.name) == [])  # another server's sweep may be at it


def test_stop_does_not_wait_for_a_stopped_lock_holder(serve):
    def update(table, keys):
        while True:
            table.update_priorities(keys, keys)

    def attempt():
        server = serve(make_table())
        table = server.attach("replay")
        with forked(update, table, np.tile(table.extend(np.arange(100)), 100)) as holder:
            stop_while_it_holds_the_lock(table, holder)
            inserting = in_thread(table.insert, 1)
            server.stop()
            assert isinstance(inserting.exception(2), ServerStoppedError)
        assert files_of(server.name) == []

    retry_if_stalled(attempt, 2)


def die_and_leave_a_fork():
    """The fork holds the coordinator's pipe open, until the coordinator has ended."""
    _, coordinator = psutil.Process().children(recursive=True)
    if os.fork():
        signal.raise_signal(signal.SIGKILL)
    wait_until(lambda: has_ended(coordinator.pid), timeout=60)
    os._exit(0)


LAST_ACTS = {
    "exit": lambda: os._exit(1),
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "end the group": lambda: os.killpg(0, signal.SIGTERM),
    "exec": lambda: os.execvp("sleep", ["sleep", "100"]),
    "leave a fork": die_and_leave_a_fork,
}


def assert_all_is_freed(name, pid, folder, end_the_owner):
    table = shmreplay.attach(f"{name}/replay")
    assert files_of(name) and list(folder.iterdir())
    end_the_owner()
    wait_until(lambda: has_ended(pid))
    assert files_of(name) == list(folder.iterdir()) == []
    with pytest.raises(ServerStoppedError):
        table.insert(1)


@pytest.mark.parametrize("act", LAST_ACTS)
def test_a_server_frees_everything_when_its_owner_ends_in_any_way(tmp_path, act):
    with owned_server("replay", None, Memmap(tmp_path), LAST_ACTS[act]) as (owner, name, pid):
        assert_all_is_freed(name, pid, tmp_path, lambda: os.kill(owner.pid, signal.SIGUSR1))


def test_a_server_frees_everything_when_its_owners_program_ends(tmp_path):
    program = """
        import sys
        from shmreplay import Server, Table, storage
        server = Server([Table.queue("replay", 10, storage=storage.Memmap(sys.argv[1]))])
        print(server.name, server.pid, flush=True)
        sys.stdin.read()
    """
    with running(program, tmp_path) as owner:
        name, pid = owner.stdout.readline().split()
        assert_all_is_freed(name, int(pid), tmp_path, owner.stdin.close)


def test_neither_a_forked_childs_exit_nor_its_stop_nor_ctrl_c_ends_the_server():
    program = """
        import os, signal, sys
        from shmreplay import Server, Table
        signal.signal(signal.SIGINT, lambda *_: None)
        with Server([Table.queue("queue", 5)]) as server:
            if os.fork() == 0:
                server.stop()
                sys.exit()
            os.wait()
            os.killpg(0, signal.SIGINT)
            server.attach("queue").insert(1)
            print(os.getpgid(server.pid) != os.getpgid(0))
    """
    result = run_python(program, start_new_session=True)
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_a_server_outlives_its_object_and_the_thread_that_started_it():
    program = """
        import gc, os, threading, time, warnings, shmreplay
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside NumPy's threads
        thread = threading.Thread(target=shmreplay.Server, args=([shmreplay.Table.queue("q", 5)],))
        thread.start()
        thread.join()
        gc.collect()
        queue = shmreplay.attach("q", timeout=0)
        for _ in range(2):  # the coordinator looks at its owner between two reapings
            if (child := os.fork()) == 0:
                queue.insert(1)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            while len(queue) and child in [pid for pid, *_ in queue._attached().core.clients()]:
                time.sleep(0.005)
        queue.insert(1)
    """
    assert run_python(program).stderr == ""


def test_an_attachers_exit_removes_nothing(serve):
    server = serve(make_table())
    server.attach("replay").extend(np.arange(10))
    program = "import shmreplay, sys; t = shmreplay.attach(sys.argv[1]); t.borrow(1); print(len(t))"
    for _ in range(2):
        result = run_python(program, f"{server.name}/replay")
        assert (result.stdout, result.stderr) == ("10\n", "")


def test_the_next_server_sweeps_a_killed_job_and_spares_a_live_one(serve, tmp_path):
    live = serve(make_table())
    live.attach("replay").insert(7)
    live_files = files_of(live.name)
    with owned_server("replay", storage=Memmap(tmp_path)) as (owner, name, pid):
        assert files_of(name)
        kill(pid)
        kill(owner.pid)
    wait_until(lambda: not registry.is_live(registry.server_id(name)))  # with its last thread
    serve(make_table())
    wait_until(lambda: files_of(name) == [])  # at once, unless another server's sweep was first
    assert list(tmp_path.iterdir()) == []
    assert files_of(live.name) == live_files
    assert live.attach("replay").sample(1).data == 7


def test_a_live_servers_name_and_port_are_refused_until_it_stops(server_name, serve):
    first = serve(make_table(), name=server_name)
    old = first.attach("replay")
    old.insert(7)
    with pytest.raises(ValueError, match=f"{server_name}' is running, .* process {os.getpid()}"):
        serve(make_table(), name=server_name)
    with pytest.raises(ValueError, match=f"port {first.port} belongs to server '{server_name}'"):
        serve(make_table(), port=first.port)
    assert shmreplay.attach(f"{server_name}/replay").sample(1).data == 7
    first.stop()
    assert serve(make_table(), name=server_name, port=first.port).port == first.port
    assert len(shmreplay.attach(f"{server_name}/replay")) == 0
    with pytest.raises(ServerStoppedError):
        old.insert(1)


def test_a_killed_named_servers_tables_stay_until_they_are_resumed(server_name, serve):
    first = serve(make_table(), name=server_name)
    old = first.attach("replay")
    key = old.insert(7)
    kill(first.pid)
    first.stop()
    with pytest.raises(ValueError, match=r"resume=True .* `shmreplay clean`"):
        serve(make_table(), name=server_name)
    with pytest.raises(TableNotFoundError, match="has died, and resume=True"):
        shmreplay.attach(f"{server_name}/replay", timeout=0)
    second = serve(make_table(), name=server_name, resume=True)
    assert (second.restored_from, second.attach("replay").get([key]).data) == ("memory", 7)
    with pytest.raises(ServerStoppedError):
        old.insert(1)


def test_clients_carry_on_when_the_names_are_removed_under_them(serve):
    server = serve(Table.queue("queue", 1, signature=NUMBER))
    queue = server.attach("queue")
    for file in files_of(server.name):
        file.unlink()
    reading = blocked(queue, queue.sample, 1)
    in_fork(queue.insert, 7)
    assert reading.result(30).data == 7
    with pytest.raises(TableNotFoundError, match=f"'{server.name}' .* removed .* logout"):
        shmreplay.attach(f"{server.name}/queue", timeout=0)
    server.stop()
    assert files_of(server.name) == []


def test_a_table_that_could_not_fit_is_refused_with_both_byte_counts():
    program = """
        import os
        from shmreplay import OutOfSpaceError, Server, Spec, Table
        try:
            Server([Table.queue("queue", 100, signature=Spec((2**20,), "uint8"))])
        except OutOfSpaceError as error:
            print(error, os.listdir("/dev/shm"))
    """
    output = run_python(program, prefix=with_own_mounts(**{"/dev/shm": "32m"})).stdout
    needed, free = map(int, re.findall(r"(\d+) bytes", output.replace(",", "")))
    assert 100 * 2**20 < needed < 120 * 2**20
    assert 31 * 2**20 < free <= 32 * 2**20
    assert "--shm-size" in output
    assert output.endswith(" []\n")


def test_preallocate_takes_a_full_tables_memory_at_the_start_and_the_default_does_not(serve):
    lazy = make_table("lazy", Spec((1024,), "uint8"), 50_000)
    server = serve(lazy, lazy.replace("eager", storage=SharedMemory(preallocate=True)))
    assert usage(server.attach("lazy"))["rows_bytes"] < 20_000 * 1024
    assert usage(server.attach("eager"))["rows_bytes"] >= 50_000 * 1024


def test_a_memmap_folder_that_cannot_be_made_is_named_and_nothing_is_left(tmp_path, server_name):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file/folder"):
        Server([make_table(storage=Memmap(tmp_path / "file/folder"))], name=server_name)
    assert files_of(server_name) == []


def test_the_most_tables_that_a_server_holds_fit_the_usual_limit_on_open_files():
    program = """
        from shmreplay import Server, Spec, Table
        from shmreplay.server import MOST_TABLES
        names = [str(number) for number in range(MOST_TABLES)]
        with Server([Table.queue(name, 1, signature=Spec((), "int8")) for name in names]) as server:
            for name in names:
                server.attach(name).insert(1)
            print(sum(len(server.attach(name)) for name in names))
    """
    result = run_python(program, prefix=["sh", "-c", 'ulimit -S -n 1024 && exec "$@"', "sh"])
    assert int(result.stdout) == MOST_TABLES


def test_handles_and_servers_leave_no_descriptor_or_mapping_behind():
    def held():
        gc.collect()
        process = psutil.Process()
        mappings = [m for m in process.memory_maps(grouped=False) if "shmreplay." in m.path]
        return process.num_fds(), len(mappings)

    descriptors, mappings = held()
    with Server([make_table()]) as server:
        for _ in range(50):
            with shmreplay.attach(f"{server.name}/replay") as table:
                table.insert(1)
                table.borrow(1)
    descriptors_after, mappings_after = held()
    assert descriptors_after <= descriptors and mappings_after <= mappings


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("suffix", [".rows", ".json"])
def test_a_file_of_another_owner_is_refused(suffix):
    with owned_server("replay") as (_, name, _):
        (file,) = (file for file in files_of(name) if file.suffix == suffix)
        os.chown(file, 12345, -1)
        with pytest.raises(PermissionError, match="belongs to another user"):
            shmreplay.attach(f"{name}/replay", timeout=0)
        os.chown(file, 0, -1)


def test_a_server_of_another_layout_version_is_refused(table_name):
    with owned_server(table_name) as (_, name, _):
        (record,) = (file for file in files_of(name) if file.suffix == ".json")
        text = record.read_text()
        replace_text(record, json.dumps(json.loads(text) | {"layout_version": 999}))
        for address in (table_name, f"{name}/{table_name}"):
            with pytest.raises(Exception, match=r"layout version 999.*same release"):
                shmreplay.attach(address, timeout=0)
        replace_text(record, text)
        (control,) = (file for file in files_of(name) if file.suffix == ".control")
        with control.open("r+b") as header:
            header.seek(8)  # past the magic number
            header.write((999).to_bytes(4, "little"))
        with pytest.raises(Exception, match="layout version 999"):
            shmreplay.attach(table_name, timeout=0)


def server_of(table):
    return re.fullmatch(r"TableHandle\('([^/]*)/.*", repr(table))[1]


def test_a_bare_name_means_the_nearest_ancestors_server(table_name, serve):
    with owned_server(table_name):
        own = serve(make_table(table_name))
        assert server_of(shmreplay.attach(table_name)) == own.name
        assert server_of(in_fork(in_fork, shmreplay.attach, table_name)) == own.name

        def serve_a_nearer_one():
            with Server([make_table(table_name)]) as nearer:
                return nearer.name, server_of(in_fork(shmreplay.attach, table_name))

        nearer, found = in_fork(serve_a_nearer_one)
        assert found == nearer


def test_a_bare_name_falls_back_on_the_only_unnamed_server(table_name, server_name, caplog):
    with owned_server(table_name, server_name):
        with pytest.raises(TableNotFoundError, match=f"live tables .*'{server_name}/{table_name}'"):
            shmreplay.attach(table_name, timeout=0)
        with owned_server(table_name) as (_, first, _):
            with caplog.at_level(logging.INFO, "shmreplay"):
                assert server_of(shmreplay.attach(table_name)) == first
            assert first in caplog.text
            with owned_server(table_name) as (_, second, _):
                with pytest.raises(TableNotFoundError, match="several servers") as caught:
                    shmreplay.attach(table_name)
                assert all(f"{name}/{table_name}" in str(caught.value) for name in (first, second))


def test_the_variable_names_a_server_and_confines_bare_names(server_name, serve, monkeypatch):
    unnamed, _ = serve(make_table(), make_table("other")), serve(make_table())
    with pytest.raises(TableNotFoundError, match="several servers"):
        shmreplay.attach("replay")
    monkeypatch.setenv("SHMREPLAY_SERVER", server_name)
    assert serve(make_table()).name == server_name
    assert server_of(shmreplay.attach("replay")) == server_name
    with pytest.raises(TableNotFoundError, match="SHMREPLAY_SERVER confines"):
        shmreplay.attach("other", timeout=0)
    assert server_of(shmreplay.attach(f"{unnamed.name}/other")) == unnamed.name


def test_attach_waits_for_the_table_to_appear(table_name, serve):
    began = time.monotonic()
    with pytest.raises(TableNotFoundError, match=f"found no table '{table_name}'"):
        shmreplay.attach(table_name, timeout=0.05)
    assert time.monotonic() - began >= 0.05
    attaching = in_thread(shmreplay.attach, table_name, timeout=None)
    server = serve(make_table(table_name))
    assert server_of(attaching.result(30)) == server.name


def test_names_are_text_and_never_paths(server_name, serve):
    names = ["a/b", "../../etc", " é 表\n", "x" * 1024, "A", "a"]
    server = serve(*map(make_table, names), name=f"-m .. é {server_name}")
    for number, name in enumerate(names):
        shmreplay.attach(name).insert(number)
    for number, name in enumerate(names):
        assert shmreplay.attach(f"{server.name}/{name}").sample(5).data.tolist() == [number] * 5
