"""Saving and loading beside plain NumPy, on the disk that holds $TMPDIR."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness.results import OURS, Row, factor
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Turn, interleave
from benchmarks.workloads.items import ATARI, VECTOR, Workload
from benchmarks.workloads.ours import fill
from shmreplay import Server

NUMPY = "NumPy"
# The items, and the targets for NumPy's time over ours: to save, and to load from disk and cache.
CASES = ((ATARI.resized(35_000), (0.7, 0.7, 0.7)), (VECTOR, (0.8, None, 0.6)))


def rows(settings: Settings) -> Iterator[Row]:
    for whole, targets in CASES:
        workload = settings.scaled(whole)
        what = f"{workload.capacity * workload.item_bytes / 1e9:.2g} GB of {workload.name} items"
        names = [f"save {what}", f"load {what} from disk", f"load {what} from the page cache"]
        if not settings.wants(*names):
            continue
        with tempfile.TemporaryDirectory() as folder:
            for name, target, turns in zip(
                names, targets, _turns(workload, Path(folder)), strict=True
            ):
                row = Row("checkpoints", name, "s", interleave(turns, settings.rounds(3), 1))
                row.notes["Speed-up"] = factor(row.ratio(NUMPY))
                yield row.expect_lead(NUMPY, target) if target else row


def _timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    result = call()  # noqa: F841 (freeing it is no part of the time)
    return time.perf_counter() - began


def _uncache(folder: Path) -> None:
    for path in folder.rglob("*.npy"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _cache(folder: Path) -> None:
    for path in folder.rglob("*.npy"):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def _turns(workload: Workload, folder: Path) -> Iterator[dict[str, Turn]]:
    """Yields the turns at saving, and then those at loading what they saved."""
    ours, plain = folder / "ours", folder / "plain"
    with Server([workload.table()]) as server:
        replay = server.attach("replay")
        fill(replay, workload)
        arrays = workload.items(workload.capacity)

        def numpy_save() -> None:
            plain.mkdir()
            for name, array in arrays.items():
                with (plain / f"{name}.npy").open("wb") as file:
                    np.save(file, array)
                    file.flush()
                    os.fsync(file.fileno())

        def saving(path: Path, save: Callable[[], object]) -> float:
            shutil.rmtree(path, ignore_errors=True)
            os.sync()
            return _timed(save)

        yield {
            OURS: lambda: saving(ours, lambda: replay.save(ours)),
            NUMPY: lambda: saving(plain, numpy_save),
        }
        arrays.clear()
        replay.close()

    def loading(load: Callable[[], object]) -> float:
        # A virtual machine hands idle memory back to its host, and pays to get it again.
        np.ones(workload.capacity * workload.item_bytes, np.uint8)
        return _timed(load)

    def our_load(prepare: Callable[[Path], None]) -> float:
        prepare(ours)
        with Server([workload.table()]) as fresh:  # both sides pay for new memory
            return loading(lambda: fresh.attach("replay").load(ours))

    def numpy_load(prepare: Callable[[Path], None]) -> float:
        prepare(plain)
        return loading(lambda: [np.load(path) for path in plain.iterdir()])

    for prepare in (_uncache, _cache):
        yield {OURS: partial(our_load, prepare), NUMPY: partial(numpy_load, prepare)}
