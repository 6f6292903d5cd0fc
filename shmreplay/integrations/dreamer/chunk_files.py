"""Reading the files that DreamerV3's own replay saved, so that a run can change over."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shmreplay.common.log import logger
from shmreplay.data.values import Array


class ChunkFile(NamedTuple):
    """A file named TIME-ID-SUCCESSOR-STEPS.npz, which holds consecutive steps of one worker."""

    path: Path
    identity: str
    successor: str
    steps: int


def find_chunk_files(directory: str) -> list[ChunkFile]:
    """Lists the folder's chunk files, oldest first."""
    files = []
    for path in sorted(Path(directory).glob("*-*-*-*.npz")):
        *_, identity, successor, steps = path.stem.split("-")
        if steps.isdecimal():
            files.append(ChunkFile(path, identity, successor, int(steps)))
    return files


def newest_files(files: list[ChunkFile], windows: int, length: int) -> list[ChunkFile]:
    """Returns as many of the last files as make that many windows of that length."""
    # By a file's id: its steps, and those of the files that follow it.
    steps_from: dict[str, int] = {}
    found = 0
    for place in reversed(range(len(files))):
        file = files[place]
        steps_from[file.identity] = file.steps + steps_from.get(file.successor, 0)
        found += max(0, min(file.steps, steps_from[file.identity] - length + 1))
        if found >= windows:
            return files[place:]
    return files


def read_chunk_files(files: list[ChunkFile]) -> Iterator[tuple[ChunkFile, dict[str, Array]]]:
    """Yields the steps of each file. One that a killed run left unfinished is passed over."""
    for file in files:
        try:
            with open(file.path, "rb") as opened, np.load(opened) as arrays:
                steps = {key: arrays[key] for key in arrays if key != "stepid"}
        except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            logger().warning("leaving out %r, which cannot be read: %s", str(file.path), error)
        else:
            yield file, steps
