"""A table's segments and semaphores: making them, opening them and removing them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from shmreplay import _core
from shmreplay.engine.config import TableConfig
from shmreplay.storage import segments
from shmreplay.sync import semaphores


def open_engine(config: TableConfig, stem: str) -> _core.Engine:
    """Maps the table into this process."""
    with contextlib.ExitStack() as opened:
        descriptors = []
        for name, directory in segment_names(config, stem):
            descriptors.append(segments.open_existing(name, directory))
            opened.callback(os.close, descriptors[-1])
        control, rows, arena = descriptors
        return _core.Engine(config.name, control, rows, arena, semaphores.names(stem))


def create_table(config: TableConfig, stem: str, row_bytes: int) -> None:
    engine_config = config.to_core(row_bytes)
    data_bytes = config.byte_limit(row_bytes)
    with contextlib.ExitStack() as opened:
        descriptors = []
        sizes = (engine_config.control_bytes(), data_bytes, data_bytes)
        for (name, directory), size in zip(segment_names(config, stem), sizes, strict=True):
            descriptors.append(segments.create(name, size, directory))
            opened.callback(os.close, descriptors[-1])
        engine_config.format(descriptors[0])
    semaphores.create(stem)


def remove_table(config: TableConfig, stem: str) -> None:
    semaphores.remove(stem)
    for name, directory in segment_names(config, stem):
        segments.remove(name, directory)


def allocated_bytes(config: TableConfig, stem: str) -> int:
    """What the table's segments take now. Needs no live server."""
    total = 0
    for name, directory in segment_names(config, stem):
        with contextlib.suppress(FileNotFoundError):
            total += os.stat(os.path.join(directory or segments.SHARED_MEMORY, name)).st_blocks
    return 512 * total


def segment_names(config: TableConfig, stem: str) -> Iterator[tuple[str, str | None]]:
    yield f"{stem}.control", None
    yield f"{stem}.rows", config.directory
    yield f"{stem}.arena", config.directory
