"""A Memmap table on an ext4 file system that runs out of room."""

import subprocess

import pytest
from support import run_python

pytestmark = pytest.mark.slow

FILL_THE_DISK = """
        import os, sys
        import numpy as np
        import pytest
        from shmreplay import *

        folder, free_bytes = sys.argv[1], int(sys.argv[2])
        table = Table("replay", selectors.Uniform(), selectors.Fifo(), 10_000,
                      rate_limiters.MinSize(1), signature=Spec((4096,), "uint8"),
                      storage=storage.Memmap(folder))
        with Server([table]) as server:
            replay = server.attach("replay")
            room = os.statvfs(folder)
            with open(f"{folder}/other", "wb") as other:
                os.posix_fallocate(other.fileno(), 0, room.f_bavail * room.f_frsize - free_bytes)
            with pytest.raises(OutOfSpaceError, match="make room on that disk"):
                for _ in range(100):
                    replay.extend(np.ones((100, 4096), np.uint8))
            assert replay.get(replay.keys()).data.all()
"""


@pytest.fixture
def on_own_disk(tmp_path):
    """A command prefix that mounts a new ext4 image on tmp_path/disk, for that command alone."""
    image, folder = tmp_path / "image", tmp_path / "disk"
    folder.mkdir()
    script = f"mkfs.ext4 -qF -m0 -b4096 '{image}' 64M && mount -o loop '{image}' '{folder}'"
    prefix = ["unshare", "-m", "sh", "-c", script + ' && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("a disk image cannot be mounted here")
    return prefix


@pytest.mark.parametrize("free_bytes", [3_000_000, 5_400_000])
def test_room_that_ends_within_a_huge_page_is_an_error_and_no_sigbus(
    on_own_disk, tmp_path, free_bytes
):
    result = run_python(FILL_THE_DISK, tmp_path / "disk", free_bytes, prefix=on_own_disk)
    assert result.returncode == 0, result.stderr
