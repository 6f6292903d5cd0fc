"""How a checkpoint appears, is replaced and goes, so that a kill at any moment leaves a whole one.

A checkpoint's folder holds a manifest and the data folder that it names. A new checkpoint is built
under a hidden name and renamed. An existing one gets a second data folder, and then a new manifest.
Only names of the forms here are ever removed.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator

from shmreplay import _core
from shmreplay.checkpoint import manifest
from shmreplay.checkpoint.arrays import sync
from shmreplay.common.arguments import Deadline
from shmreplay.errors import CheckpointError, DeadlineExceededError
from shmreplay.storage.descriptors import fill_standard_descriptors

_LOCK = ".shmreplay-lock"
_DATA = re.compile(r"shmreplay-[0-9a-f]{16}")
_NUMBERED = re.compile(r"checkpoint-([0-9]{6,})-[0-9]{8}T[0-9]{6}Z")
_UNFINISHED = re.compile(rf"\.{_NUMBERED.pattern}\.shmreplay-unfinished")
_POLL = 0.02


def is_checkpoint(folder: str) -> bool:
    return os.path.lexists(os.path.join(folder, manifest.NAME))


@contextlib.contextmanager
def publishing(path: str, deadline: Deadline) -> Iterator[str]:
    """Gives an empty data folder. Fill it, manifest included, and it becomes the checkpoint."""
    fill_standard_descriptors()
    folder, lock = _take_turn(path, deadline)
    data = os.path.join(folder, f"shmreplay-{secrets.token_hex(8)}")
    try:
        _remove_unused_data(folder)
        os.mkdir(data)
        yield data
        for name in os.listdir(data):
            sync(os.path.join(data, name))
        sync(data)
        sync(folder)
        os.replace(os.path.join(data, manifest.NAME), os.path.join(folder, manifest.NAME))
        sync(folder)
        if folder != path:
            os.rename(folder, path)
            folder = path
            sync(os.path.dirname(path))
    finally:
        with contextlib.suppress(OSError, CheckpointError):  # the next save tries again
            (_remove_unused_data if folder == path else _remove)(folder)
        del lock  # a traceback would keep it


def _take_turn(path: str, deadline: Deadline) -> tuple[str, _core.LifeLine]:
    """The folder to write in, and the sole right to."""
    parent, name = os.path.split(path)
    while True:
        exists = os.path.lexists(path)
        folder = path if exists else os.path.join(parent, f".{name[:50]}.shmreplay-unfinished")
        if exists:
            _check_replaceable(path)
        else:
            os.makedirs(parent, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
        if lock := _try_lock(folder):
            if exists or not os.path.lexists(path):
                return folder, lock
            _remove(folder)  # another save has just finished
        elif deadline.passed():
            raise DeadlineExceededError(f"timed out waiting for another save to {path!r} to end")
        time.sleep(_POLL)


def _check_replaceable(path: str) -> None:
    try:
        if not os.path.isdir(path):
            raise CheckpointError("it is not a folder")
        if is_checkpoint(path):
            manifest.parse(os.path.join(path, manifest.NAME))
    except CheckpointError as error:
        raise CheckpointError(
            f"saving to {path!r} would destroy what is there, so choose another path or move it "
            f"away ({error})"
        ) from None


def _try_lock(folder: str) -> _core.LifeLine | None:
    path = os.path.join(folder, _LOCK)
    with contextlib.suppress(FileNotFoundError), open(path, "ab") as file:
        lock = _core.LifeLine(file.fileno())
        # Its last holder may have renamed or removed the folder.
        if _core.try_lock_byte(lock.fd(), 0) and os.path.samestat(
            os.fstat(lock.fd()), os.stat(path)
        ):
            return lock
    return None


def _remove_unused_data(folder: str) -> None:
    """Asks the manifest on disk, so it is right wherever a save was interrupted."""
    used = is_checkpoint(folder) and manifest.parse(os.path.join(folder, manifest.NAME)).get("data")
    for name in os.listdir(folder):
        if _DATA.fullmatch(name) and name != used:
            shutil.rmtree(os.path.join(folder, name), ignore_errors=True)


def _remove(folder: str) -> None:
    """The folder itself stays if anything else was put in it."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(os.path.join(folder, manifest.NAME))
    _remove_unused_data(folder)
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(folder, _LOCK))
        os.rmdir(folder)


def series(root: str) -> list[str]:
    """A checkpointer's checkpoints, newest first. Their numbers decide, as clocks can go back."""
    names = os.listdir(root) if os.path.isdir(root) else []
    found = [(int(match[1]), match[0]) for match in map(_NUMBERED.fullmatch, names) if match]
    return [os.path.join(root, name) for _, name in sorted(found, reverse=True)]


def next_in_series(root: str) -> str:
    last = max((int(os.path.basename(path).split("-")[1]) for path in series(root)), default=0)
    now = datetime.datetime.now(datetime.timezone.utc)
    return os.path.join(root, f"checkpoint-{last + 1:06}-{now:%Y%m%dT%H%M%SZ}")


def remove_unfinished(root: str) -> None:
    """What killed saves left of a series."""
    for name in filter(_UNFINISHED.fullmatch, os.listdir(root)):
        _remove_unless_busy(os.path.join(root, name))


def prune(root: str, keep: int) -> None:
    kept = 0
    for path in series(root):
        if kept < keep:
            kept += is_checkpoint(path)
        else:
            _remove_unless_busy(path)


def _remove_unless_busy(folder: str) -> None:
    # Through a link, it would be a checkpoint that the user keeps somewhere else.
    if os.path.isdir(folder) and not os.path.islink(folder) and (lock := _try_lock(folder)):
        _remove(folder)
        del lock
