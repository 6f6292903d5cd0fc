"""A pytest plugin that keeps workers' servers apart, and fails a run that leaves any behind."""

import contextlib
import ctypes
import os
import secrets
import shutil

import psutil
import pytest
from support import wait_until

from shmreplay.coordinator import registry

RUN_VARIABLE = "SHMREPLAY_TEST_RUN"
# These belong to multiprocessing, and end with the interpreter.
STANDING_PROCESSES = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")
SEGMENTS_BEFORE, LEFT_BY_WORKERS = pytest.StashKey(), pytest.StashKey()
CLONE_NEWNS, MS_REC, MS_SLAVE = 0x20000, 0x4000, 0x80000


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # a worker of pytest-xdist
        if mount_own_dev_shm():
            config.stash[SEGMENTS_BEFORE] = set()
        return
    os.environ.pop("SHMREPLAY_SERVER", None)
    # Every process of this run inherits a mark, by which one that is left over is found.
    os.environ[RUN_VARIABLE] = secrets.token_hex(8)
    config.stash[SEGMENTS_BEFORE] = segments()
    config.stash[LEFT_BY_WORKERS] = []


def mount_own_dev_shm():
    """Gives this process and its children an empty /dev/shm. Returns False if that is not allowed.

    Servers sweep, list and complain of each other, and some tests damage a server's record.
    """
    libc = ctypes.CDLL(None)
    options = f"size={shutil.disk_usage('/dev/shm').total}".encode()
    return (
        libc.unshare(CLONE_NEWNS) == 0
        # Or the new mount would show outside too.
        and libc.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_SLAVE), None) == 0
        and libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), options) == 0
    )


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    node.config.stash[LEFT_BY_WORKERS] += getattr(node, "workeroutput", {}).get("segments", [])


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    config = session.config
    if SEGMENTS_BEFORE not in config.stash:
        return
    before = config.stash[SEGMENTS_BEFORE]
    if hasattr(config, "workeroutput"):
        config.workeroutput["segments"] = what_stays(lambda: ownerless_segments(before))
        return
    left = what_stays(marked_processes) + what_stays(lambda: ownerless_segments(before))
    left += config.stash[LEFT_BY_WORKERS]
    if left:
        pytest.exit(f"the tests left behind {left}", pytest.ExitCode.TESTS_FAILED)


def what_stays(find):
    """What `find` lists, once things that are on their way out have had time to go."""
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not find())
    return find()


def segments():
    return {name for name in os.listdir("/dev/shm") if registry.user_prefix() in name}


def ownerless_segments(before):
    live = [identity for identity in registry.identities() if registry.is_live(identity)]
    return [name for name in segments() - before if not any(other in name for other in live)]


def marked_processes():
    commands = [
        " ".join(process.info["cmdline"] or ())
        for process in psutil.process_iter(["environ", "cmdline"])
        if (process.info["environ"] or {}).get(RUN_VARIABLE) == os.environ[RUN_VARIABLE]
    ]
    return [line for line in commands if not any(name in line for name in STANDING_PROCESSES)]
