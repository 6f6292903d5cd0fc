"""The exceptions. Each also derives from the built-in that a caller would catch."""

from typing import Any


class ReplayError(Exception):
    """The base of every error but a bad argument, which is a ValueError or a TypeError.

    Example:
        >>> queue = server.attach("queue")  # it has room for 100
        >>> try:
        ...     queue.extend(list(range(150)), timeout=0)
        ... except shmreplay.ReplayError as error:
        ...     len(error.keys)
        100
    """

    keys: Any = ()
    """After `extend` or a stream's write: the keys of the items that went in before the error."""


ReverbError = ReplayError


class DeadlineExceededError(ReplayError, TimeoutError):
    """A wait ran out. The message says what was missing.

    Example:
        >>> replay.sample(1, timeout=0)
        Traceback (most recent call last):
        shmreplay.errors.DeadlineExceededError: timed out ... 1 more item needed
    """


class SignatureError(ReplayError, ValueError):
    """An item does not fit the table's signature. The message names the field.

    Example:
        >>> replay.insert({"obs": np.zeros(3)})
        Traceback (most recent call last):
        shmreplay.errors.SignatureError: field 'reward' is missing
    """


class TableNotFoundError(ReplayError, LookupError):
    """No live server has the table, or several have.

    Example:
        >>> server.attach("repaly")
        Traceback (most recent call last):
        shmreplay.errors.TableNotFoundError: server ... has no table 'repaly'; ...
    """


class TableFinishedError(ReplayError, RuntimeError):
    """The table was finished, so this call could never be served.

    Example:
        >>> replay.finish()
        >>> replay.sample(1)
        Traceback (most recent call last):
        shmreplay.errors.TableFinishedError: table 'replay' is finished...
    """


class ServerStoppedError(ReplayError, RuntimeError):
    """The table's server has stopped or died.

    Example:
        >>> with shmreplay.Server([shmreplay.Table.queue("brief", 10)]) as owner:
        ...     brief = owner.attach("brief")
        >>> brief.insert(1)
        Traceback (most recent call last):
        shmreplay.errors.ServerStoppedError: ...
    """


class OutOfSpaceError(ReplayError, OSError):
    """The file system is full, or the table has reached its `max_bytes`.

    Example:
        >>> frame, small = shmreplay.Spec((84, 84), "uint8"), shmreplay.storage.SharedMemory(1000)
        >>> shmreplay.Server([shmreplay.Table.queue("frames", 10, signature=frame, storage=small)])
        Traceback (most recent call last):
        shmreplay.errors.OutOfSpaceError: table 'frames' needs ...
    """


class CheckpointError(ReplayError, ValueError):
    """A checkpoint is damaged, or does not fit the table.

    Example:
        >>> server.attach("queue").save("saved")
        >>> replay.load("saved")
        Traceback (most recent call last):
        shmreplay.errors.CheckpointError: ...
    """
