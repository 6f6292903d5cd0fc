"""`shmreplay serve`."""

from __future__ import annotations

import signal
from pathlib import Path

from shmreplay import Server, ServerStoppedError
from shmreplay.cli import config, text
from shmreplay.coordinator import registry

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class _ToldToStop(BaseException):
    pass


def run(path: Path, name: str | None, check: bool) -> None:
    arguments = config.read(path)
    if name is not None:
        arguments["name"] = name
    if check:
        for table in arguments.pop("tables"):
            text.say(repr(table))
        options = "".join(f", {key}={value!r}" for key, value in sorted(arguments.items()))
        text.say(f"Server(tables{options})")
        return
    for number in _STOP_SIGNALS:
        signal.signal(number, _on_stop_signal)
    try:
        with Server(**arguments) as server:
            source = f", restored from {server.restored_from}" * bool(server.restored_from)
            text.say(f"Serving {server.name} on port {server.port}{source}. Its tables:")
            for table in arguments["tables"]:
                text.say(f"  {server.name}/{table.name}")
            server.wait()
            left = registry.read(registry.server_id(server.name))
            if left and left.is_run_by(server.pid):
                remedy = "; resume = true takes its tables over" * left.can_resume()
                raise ServerStoppedError(f"the coordinator of {server.name!r} has died{remedy}")
    except _ToldToStop:
        pass
    text.say("Stopped.")


def _on_stop_signal(*_: object) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second one must not cut the last checkpoint short
    raise _ToldToStop
