"""Builds and drives the bare copy loop."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.timing import Turn
from benchmarks.workloads.items import Workload

HUGE_PAGE = 2 << 20
BYTES_A_TURN = 200 << 20


@functools.cache
def library() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/copy_loop.so"
        source = Path(__file__).with_suffix(".cpp")
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", built], check=True)
        loaded = ctypes.CDLL(built)
    pointer, size = ctypes.c_void_p, ctypes.c_uint64
    loaded.map_rows.argtypes, loaded.map_rows.restype = [ctypes.c_int, size], pointer
    loaded.unmap_rows.argtypes = [pointer, size]
    loaded.read_rows.argtypes = loaded.write_rows.argtypes = [
        pointer,
        size,
        size,
        pointer,
        size,
        size,
    ]
    return loaded


class CopyLoop:
    def __init__(self, workload: Workload) -> None:
        self._capacity = workload.capacity
        self._row_bytes = workload.item_bytes + -workload.item_bytes % (
            64 if workload.item_bytes > 1024 else 4
        )
        self._bytes = -(-self._capacity * self._row_bytes // HUGE_PAGE) * HUGE_PAGE
        with open(os.memfd_create("rows"), "wb") as file:
            os.posix_fallocate(file.fileno(), 0, self._bytes)
            self._rows = library().map_rows(file.fileno(), self._bytes)

    def turn(self, direction: str, count: int) -> Turn:
        """Makes a turn that copies batches of `count` rows. `direction` is "read" or "write"."""
        copy = getattr(library(), f"{direction}_rows")
        batch = np.ones(count * self._row_bytes + 64, np.uint8)
        batch = batch[-batch.ctypes.data % 64 :]
        repeats = BYTES_A_TURN // (count * self._row_bytes)

        def run() -> float:
            began = time.perf_counter()
            copy(self._rows, self._capacity, self._row_bytes, batch.ctypes.data, count, repeats)
            return (time.perf_counter() - began) / repeats

        return run

    def close(self) -> None:
        library().unmap_rows(self._rows, self._bytes)
