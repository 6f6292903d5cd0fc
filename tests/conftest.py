import contextlib
import os
import secrets

import hypothesis
import psutil
import pytest
from support import make_table, wait_until

from shmreplay import Server
from shmreplay.coordinator import registry

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

RUN_VARIABLE = "SHMREPLAY_TEST_RUN"
# These belong to multiprocessing, and end with the interpreter.
STANDING_PROCESSES = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")


@pytest.fixture(scope="session", autouse=True)
def leaves_nothing():
    """Every process of this run inherits a mark, by which one that is left over is found."""
    os.environ.pop("SHMREPLAY_SERVER", None)
    os.environ[RUN_VARIABLE] = mark = secrets.token_hex(8)
    before = segments()
    yield
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not marked_processes(mark), timeout=10)
    assert marked_processes(mark) == []
    others = [registry.server_id(server.name) for server in registry.scan() if server.is_live()]
    assert [name for name in segments() - before if not any(o in name for o in others)] == []


def segments():
    return {name for name in os.listdir("/dev/shm") if registry.user_prefix() in name}


def marked_processes(mark):
    commands = [
        " ".join(process.info["cmdline"] or ())
        for process in psutil.process_iter(["environ", "cmdline"])
        if (process.info["environ"] or {}).get(RUN_VARIABLE) == mark
    ]
    return [line for line in commands if not any(name in line for name in STANDING_PROCESSES)]


@pytest.fixture
def serve():
    """`serve(*tables, **options)` starts a server that ends with the test."""
    with contextlib.ExitStack() as servers:
        yield lambda *tables, **options: servers.enter_context(Server(list(tables), **options))


@pytest.fixture
def open_table(serve):
    """Takes the arguments of `make_table`, and gives a seeded handle."""

    def start(**arguments):
        table = make_table(**arguments)
        return serve(table).attach(table.name, seed=0)

    return start


@pytest.fixture
def server_name():
    """A name that no other run uses. What a killed server leaves under it is removed."""
    name = f"test-{secrets.token_hex(6)}"
    yield name
    identity = registry.server_id(name)
    wait_until(lambda: not registry.is_live(identity))
    registry.remove_if_dead(identity, resumable_too=True)
