"""Runs functions in forked processes, and brings back their results."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

FORK = multiprocessing.get_context("fork")


@contextlib.contextmanager
def forked(serve: Callable[[Connection], object]) -> Iterator[Connection]:
    """Runs `serve` in a child, and gives the other end of its pipe.

    If the child fails, it prints why, and reading from the pipe raises `EOFError`.
    """
    near, far = FORK.Pipe()
    child = FORK.Process(target=serve, args=[far])
    child.start()
    far.close()
    try:
        yield near
    finally:
        child.kill()
        child.join()
        near.close()


def run_together(functions: Sequence[Callable[[], Any]]) -> list[Any]:
    """Calls each function in a process of its own, and returns their results in order."""
    with contextlib.ExitStack() as stack:
        pipes = [
            stack.enter_context(forked(lambda pipe, function=function: pipe.send(function())))
            for function in functions
        ]
        # In the order of arrival, so that one child's failure is not hidden by the others' wait.
        results = {}
        while len(results) < len(pipes):
            for pipe in wait([pipe for pipe in pipes if pipe not in results]):
                results[pipe] = pipe.recv()
        return [results[pipe] for pipe in pipes]
