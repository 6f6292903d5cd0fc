"""The handle of a table, and what it gives out: streams, iterators, reservations and info."""

from shmreplay.handle.table_handle import TableHandle, attach

__all__ = ["TableHandle", "attach"]
