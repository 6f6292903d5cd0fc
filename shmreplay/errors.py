"""The exceptions. Each also derives from the built-in that a caller would catch."""

from typing import Any


class ReplayError(Exception):
    """The base of every error but a bad argument, which is a ValueError or a TypeError."""

    keys: Any = ()
    """After `extend` or a stream's write: the keys of the items that went in before the error."""


ReverbError = ReplayError


class DeadlineExceededError(ReplayError, TimeoutError):
    """A wait ran out. The message says what was missing."""


class SignatureError(ReplayError, ValueError):
    """An item does not fit the table's signature."""


class TableNotFoundError(ReplayError, LookupError):
    """No live server has the table, or several have."""


class TableFinishedError(ReplayError, RuntimeError):
    """The table was finished, so this call could never be served."""


class ServerStoppedError(ReplayError, RuntimeError):
    """The table's server has stopped or died."""


class OutOfSpaceError(ReplayError, OSError):
    """The file system is full, or the table has reached its `max_bytes`."""


class CheckpointError(ReplayError, ValueError):
    """A checkpoint is damaged, or does not fit the table."""
