import contextlib
import os
import secrets
import signal

import hypothesis
import pytest
from local_tables import LocalTables
from support import audit, make_table, wait_until

from shmreplay import Server
from shmreplay.coordinator import registry

pytest_plugins = ["leftovers", "selection"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A shell ignores Ctrl-C in the jobs that it runs in the background, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Keeps Ray on the loopback address. Ray reads this as it is imported, and TorchRL imports it.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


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
def local_table():
    """As `open_table`, but far cheaper: the table has no server."""

    def make(**arguments):
        table = make_table(**arguments)
        return LocalTables(table).attach(table.name, seed=0)

    return make


@pytest.fixture
def empty(shared_server):
    """`empty(name)` is a seeded handle of that table of the module's `shared_server`, emptied.

    The table is audited after the test.
    """
    names = set()

    def attach(name):
        names.add(name)
        handle = shared_server.attach(name, seed=0)
        handle.reset()
        core = handle._attached().core
        wait_until(lambda: not core.waiters())  # an earlier test may have killed one
        return handle

    yield attach
    for name in names:
        assert audit(shared_server.attach(name)) == []


@pytest.fixture
def server_name():
    """A name that no other run uses. What a killed server leaves under it is removed."""
    name = f"test-{secrets.token_hex(6)}"
    yield name
    identity = registry.server_id(name)

    def is_removed():
        # This does nothing while the server is ending, or while another's sweep holds the name.
        registry.remove_if_dead(identity, resumable_too=True)
        return identity not in registry.identities()

    wait_until(is_removed)
