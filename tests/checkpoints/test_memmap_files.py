"""What is particular to item data in files. The other tests run on both kinds of storage."""

import os
import re
import signal

import numpy as np
from support import make_table, run_python, with_own_mounts

from shmreplay import Spec, storage
from shmreplay.coordinator import registry

PRELUDE = """
        import os, sys
        import numpy as np
        from shmreplay import *

        def table(name, max_size, folder, signature=Spec((100_000,), "uint8")):
            return Table.queue(name, max_size, signature=signature, storage=storage.Memmap(folder))
"""


def test_a_table_can_be_larger_than_dev_shm_and_its_checkpoint_loads(tmp_path):
    code = """
        folder = sys.argv[1]
        with Server([table("replay", 400, f"{folder}/files")]) as server:
            replay = server.attach("replay")
            for n in range(400):
                replay.insert(np.full(100_000, n % 256, np.uint8))
            replay.save(f"{folder}/saved")
            replay.load(f"{folder}/saved")
            assert replay.sample(400).data[:, -1].tolist() == [n % 256 for n in range(400)]
        assert os.listdir(f"{folder}/files") == os.listdir("/dev/shm") == []
    """
    run_python(PRELUDE + code, tmp_path, prefix=with_own_mounts(**{"/dev/shm": "4m"}))


def test_a_small_disk_is_an_error_with_both_byte_counts_and_never_a_signal(tmp_path):
    code = """
        disk = sys.argv[1]
        try:
            Server([table(name, 50, f"{disk}/{name}") for name in "ab"])
        except OutOfSpaceError as error:
            print(error)
        with Server([table("replay", 1000, disk, None)]) as server:
            replay = server.attach("replay")
            try:
                for n in range(1000):
                    replay.insert(np.full(100_000, n, np.uint8))
            except OutOfSpaceError as error:
                print(error)
            assert [item[-1] for item in replay.sample(n).data] == list(range(n)) and n > 50
            replay.insert(np.zeros(100_000, np.uint8))
    """
    result = run_python(PRELUDE + code, tmp_path, prefix=with_own_mounts(**{str(tmp_path): "8m"}))
    together, later = result.stdout.splitlines()
    assert re.search(r"need 102\d{5} bytes .* 8388608 bytes free", together)
    assert "bytes free" in later


def test_files_that_outlive_their_record_are_swept_and_no_others(server_name, serve, tmp_path):
    table = make_table(signature=Spec((9,), "uint8"), storage=storage.Memmap(tmp_path))
    (tmp_path / "notes.rows").write_text("mine")
    dead = serve(table, name=server_name)
    dead.attach("replay").insert(np.ones(9, np.uint8))
    os.kill(dead.pid, signal.SIGKILL)
    dead.wait()
    resumable = set(tmp_path.iterdir())
    live = serve(table)
    assert len(spared := set(tmp_path.iterdir())) == 5
    # A /dev/shm with no record of either is what a restart, or another container, would see.
    code = "        Server([table('replay', 1, sys.argv[1])])"
    run_python(PRELUDE + code, tmp_path, prefix=with_own_mounts(**{"/dev/shm": "8m"}))
    assert set(tmp_path.iterdir()) == spared - resumable | {tmp_path / "notes.rows"}
    assert all(registry.server_id(live.name) in path.name for path in spared - resumable)
