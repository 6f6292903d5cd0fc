"""Checkpoints and Memmap on file systems that lack something. All but btrfs are imitated."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import run_python

PRELUDE = """
        import os, sys, threading
        import numpy as np
        from shmreplay import *
        from shmreplay import checkpoint
        from shmreplay.checkpointers import DefaultCheckpointer

        folder = sys.argv[1]
"""


@pytest.fixture(scope="module")
def run_on(tmp_path_factory):
    """`run_on(ways, code)` runs the code with a `folder` that behaves so, and gives its stdout."""
    library = tmp_path_factory.mktemp("library") / "odd.so"
    source = Path(__file__).with_name("odd_file_system.c")
    subprocess.run(["cc", "-std=gnu11", "-shared", "-fPIC", "-o", library, source], check=True)

    def run(ways, code):
        folder = tmp_path_factory.mktemp("odd")
        preloaded = f"{os.environ.get('LD_PRELOAD', '')} {library}"
        settings = {"LD_PRELOAD": preloaded, "ODD_WAYS": ways, "ODD_FOLDER": str(folder)}
        result = run_python(PRELUDE + code, folder, env=os.environ | settings)
        assert result.stderr == ""
        return result.stdout

    return run


@pytest.mark.parametrize("way", ["no-locks", "busy-rename silly-unlink"])
def test_saving_pruning_loading_and_memmap_work(run_on, way):
    code = """
        place = storage.Memmap(f"{folder}/files")
        table = Table.queue("replay", 10, signature=Spec((), "int64"), storage=place)
        checkpointer = DefaultCheckpointer(f"{folder}/series", every=3600)
        with Server([table], checkpointer=checkpointer) as server:
            replay = server.attach("replay")
            replay.insert(7)
            server.checkpoint()
            replay.load(server.checkpoint())
            outcomes = []

            def try_to_save():
                try:
                    replay.save(f"{folder}/own", timeout=0)
                except DeadlineExceededError:
                    outcomes.append("waited")

            def save_on_a_thread(*_):
                thread = threading.Thread(target=try_to_save)
                thread.start()
                thread.join()

            for _ in range(2):
                outcomes.clear()
                checkpoint.save([replay._attached()], f"{folder}/own", progress=save_on_a_thread)
                assert outcomes == ["waited"]
            replay.load(f"{folder}/own")
            assert replay.get(replay.keys()).data.tolist() == [7]
        assert not [name for name in os.listdir("/dev/shm") if ".save-" in name]
        print(*(name[:17] for name in os.listdir(f"{folder}/series") if name != ".nfs0001"))
    """
    assert run_on(way, code) == "checkpoint-000003\n"


def test_a_server_does_not_start_where_no_checkpoint_could_be_made(run_on):
    code = """
        try:
            Server([Table.queue("replay", 10)], checkpointer=DefaultCheckpointer(folder))
        except CheckpointError as error:
            print(error, os.listdir(folder))
    """
    assert run_on("no-rename", code).endswith("that can rename folders []\n")


def test_memmap_on_a_full_btrfs_raises_no_sigbus_and_older_kernels_are_refused(tmp_path):
    if os.geteuid() != 0 or not shutil.which("mkfs.btrfs"):
        pytest.skip("needs root and mkfs.btrfs")
    image, folder = tmp_path / "image", tmp_path / "disk"
    folder.mkdir()
    with open(image, "wb") as file:
        file.truncate(120 << 20)
    subprocess.run(["mkfs.btrfs", "-q", image], check=True, capture_output=True)
    script = 'mount -o loop "$1" "$2" && shift 2 && exec "$@"'
    prefix = ["unshare", "-m", "sh", "-c", script, "sh", image, folder]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("btrfs cannot be mounted here")
    code = """
        import contextlib
        from unittest import mock
        from shmreplay.storage import segments

        with mock.patch.object(segments, "kernel_version", return_value=(6, 16)):
            segments.create("elsewhere", 1, os.path.dirname(folder))
            try:
                segments.create("refused", 1, folder)
            except OSError as error:
                print(error)
        if segments.kernel_version(os.uname().release) < (6, 17):
            sys.exit()
        signature, place = Spec((10_000,), "uint8"), storage.Memmap(folder)
        with Server([Table.queue("replay", 100, signature=signature, storage=place)]) as server:
            replay = server.attach("replay")
            replay.extend(np.zeros((100, 10_000), np.uint8))
            with open(f"{folder}/hog", "wb", buffering=0) as hog:
                for lap in range(1, 4):
                    with contextlib.suppress(OSError):
                        while True:
                            hog.write(bytes(1 << 18))
                    os.fsync(hog.fileno())
                    for name in os.listdir(folder):
                        with open(f"{folder}/{name}") as file:
                            os.fsync(file.fileno())
                    assert (replay.sample(100).data == lap - 1).all()
                    replay.extend(np.full((100, 10_000), lap, np.uint8))
    """
    assert "on btrfs before Linux 6.17" in run_python(PRELUDE + code, folder, prefix=prefix).stdout
