import pytest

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
