"""A program in a process of its own, which takes a turn for each line that it is sent."""

from __future__ import annotations

import contextlib
import importlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from benchmarks.peers.reverb_environment import reverb_python, tensorflow_python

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


class Side:
    """A library's process. Calling it has it take one turn, and gives the figure."""

    def __init__(self, library: str, process: subprocess.Popen[str], log: IO[str]) -> None:
        self._library, self._process, self._log = library, process, log

    def begin_turn(self, *request: Any) -> None:
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def answer(self) -> str:
        line = self._process.stdout.readline()
        if not line:
            self._log.seek(0)
            raise SystemExit(f"the {self._library} side failed:\n{self._log.read()[-4000:]}")
        return line

    def __call__(self, *request: Any) -> float:
        self.begin_turn(*request)
        return float(self.answer())


@contextlib.contextmanager
def started(module: str, libraries: Iterable[str], *arguments: object) -> Iterator[dict[str, Side]]:
    """Runs the module once for each library. They set up side by side, and are then all at rest."""
    pythons = {
        "reverb": reverb_python,
        "shmreplay": lambda: sys.executable,
        INSTALLED: tensorflow_python,
    }
    # All are found first, since that can install into an environment that another one uses.
    found = {library: pythons[library]() for library in libraries}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    root = Path(__file__).resolve().parents[2]
    sides = {}
    with contextlib.ExitStack() as stack:
        for library, python in found.items():
            command = [python, "-m", module, library, *map(str, arguments)]
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = stack.enter_context(subprocess.Popen(command, cwd=root, stderr=log, **pipes))
            sides[library] = Side(library, process, log)
        for side in sides.values():
            side.answer()
        yield sides
