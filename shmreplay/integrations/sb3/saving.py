"""A table's items inside a pickle: the files of a checkpoint, which later releases also read."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np

from shmreplay.data.values import Array
from shmreplay.handle.table_handle import TableHandle

_PREFIX = "shmreplay-sb3-"


def save_files(table: TableHandle) -> dict[str, Array]:
    """Returns the bytes of each file of a new checkpoint, by its path within the checkpoint."""
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder:
        checkpoint = Path(folder, "checkpoint")
        table.save(checkpoint)
        files = (path for path in sorted(checkpoint.rglob("*")) if path.is_file())
        return {str(path.relative_to(checkpoint)): _mapped(path) for path in files}


def _mapped(path: Path) -> Array:
    """Maps the file, so that the items are not in memory twice. The map outlasts its name."""
    if path.stat().st_size == 0:
        return np.empty(0, np.uint8)
    return np.asarray(np.memmap(path, np.uint8, "r"))


def load_files(table: TableHandle, files: dict[str, Array]) -> None:
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder:
        for name, contents in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents.data)
        table.load(folder, allow_pickle=True)  # they came out of a pickle, which is trusted already
