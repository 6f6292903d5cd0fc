"""The `shmreplay` command."""

import contextlib
import io
import logging
import signal
import sys

from shmreplay.storage.descriptors import fill_standard_descriptors


def main() -> None:
    """Runs the command line."""
    fill_standard_descriptors()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` ends it quietly, as it does any filter
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="shmreplay: warning: %(message)s")
    try:
        from shmreplay.cli.commands import app

        app(prog_name="shmreplay")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        with contextlib.suppress(OSError):  # it has been reported, and exit would flush again
            sys.stdout.close()
