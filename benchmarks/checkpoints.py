"""Saving and loading beside plain NumPy, and what a save costs a writer.

python -m benchmarks.checkpoints [--quick] [--json FILE] [--folder FOLDER]
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.results import OURS, Check, Row
from benchmarks.timing import interleave
from benchmarks.workloads import ATARI, VECTOR, Workload, nested
from shmreplay import Server, TableHandle, checkpointers

NUMPY = "NumPy"


def _timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    result = call()  # noqa: F841 (freeing it is no part of the time)
    return time.perf_counter() - began


def _fill(replay: TableHandle, workload: Workload) -> None:
    for chunk in workload.chunks():
        replay.extend(nested(chunk))


def _uncache(folder: Path) -> None:
    for path in folder.rglob("*.npy"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _cache(folder: Path) -> None:
    for path in folder.rglob("*.npy"):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def _speed(name: str, turns: dict[str, Any], rounds: int, target: float | None) -> Row:
    row = Row(name, "s", interleave(turns, rounds, warm_up=1))
    row.checks.append(Check("speed over NumPy's", row.ratio(NUMPY), at_least=target))
    return row


def save_and_load(workload: Workload, folder: Path, rounds: int, target: float | None) -> list[Row]:
    ours, plain = folder / "ours", folder / "plain"
    size = f"{workload.capacity * workload.item_bytes / 1e9:.2g} GB"
    what = f"{size} in {workload.capacity:,} {workload.name} items"
    with Server([workload.table()]) as server:
        replay = server.attach("replay")
        _fill(replay, workload)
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

        turns = {
            OURS: lambda: saving(ours, lambda: replay.save(ours)),
            NUMPY: lambda: saving(plain, numpy_save),
        }
        rows = [_speed(f"save {what}", turns, rounds, target)]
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

    for source, prepare in (("the disk", _uncache), ("the page cache", _cache)):
        turns = {OURS: lambda p=prepare: our_load(p), NUMPY: lambda p=prepare: numpy_load(p)}
        rows.append(_speed(f"load {what}, from {source}", turns, rounds, target))
    return rows


def _insert_for_ever(replay: TableHandle, item: Any, connection: Any) -> None:
    """Answers each message with the longest insert since the last."""
    longest = 0.0
    while True:
        for _ in range(1000):
            began = time.perf_counter()
            replay.insert(item)
            longest = max(longest, time.perf_counter() - began)
        if connection.poll():
            connection.recv()
            connection.send(longest)
            longest = 0.0


def insert_delay(workload: Workload, folder: Path, rounds: int) -> Row:
    checkpointer = checkpointers.DefaultCheckpointer(folder / "series")
    with Server([workload.table(prioritized=True)], checkpointer=checkpointer) as server:
        replay = server.attach("replay")
        _fill(replay, workload)
        ours, theirs = multiprocessing.Pipe()
        actor = multiprocessing.get_context("spawn").Process(
            target=_insert_for_ever, args=(replay, nested(workload.item()), theirs)
        )
        actor.start()
        theirs.close()
        worst = []

        def longest_insert(during: Callable[[], object]) -> float:
            ours.send(None)
            ours.recv()
            during()
            ours.send(None)
            return 1e3 * float(ours.recv())

        def while_saving() -> float:
            worst.append(longest_insert(server.checkpoint))
            return worst[-1]

        turns = {"saving": while_saving, "idle": lambda: longest_insert(lambda: time.sleep(0.5))}
        try:
            figures = interleave(turns, rounds, warm_up=0)
        finally:
            actor.kill()
            actor.join()
    check = Check("longest of all while saving", max(worst), at_most=50)
    return Row(f"longest insert, {workload.capacity:,} items", "ms", figures, [check])


def run(folder: Path | None, quick: bool) -> list[Row]:
    rounds = 2 if quick else 5
    large = ATARI.resized(int((0.2e9 if quick else 2e9) / ATARI.item_bytes))
    small = VECTOR.resized(100_000) if quick else VECTOR
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        return [
            *save_and_load(large, Path(scratch), rounds, 0.7),
            # Here building the index counts as much as moving the bytes, and NumPy builds none.
            *save_and_load(small, Path(scratch), rounds, None),
            insert_delay(small, Path(scratch), 2 * rounds),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a tenth of the size, and few rounds")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: $TMPDIR)")
    arguments = parser.parse_args()
    rows = run(arguments.folder, arguments.quick)
    for row in rows:
        figures = ", ".join(f"{side} {figure.median:.3g}" for side, figure in row.figures.items())
        print(f"{row.name} ({row.unit}): {figures}; {'; '.join(map(str, row.checks))}")
    if arguments.json:
        arguments.json.write_text(json.dumps(list(map(dataclasses.asdict, rows)), indent=1) + "\n")


if __name__ == "__main__":
    main()
