import pytest
from core_support import waiters
from support import audit, wait_until

from shmreplay import Server
from shmreplay.storage import Memmap, SharedMemory


@pytest.fixture(scope="module", params=["shared_memory", "memmap"])
def storage(request, tmp_path_factory):
    if request.param == "memmap":
        return Memmap(tmp_path_factory.mktemp("memmap"))
    return SharedMemory()


@pytest.fixture(scope="module")
def shared_server(request, storage):
    """One server for the `TABLES` of a whole test module, on each storage."""
    with Server([table.replace(storage=storage) for table in request.module.TABLES]) as server:
        yield server


@pytest.fixture
def empty(shared_server):
    """`empty(name)` is a seeded handle of that table, emptied. It is audited after the test."""
    names = set()

    def attach(name):
        names.add(name)
        handle = shared_server.attach(name, seed=0)
        handle.reset()
        wait_until(lambda: not waiters(handle))  # an earlier test may have killed one
        return handle

    yield attach
    for name in names:
        assert audit(shared_server.attach(name)) == []
