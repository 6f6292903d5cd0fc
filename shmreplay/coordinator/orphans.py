"""Memmap files that outlived their server's record, as they do when the machine restarts.

A coordinator locks its files, because a server in another container has a registry of its own.
"""

from __future__ import annotations

import contextlib
import os
import re

from shmreplay import _core
from shmreplay.coordinator import registry
from shmreplay.coordinator.registry import Record
from shmreplay.engine.table_files import segment_names
from shmreplay.storage import segments

_FILE = r"([0-9a-f]{16})\.[0-9a-f]{8}\.[0-9]+\.(rows|arena)"


def claim(record: Record) -> None:
    """Until this process ends, so the descriptors stay open."""
    for config, stem in record.table_stems():
        for name, directory in segment_names(config, stem):
            if directory:
                _core.try_lock_byte(segments.open_existing(name, directory), 0)


def sweep(directory: str, newcomer: Record) -> None:
    """Before the newcomer makes its own files."""
    # In this order, since a server is registered before it makes files.
    names = os.listdir(directory)
    others = set(registry.identities()) - {registry.server_id(newcomer.name)}
    for name in names:
        match = re.fullmatch(re.escape(registry.user_prefix()) + _FILE, name)
        if match and match[1] not in others:
            with (
                contextlib.suppress(OSError),
                open(segments.open_existing(name, directory)) as file,
            ):
                if not _core.byte_is_locked(file.fileno(), 0):
                    segments.remove(name, directory)
