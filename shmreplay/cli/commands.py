"""The commands and their flags. Each imports its module when it runs, so that starting is quick."""

import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from shmreplay import ReplayError, __version__
from shmreplay.cli import text
from shmreplay.cli.targets import complete_server, complete_table


class OneLineErrors(TyperGroup):
    def main(self, *arguments: Any, **options: Any) -> NoReturn:
        options["standalone_mode"] = False
        try:
            code = super().main(*arguments, **options)
            sys.stdout.flush()
        except Exception as error:
            text.complain(_explain(error))
            code = getattr(error, "exit_code", 1)
        sys.exit(code)


def _explain(error: Exception) -> str:
    # The classes of usage errors are click's or typer's own, depending on typer's release.
    if hasattr(error, "format_message"):
        command = getattr(getattr(error, "ctx", None), "command_path", "shmreplay")
        return f"{error.format_message().rstrip('.')} (see `{command} --help`)"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, ReplayError | OSError | ValueError | TypeError | ImportError):
        return str(error)
    if type(error) is RuntimeError:  # its subclasses, such as RecursionError, are faults of ours
        return str(error)
    return f"{type(error).__name__}: {error}"


app = typer.Typer(
    name="shmreplay",
    cls=OneLineErrors,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # the rich help shows a type beside each flag, as if it took a value
)

_TABLE_HELP = "TABLE or SERVER/TABLE"

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TableName = Annotated[
    str, typer.Argument(metavar="TABLE", help=f"{_TABLE_HELP}.", autocompletion=complete_table)
]
TableOrCheckpoint = Annotated[
    str,
    typer.Argument(
        metavar="TABLE",
        help=f"{_TABLE_HELP}, or the path of a checkpoint.",
        autocompletion=complete_table,
    ),
]
TableOrAll = Annotated[
    str | None,
    typer.Argument(
        metavar="TABLE",
        help=f"{_TABLE_HELP}. Without it, every table.",
        autocompletion=complete_table,
    ),
]
SavedTable = Annotated[
    str | None,
    typer.Option("--table", metavar="NAME", help="Which table of a checkpoint that has several."),
]


@app.callback(invoke_without_command=True)
def start(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Experience replay in shared memory: watch, serve and move its tables."""
    if version:
        print(f"shmreplay {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List the servers and their tables."""
    from shmreplay.cli import listing

    listing.run(as_json)


@app.command()
def info(target: TableOrCheckpoint, table: SavedTable = None, as_json: AsJson = False) -> None:
    """Show a table's set-up and memory, and who is blocked and why."""
    from shmreplay.cli import info

    info.run(target, table, as_json)


@app.command()
def top(
    target: TableOrAll = None,
    interval: Annotated[
        float,
        typer.Option(
            "--interval", "-i", metavar="SECONDS", min=0.05, max=3600, help="Between updates."
        ),
    ] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Measure one interval, and end.")] = False,
    as_json: AsJson = False,
) -> None:
    """Watch fill, rates, priorities and ages, live."""
    from shmreplay.cli import top

    top.run(target, interval, once, as_json)


@app.command()
def peek(
    target: TableOrCheckpoint,
    count: Annotated[
        int | None,
        typer.Option("--count", "-n", metavar="N", min=1, help="How many items, if not 5."),
    ] = None,
    highest: Annotated[
        bool, typer.Option("--highest", help="The highest priorities, not the newest items.")
    ] = False,
    keys: Annotated[
        list[int] | None,
        typer.Option(
            "--key", "-k", metavar="KEY", min=0, max=2**63 - 1, help="This item. Can be repeated."
        ),
    ] = None,
    table: SavedTable = None,
    png: Annotated[
        Path | None, typer.Option("--png", metavar="FILE", help="Draw their images into this file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print items, or draw their images, without sampling them."""
    from shmreplay.cli import peek

    peek.run(target, table, count, highest, keys or [], png, as_json)


@app.command()
def metrics(target: TableOrAll = None, as_json: AsJson = False) -> None:
    """Print counters in Prometheus's text format."""
    from shmreplay.cli import metrics

    metrics.run(target, as_json)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check this machine's set-up, and name the remedies."""
    from shmreplay.cli import doctor

    doctor.run(as_json)


@app.command()
def serve(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The server's tables.")],
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="The server's name, in place of the file's."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Print what the file defines, and start nothing.")
    ] = False,
) -> None:
    """Run a server until SIGTERM or Ctrl-C."""
    from shmreplay.cli import serve

    serve.run(config, name, check)


@app.command()
def stop(
    server: Annotated[
        str, typer.Argument(metavar="SERVER", help="Its name.", autocompletion=complete_server)
    ],
    timeout: Annotated[
        float, typer.Option("--timeout", metavar="SECONDS", min=0, help="How long to wait for it.")
    ] = 600,
) -> None:
    """End a server, and free its tables."""
    from shmreplay.cli import ending

    ending.stop(server, timeout)


@app.command()
def clean(
    servers: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SERVER...", help="Without any, all dead ones.", autocompletion=complete_server
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List, and remove nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Free what dead servers left. Live ones are never touched."""
    from shmreplay.cli import ending

    ending.clean(servers or [], dry_run, as_json)


@app.command()
def save(
    target: Annotated[
        str,
        typer.Argument(
            metavar="TABLE",
            help=f"{_TABLE_HELP}; or SERVER, for all its tables.",
            autocompletion=lambda incomplete: (
                complete_table(incomplete) + complete_server(incomplete)
            ),
        ),
    ],
    path: Annotated[
        Path | None,
        typer.Argument(metavar="PATH", help="A folder. Without it, a SERVER's checkpointer saves."),
    ] = None,
    incremental: Annotated[
        bool,
        typer.Option("--incremental", help="Write only what the checkpoint at PATH lacks."),
    ] = False,
) -> None:
    """Write a checkpoint, while actors and learners carry on."""
    from shmreplay.cli import checkpoints

    checkpoints.save(target, path, incremental)


@app.command()
def load(
    target: TableName,
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A checkpoint.")],
    allow_pickle: Annotated[
        bool,
        typer.Option("--allow-pickle", help="Trust its objects, which run code when sampled."),
    ] = False,
) -> None:
    """Replace a table's contents with those of a checkpoint."""
    from shmreplay.cli import checkpoints

    checkpoints.load(target, path, allow_pickle)


@app.command()
def export(
    target: TableOrCheckpoint,
    path: Annotated[Path, typer.Argument(metavar="FILE.npz", help="The file to write.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    table: SavedTable = None,
    episodes: Annotated[
        bool, typer.Option("--episodes", help="Write each step once, episode by episode.")
    ] = False,
) -> None:
    """Write the items as arrays that numpy.load reads."""
    from shmreplay.cli import export

    export.run(target, table, path, force, episodes)
