"""The server that an integration's buffer owns."""

import gc
import itertools
import os
import signal
import subprocess

import numpy as np
import psutil
import pytest
from interrupts import each_place, runs_at
from support import make_table, python_command, run_python, with_own_mounts

from shmreplay import Spec, attach
from shmreplay.coordinator import finding, registry
from shmreplay.errors import OutOfSpaceError, ServerStoppedError, TableNotFoundError
from shmreplay.private_server import PrivateServer


class Owner:
    pass


def test_only_its_full_name_finds_it_and_it_ends_with_its_owner(serve, server_name, monkeypatch):
    monkeypatch.setenv("SHMREPLAY_SERVER", server_name)
    owner = Owner()
    server = PrivateServer(owner, make_table(server_name))
    assert finding.live_server(server_name) is None
    monkeypatch.delenv("SHMREPLAY_SERVER")
    with pytest.raises(TableNotFoundError):
        attach(server_name, timeout=0)
    serve(make_table(server_name)).attach(server_name).insert(1)
    assert len(attach(server_name)) == 1
    handle = attach(f"{server.name}/{server_name}")
    assert len(handle) == 0

    del owner
    assert not psutil.pid_exists(server.pid)
    with pytest.raises(ServerStoppedError):
        handle.insert(1)


def test_it_outlasts_a_forked_owner_and_later_exit_handlers():
    code = """
        import atexit, os, sys, weakref
        from shmreplay import Table
        from shmreplay.private_server import PrivateServer

        class Owner:
            pass

        owner = Owner()
        server = PrivateServer(owner, Table.queue("jobs", 10))
        if os.fork() == 0:
            del owner
            sys.exit()
        os.wait()
        jobs = server.attach("jobs")
        jobs.insert(1)
        atexit.register(lambda: print(server.pid, len(jobs)))
    """
    result = run_python(code)
    pid, size = map(int, result.stdout.split())
    assert (size, psutil.pid_exists(pid), result.stderr) == (1, False, "")


OWNER = """
        import os, shutil, signal, sys, time
        import numpy as np
        import psutil
        from shmreplay import Spec, Table, attach
        from shmreplay.private_server import PrivateServer

        class Owner:
            pass

        def start(owner):
            server = PrivateServer(owner, Table.queue("jobs", 32, signature=Spec((2**20,), "int8")))
            server.attach("jobs").extend(np.ones((32, 2**20), "int8"))
            return server
"""


def test_its_memory_goes_when_the_whole_job_is_killed():
    code = """
        from shmreplay.coordinator import finding

        if (job := os.fork()) == 0:
            start(Owner)
            signal.raise_signal(signal.SIGSTOP)
        os.waitpid(job, os.WUNTRACED)
        [server] = finding.live_servers()
        assert len(attach(f"{server.name}/jobs")) == 32 and server.allocated_bytes() > 32 << 20
        assert finding.unlinked_servers() == []
        for member in (*psutil.Process(job).children(recursive=True)[::-1], psutil.Process(job)):
            member.kill()
        while shutil.disk_usage("/dev/shm").used > 1 << 20:
            time.sleep(0.01)
        while server.is_live():
            time.sleep(0.01)
        start(Owner).stop()
        assert os.listdir("/dev/shm") == []
    """
    run_python(OWNER + code, prefix=with_own_mounts(**{"/dev/shm": "64m"}))


@pytest.mark.parametrize("parting", ["del owner", "sys.exit()", "os.kill(os.getpid(), 9)"])
def test_it_lasts_while_a_fork_has_its_owner_and_no_longer(parting, tmp_path):
    code = f"""
        owner = Owner()
        server = start(owner)
        parted, parting = os.pipe()
        if fork := os.fork():
            {parting}
            os.close(parting)
            os.waitpid(fork, 0)  # by its id, since the coordinator may end first
            while psutil.Process().children():
                time.sleep(0.01)
            sys.exit()
        os.close(parting)
        os.read(parted, 1)
        jobs = server.attach("jobs")
        server.checkpoint()  # which only a coordinator that goes on can answer
        print(server.name, jobs.sample(1).data.all(), flush=True)
    """
    env = os.environ | {"TMPDIR": str(tmp_path)}
    # The pipes end only with the coordinator, which has them too.
    result = subprocess.run(python_command(OWNER + code), capture_output=True, text=True, env=env)
    name, outcome = result.stdout.split()
    assert (outcome, result.stderr, registry.read(registry.server_id(name))) == ("True", "", None)


def test_a_dropped_owner_in_a_cycle_makes_room(monkeypatch):
    owner = Owner()
    earlier = PrivateServer(owner, make_table())
    start = PrivateServer._start

    def start_if_alone(*arguments):
        if psutil.pid_exists(earlier.pid):
            raise OutOfSpaceError("no room for two")
        start(*arguments)

    monkeypatch.setattr(PrivateServer, "_start", start_if_alone)
    gc.disable()
    try:
        owner.itself = owner
        owner = Owner()
        server = PrivateServer(owner, make_table())
        assert len(server.attach("replay")) == 0
        del owner
        assert not psutil.pid_exists(server.pid)
    finally:
        gc.enable()


def test_the_check_for_room_can_be_skipped():
    room = os.statvfs("/dev/shm")
    too_many = 2 * room.f_blocks * room.f_frsize // 50_000
    table = make_table(signature=Spec((50_000,), "uint8"), max_size=too_many)
    owner = Owner()
    with pytest.raises(OutOfSpaceError, match="when full"):
        PrivateServer(owner, table)
    with PrivateServer(owner, table, must_fit=False) as server:
        replay = server.attach("replay")
        replay.insert(np.full(50_000, 7, "uint8"))
        assert (replay.sample(1).data == 7).all()


def held():
    return psutil.Process().children(), len(os.listdir("/proc/self/fd"))


@pytest.mark.slow
def test_ctrl_c_at_any_point_of_a_start_leaves_no_process_or_descriptor():
    table = make_table()
    PrivateServer(Owner(), table)  # for its imports
    gc.collect()
    before = held()
    for interrupt in each_place(step=7):
        owner, started = Owner(), []
        interrupt(lambda: started.append(PrivateServer(owner, table)))  # noqa: B023
        if started:
            started.pop().stop()
            del owner
        gc.collect()
        assert held() == before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_of_a_collection_leaves_no_process():
    before = psutil.Process().children()
    for place in itertools.count(step=3):
        owners = [Owner()]
        PrivateServer(owners[0], make_table())
        was_reached = runs_at(place, lambda: signal.raise_signal(signal.SIGINT), owners.clear)
        assert psutil.Process().children() == before
        if not was_reached:
            break
    assert place > 20
