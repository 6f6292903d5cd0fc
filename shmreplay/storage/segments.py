"""Making, opening and removing segments: in shared memory or, given a directory, in files."""

import array
import contextlib
import ctypes
import errno
import fcntl
import io
import os
import re
import resource

import posix_ipc

from shmreplay import _core
from shmreplay.common.log import logger
from shmreplay.storage.descriptors import open_file

SHARED_MEMORY = "/dev/shm"
"""Where shm_open keeps its objects."""
HUGE_PAGE = 2 << 20

_NAME_BYTE = 1
_MFD_CLOEXEC = 1
# From <linux/fs.h>, for 64-bit x86 and Arm.
_FS_IOC_GETFLAGS, _FS_IOC_SETFLAGS, _FS_NOCOW_FL = 0x80086601, 0x40086602, 0x00800000
_FIRST_KERNEL_TO_OVERWRITE_ON_BTRFS = (6, 17)


def user_prefix() -> str:
    """Returns what the names of all this user's files in /dev/shm begin with."""
    return f"shmreplay.{os.geteuid()}."


def kernel_version(release: str) -> tuple[int, ...]:
    """Returns (6, 8) for "6.8.0-generic"."""
    return tuple(map(int, re.findall(r"\d+", release)[:2]))


def rounded_size(size: int) -> int:
    """Returns the size of a segment that is made for so many bytes."""
    return max(1, -(-size // HUGE_PAGE)) * HUGE_PAGE


def create_unnamed() -> io.FileIO:
    """Makes an empty file in this process's own memory, which takes no room in /dev/shm."""
    # conda-forge's Python has no os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"shmreplay", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return io.FileIO(descriptor, "r+")


def create(name: str, size: int, directory: str | None = None) -> None:
    """Makes a sparse segment of at least that size."""
    if directory is None:
        posix_ipc.SharedMemory(f"/{name}", posix_ipc.O_CREX, mode=0o600).close_fd()
    else:
        with open_file(os.path.join(directory, name), os.O_RDWR | os.O_CREAT | os.O_EXCL) as file:
            _disable_copy_on_write(file, directory)
    with open_existing(name, directory) as file:
        file.truncate(rounded_size(size))


def _disable_copy_on_write(file: io.FileIO, directory: str) -> None:
    """Makes btrfs overwrite this empty file in place.

    Otherwise every write to a mapped page needs new room, and a full disk answers with SIGBUS.
    """
    flags = array.array("I", [0])
    try:
        fcntl.ioctl(file, _FS_IOC_GETFLAGS, flags)
        flags[0] |= _FS_NOCOW_FL
        fcntl.ioctl(file, _FS_IOC_SETFLAGS, flags)
        fcntl.ioctl(file, _FS_IOC_GETFLAGS, flags)
    except OSError:  # other file systems refuse the flag, or else drop it
        return
    is_too_old = kernel_version(os.uname().release) < _FIRST_KERNEL_TO_OVERWRITE_ON_BTRFS
    if flags[0] & _FS_NOCOW_FL and is_too_old:
        raise OSError(
            f"storage.Memmap cannot use {directory!r}: on btrfs before Linux 6.17, a full disk "
            "kills writers with SIGBUS even in space that was reserved; use a folder on ext4 or XFS"
        )


def unname(name: str, directory: str | None = None) -> None:
    """Keeps a segment open for good, and puts a link to that descriptor in place of its name.

    The kernel then frees it with the last process that has it, even if all are killed at once.
    """
    if os.stat("/proc/self/fd").st_uid != os.geteuid():  # as under setuid: nobody could follow it
        return
    path = os.path.join(directory or SHARED_MEMORY, name)
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    os.unlink(path)
    os.symlink(f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}", path)


def open_existing(name: str, directory: str | None = None) -> io.FileIO:
    path = os.path.join(directory or SHARED_MEMORY, name)
    if not os.path.islink(path):
        return open_own(path, os.O_RDWR)
    # It was unnamed. If its process has ended, or is in another PID namespace, the id is another's.
    target = os.readlink(path)
    with contextlib.suppress(PermissionError):
        if target.startswith("/proc/") and os.readlink(target).endswith(f"/{name} (deleted)"):
            return open_own(target, os.O_RDWR, follow=True)
    raise FileNotFoundError(errno.ENOENT, "its process has ended, or is out of reach", path)


def open_own(path: str, flags: int, *, follow: bool = False) -> io.FileIO:
    """Opens a file in a folder that other users can write to, unless one of them planted it."""
    try:
        file = open_file(path, flags | (0 if follow else os.O_NOFOLLOW) | os.O_NONBLOCK)
        if os.fstat(file.fileno()).st_uid == os.geteuid():
            return file
        file.close()
    except OSError as error:
        if error.errno != errno.EACCES or not os.path.lexists(path):
            raise
    raise PermissionError(f"{path} belongs to another user, so shmreplay will not use it")


def try_lock_name(path: str) -> _core.LifeLine | None:
    """Makes or opens a lock file in /dev/shm, and locks it. Returns None if another holds it.

    The lock ends with the returned object, or with this process. Only its holder removes the file.
    """
    with open_own(path, os.O_RDWR | os.O_CREAT) as file:
        lock = _core.LifeLine(file.fileno())
    try:
        is_locked = _core.try_lock_byte(lock.fd(), _NAME_BYTE)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        unlink(path)
        raise OSError(
            "this kernel has no open file description locks (F_OFD_SETLK), by which shmreplay "
            "tells live processes from dead ones; use Linux 3.15 or later, or a newer gVisor"
        ) from None
    return lock if is_locked and os.fstat(lock.fd()).st_nlink > 0 else None


def remove(name: str, directory: str | None = None) -> None:
    unlink(os.path.join(directory or SHARED_MEMORY, name))


def unlink(path: str) -> None:
    """Removes a file, or warns: a disk that has gone must not keep the rest from being freed."""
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


def address_space() -> int | None:
    """Returns the bytes that `ulimit -v` lets this process map, if it sets a limit."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit
