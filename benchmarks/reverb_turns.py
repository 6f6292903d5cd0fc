"""A program in a process of its own, which takes a turn for each line that it is sent."""

from __future__ import annotations

import contextlib
import importlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

INSTALLED = "installed"
"""The library that `import reverb` gives after `install(compress=True)`."""


def load(library: str) -> Any:
    """Imports "reverb", "shmreplay" or INSTALLED."""
    if library == INSTALLED:
        importlib.import_module("shmreplay.integrations.reverb").install(compress=True)
    return importlib.import_module("reverb" if library == INSTALLED else library)


def answer_turns(take_turn: Callable[..., float]) -> None:
    """In the program: answers each line of stdin with the figure of one turn."""
    print("ready", flush=True)
    for request in map(json.loads, sys.stdin):
        print(take_turn(*request), flush=True)


@contextlib.contextmanager
def started(python: str, module: str, library: str, *arguments: object) -> Iterator[Any]:
    """Gives a function that has the library's process take one turn."""
    command = [python, "-m", module, library, *map(str, arguments)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    root = Path(__file__).resolve().parent.parent
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=root, stderr=log, **pipes) as process,
    ):

        def answer() -> str:
            line = process.stdout.readline()
            if not line:
                log.seek(0)
                raise SystemExit(f"the {library} side failed:\n{log.read()[-4000:]}")
            return line

        def turn(*request: Any) -> float:
            print(json.dumps(request), file=process.stdin, flush=True)
            return float(answer())

        answer()
        yield turn
