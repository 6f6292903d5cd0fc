"""Experience replay for reinforcement learning, in POSIX shared memory."""

import pkgutil

# Python that is started in a source checkout finds this folder first, and the compiled core only in
# the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from shmreplay import rate_limiters, selectors, storage
from shmreplay.errors import (
    CheckpointError,
    DeadlineExceededError,
    OutOfSpaceError,
    ReplayError,
    ReverbError,
    ServerStoppedError,
    SignatureError,
    TableFinishedError,
    TableNotFoundError,
)
from shmreplay.handle import TableHandle, attach
from shmreplay.items import Episodes, Transitions, Windows
from shmreplay.replay_sample import Padded, ReplaySample, SampleInfo
from shmreplay.server import Server
from shmreplay.storage.ragged import Ragged
from shmreplay.storage.spec import Spec
from shmreplay.table import Table
from shmreplay.table_info import TableInfo

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "DeadlineExceededError",
    "Episodes",
    "OutOfSpaceError",
    "Padded",
    "Ragged",
    "ReplayError",
    "ReplaySample",
    "ReverbError",
    "SampleInfo",
    "Server",
    "ServerStoppedError",
    "SignatureError",
    "Spec",
    "Table",
    "TableFinishedError",
    "TableHandle",
    "TableInfo",
    "TableNotFoundError",
    "Transitions",
    "Windows",
    "attach",
    "rate_limiters",
    "selectors",
    "storage",
]
