"""Where a table keeps its items' data."""

from shmreplay.storage.kinds import Memmap, SharedMemory

__all__ = ["Memmap", "SharedMemory"]
