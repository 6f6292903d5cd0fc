"""The parts of rich that the commands share. Users' text reaches it only through `label`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from shmreplay.cli.text import plain

_UNLIMITED_WIDTH = 100_000


def label(text: str, style: str = "") -> Text:
    return Text(plain(text), style)


def make_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def show(*parts: RenderableType) -> None:
    """Prints the parts. Into a pipe, no line is wrapped or padded, so that grep finds it."""
    console = make_console()
    if not console.is_terminal:
        console.size = (_UNLIMITED_WIDTH, console.height)
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    for line in captured.get().splitlines():
        print(line.rstrip())


def show_sections(sections: list[list[RenderableType]]) -> None:
    """Prints the sections with an empty line between them."""
    parts: list[RenderableType] = []
    for section in sections:
        parts += ["", *section]
    show(*parts[1:])


def columns(*headers: str | Column) -> Table:
    return Table(*headers, box=None, pad_edge=False, header_style="bold")


def number_column(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def fields() -> Table:
    """Makes a grid for rows of a name and a value."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="cyan", overflow="fold")
    grid.add_column(overflow="fold")
    return grid


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of how much is done, and of how much. Draws only on a terminal's stderr."""
    from rich.progress import Progress

    console = make_console(stderr=True)
    if not console.is_terminal:
        yield lambda done, total: None
        return
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task(title, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
