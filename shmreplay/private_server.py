"""The server inside a buffer."""

from __future__ import annotations

import _thread
import gc
import os
import sys
import weakref
from typing import Any

from shmreplay.checkpointers import default_checkpointer
from shmreplay.common.forks import delaying_forks
from shmreplay.errors import OutOfSpaceError
from shmreplay.server import Server, _started
from shmreplay.table import Table

_NO_SUCH_REMEDY = ", or give the table's storage a lower max_bytes"  # a buffer has no such argument


class PrivateServer(Server):
    """A server of one table, which lasts as long as its owner does.

    It ignores $SHMREPLAY_SERVER, and `attach` finds its table only as "SERVER/TABLE". As with any
    server, `stop()` ends it at once, and does nothing in a forked child. Its memory goes with its
    last process, even if all are killed together.

    Args:
        owner: The object that it lasts as long as. It is held weakly.
        table: The table. Its name begins the server's, by which `shmreplay ls` shows whose it is.
        must_fit: Whether to refuse, at the start, a table that could not be full. Otherwise a write
            raises `OutOfSpaceError` once there is no room. Declare the table's signature, since
            inferring one checks for room again.
        lasts_for_forks: Whether the owner's copy in a forked child keeps it going too.
        is_listed: Whether to be like any `Server` without a name instead: the table's name alone
            finds it, and if all its processes are killed, the next server frees its memory.
    """

    def __init__(
        self,
        owner: object,
        table: Table,
        *,
        must_fit: bool = True,
        lasts_for_forks: bool = True,
        is_listed: bool = False,
    ) -> None:
        self._lasts_for_forks, self._is_listed = lasts_for_forks, is_listed
        request = {
            "name": f"{table.name}-{os.urandom(6).hex()}",
            "named": False,
            "private": not is_listed,
            "lasts_for_forks": lasts_for_forks,
            "must_fit": must_fit,
            "port": None,
            "resume": False,
            "checkpoints": default_checkpointer()._policy()._asdict(),
            "tables": [table._config.to_json()],
        }
        try:
            self._start_for(owner, table, request)
        except OutOfSpaceError:
            # A dropped model often lies in a cycle of references, and its buffer keeps its room.
            gc.collect()
            self._start_for(owner, table, request)

    def _start_for(self, owner: object, table: Table, request: dict[str, Any]) -> None:
        try:
            self._start([table], request)
            for _ in range(2):  # Ctrl-C can cut a finalizer short before it has done anything
                # The server's own exit handler runs after those that were registered later.
                weakref.finalize(owner, self._on_collection).atexit = False
        except BaseException as error:
            if hasattr(self, "_coordinator"):
                self.stop()
            if isinstance(error, OSError) and _NO_SUCH_REMEDY in str(error):
                raise OSError(str(error).replace(_NO_SUCH_REMEDY, "")) from None
            raise

    def is_out_of_reach(self) -> bool:
        """Says whether no other process could come by the table, unless it was sent a handle."""
        if self._is_listed or os.getpid() != self._owner_pid:
            return False
        with delaying_forks():
            import psutil

        servers = [server for server in _started.values() if server._owner_pid == self._owner_pid]
        return len(psutil.Process().children()) <= len(servers)  # each has one, its keeper

    def _is_unwanted(self) -> bool:
        return not self._lasts_for_forks or self._coordinator.let_go()

    def _at_exit(self) -> None:
        # Actors are ended or joined by an exit handler that may come later. Until then they need
        # the server, which goes with this process anyway.
        multiprocessing = sys.modules.get("multiprocessing")
        if not self._lasts_for_forks and multiprocessing and multiprocessing.active_children():
            return
        if self._is_unwanted():
            self.stop()

    def _on_collection(self) -> None:
        if self._is_unwanted():
            self.stop()
        elif os.getpid() == self._owner_pid:
            _thread.start_new_thread(self._stop_after_forks, ())

    def _stop_after_forks(self) -> None:
        self.wait()
        self.stop()
