"""From a Reverb address to a live server on this machine, and its tables."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

from shmreplay.coordinator import finding
from shmreplay.coordinator.registry import Record
from shmreplay.errors import DeadlineExceededError, ServerStoppedError, TableNotFoundError
from shmreplay.handle.table_handle import TableHandle

CONNECT_TIMEOUT = 60.0

_HOST_AND_PORT = re.compile(r"(?:dns:/*|ipv[46]:)?(.+):([0-9]{1,5})")
_THIS_MACHINE = re.compile(r"localhost|127(\.[0-9]+){3}|0\.0\.0\.0|\[::1?\]")


class UnknownTableError(TableNotFoundError, ValueError, RuntimeError):
    """Reverb raises ValueError for this in some calls, and RuntimeError in others."""


class Connection:
    """Finds the server at an address: it waits for the first one, and follows a restart."""

    def __init__(self, address: str) -> None:
        if not isinstance(address, str):
            raise TypeError(
                f"an address is a string, 'localhost:PORT' or a server's name, not {address!r}"
            )
        self.address = address
        self._host, self._port = _parse(address)
        self._tables: dict[str, TableHandle] = {}
        self._server = self._find_server()

    def _find_server(self) -> Record | None:
        found = finding.live_server(self.address)
        if found is None and _is_this_machine(self._host):
            found = next((one for one in finding.live_servers() if one.port == self._port), None)
        return found if found and found.state == "ready" else None

    def server(self, timeout: float | None) -> Record:
        found = self._find_server()
        if found is None:
            if self._server:
                raise ServerStoppedError(f"the server at {self.address!r} has stopped")
            found = self._await_server(timeout)
        self._server = found
        return found

    def _await_server(self, timeout: float | None) -> Record:
        if self._host and not _is_this_machine(self._host):
            raise ValueError(
                f"{self.address!r} names another machine, and shared memory reaches only this one; "
                f"use 'localhost:{self._port}', or shmreplay.integrations.ray for a cluster"
            )
        try:
            return finding.wait_for(self._find_server, timeout, f"server at {self.address!r}")
        except TableNotFoundError as error:
            raise DeadlineExceededError(f"timed out after {timeout:g} s: {error}") from None

    def table(self, name: str, timeout: float | None = None) -> TableHandle:
        """Returns a handle of the table, in the server that is now at the address.

        With no `timeout`, it waits CONNECT_TIMEOUT for a server that it has never seen.
        """
        handle = self._tables.get(name)
        if handle is not None:
            try:
                handle._running()
                return handle
            except ServerStoppedError:
                self._tables = {}
        if self._server:
            with contextlib.suppress(ServerStoppedError, UnknownTableError):
                return self._open(self._server, name)
        return self._open(self.server(CONNECT_TIMEOUT if timeout is None else timeout), name)

    def _open(self, server: Record, name: str) -> TableHandle:
        try:
            attachment = finding.open_table(server, name)
        except TableNotFoundError as error:
            raise UnknownTableError(str(error)) from None
        handle = TableHandle(server.name, name, attachment)
        self._tables[name] = handle
        return handle

    def ends_with_this_process(self) -> bool:
        return self._server is not None and self._server.is_owned_by(os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.address,)


def _parse(address: str) -> tuple[str, int]:
    """Splits an address into host and port. A server's name has no host."""
    match = _HOST_AND_PORT.fullmatch(address.strip())
    return (match[1].lower(), int(match[2])) if match else ("", 0)


def _is_this_machine(host: str) -> bool:
    own = os.uname().nodename.lower()
    return bool(_THIS_MACHINE.fullmatch(host)) or own in (host, host.partition(".")[0])
