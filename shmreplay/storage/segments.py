"""Making, opening and removing segments: in shared memory or, given a directory, in files."""

import contextlib
import os

import posix_ipc

from shmreplay.common.log import logger

SHARED_MEMORY = "/dev/shm"
HUGE_PAGE = 2 << 20


def create(name: str, size: int, directory: str | None = None) -> int:
    """Makes a sparse segment of at least that size, and returns its descriptor."""
    if directory is None:
        descriptor: int = posix_ipc.SharedMemory(f"/{name}", posix_ipc.O_CREX, mode=0o600).fd
    else:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        descriptor = os.open(os.path.join(directory, name), flags, 0o600)
    os.ftruncate(descriptor, max(1, -(-size // HUGE_PAGE)) * HUGE_PAGE)
    return descriptor


def open_existing(name: str, directory: str | None = None) -> int:
    if directory is not None:
        return open_own(os.path.join(directory, name), os.O_RDWR)
    try:
        return _own(posix_ipc.SharedMemory(f"/{name}").fd, name)
    except posix_ipc.ExistentialError:
        raise FileNotFoundError(f"there is no segment {name}") from None
    except posix_ipc.PermissionsError:
        raise PermissionError(f"segment {name} belongs to another user") from None


def open_own(path: str, flags: int) -> int:
    """Opens a file in a folder that other users can write to, unless one of them planted it."""
    return _own(os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600), path)


def _own(descriptor: int, name: str) -> int:
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(f"{name} belongs to another user, so shmreplay will not use it")
    return descriptor


def remove(name: str, directory: str | None = None) -> None:
    if directory is not None:
        return unlink(os.path.join(directory, name))
    with contextlib.suppress(posix_ipc.ExistentialError):
        posix_ipc.unlink_shared_memory(f"/{name}")


def unlink(path: str) -> None:
    """Never raises: a disk that has gone away must not keep the rest from being freed."""
    try:
        os.unlink(path)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        logger().warning("could not remove %r: %s", path, error.strerror)


def free_bytes(directory: str | None = None) -> int:
    usage = os.statvfs(directory or SHARED_MEMORY)
    return usage.f_bavail * usage.f_frsize if usage.f_blocks else total_bytes(directory)


def total_bytes(directory: str | None = None) -> int:
    # A tmpfs that was mounted with size=0 has no limit of its own, and reports 0.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    usage = os.statvfs(directory or SHARED_MEMORY)
    return usage.f_blocks * usage.f_frsize or memory
