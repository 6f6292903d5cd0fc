"""Emptying the page cache of a Memmap table's files, and counting what is read from the disk."""

from __future__ import annotations

import ctypes
import mmap
import os
from pathlib import Path

import psutil

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def evict(directory: str | Path) -> None:
    """Drops the files' pages from memory, but for those that another process has mapped."""
    folder = os.path.realpath(directory)
    for mapping in psutil.Process().memory_maps(grouped=False):
        if mapping.path.startswith(folder + os.sep):
            begin, end = (int(address, 16) for address in mapping.addr.split("-"))
            # The mapping is shared, so this loses no data.
            if _libc.madvise(begin, end - begin, mmap.MADV_DONTNEED):
                raise OSError(ctypes.get_errno(), "madvise")
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())  # only clean pages can be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read() -> int:
    """Counts what this process has had fetched from disks so far."""
    return psutil.Process().io_counters().read_bytes
