"""Memmap files that outlived their server's record, as they do when the machine restarts.

A server in another container has a registry of its own, so only a lock shows that a file is in use.
"""

from __future__ import annotations

import contextlib
import os
import re

from shmreplay import _core
from shmreplay.coordinator import registry
from shmreplay.engine.table_files import IN_USE_BYTE
from shmreplay.storage import segments

_FILE = r"([0-9a-f]{16})\.[0-9a-f]{8}\.[0-9]+\.(rows|arena)"


def sweep(directory: str, starting_server: str) -> None:
    """Removes the directory's orphans. Call it before the starting server makes its own files."""
    # In this order, since a server is registered before it makes files.
    names = os.listdir(directory)
    others = set(registry.identities()) - {registry.server_id(starting_server)}
    for name in names:
        match = re.fullmatch(re.escape(segments.user_prefix()) + _FILE, name)
        if not match or match[1] in others:
            continue
        with contextlib.suppress(OSError):
            with segments.open_existing(name, directory) as file:
                is_in_use = _core.byte_is_locked(file.fileno(), IN_USE_BYTE)
            if not is_in_use:
                segments.remove(name, directory)
