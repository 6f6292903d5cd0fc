"""The checkpoints of a sharded table: a folder with an ordinary checkpoint for each shard.

The work is done by Ray tasks on the shards' nodes, so that their actors go on answering.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shmreplay.checkpoint import fitting, folders
from shmreplay.checkpoint.reading import Checkpoint, read_checkpoint
from shmreplay.checkpointers import DefaultCheckpointer
from shmreplay.coordinator import finding
from shmreplay.coordinator.checkpointing import request_checkpoint
from shmreplay.errors import CheckpointError, DeadlineExceededError, ServerStoppedError
from shmreplay.handle.table_handle import TableHandle

if TYPE_CHECKING:
    from shmreplay.integrations.ray.links import Link, Links

_TIME_BETWEEN_PINGS = 0.1
_SHARD_FOLDER = re.compile(r"shard-[0-9]+-of-([0-9]+)")


def shard_folder(root: str, number: int, shards: int) -> str:
    """Returns the folder of one shard's checkpoint.

    A key names its shard, so a root that was saved by another number of shards is refused.
    """
    if folders.is_checkpoint(root) or folders.series(root):
        raise CheckpointError(
            f"{root!r} holds the checkpoints of a table that is not sharded; choose another path"
        )
    names = os.listdir(root) if os.path.isdir(root) else []
    for name in names:
        match = _SHARD_FOLDER.fullmatch(name)
        if match and int(match[1]) != shards:
            raise CheckpointError(
                f"{root!r} holds the checkpoints of {match[1]} shards, and this server has "
                f"{shards}; start as many with nodes=, or choose another path"
            )
    return os.path.join(root, f"shard-{number}-of-{shards}")


def shard_checkpointer(whole: DefaultCheckpointer, number: int, shards: int) -> DefaultCheckpointer:
    fallback = whole.fallback_checkpoint_path
    return DefaultCheckpointer(
        shard_folder(whole.path, number, shards),
        fallback_checkpoint_path=fallback and shard_folder(fallback, number, shards),
        every=whole.every,
        keep=whole.keep,
        allow_pickle=whole.allow_pickle,
        incremental=whole.incremental,
    )


class Shard(NamedTuple):
    """The shard that a task is to work on."""

    server: str
    number: int
    shards: int

    def folder(self, root: str) -> str:
        return shard_folder(root, self.number, self.shards)


def save(shard: Shard, table: str, root: str, incremental: bool, timeout: float | None) -> None:
    handle = TableHandle(shard.server, table)
    handle.save(shard.folder(root), incremental=incremental, timeout=timeout)


def verify(shard: Shard, table: str, root: str, allow_pickle: bool) -> None:
    attachment = TableHandle(shard.server, table)._attached()

    def check(found: Checkpoint) -> None:
        saved = found.table(table)
        fitting.check_fit(saved, attachment, allow_pickle)
        saved.verify()

    read_checkpoint(shard.folder(root), check)


def load(shard: Shard, table: str, root: str, allow_pickle: bool, timeout: float | None) -> None:
    handle = TableHandle(shard.server, table)
    handle.load(shard.folder(root), allow_pickle=allow_pickle, timeout=timeout)


def checkpoint(shard: Shard) -> None:
    record = finding.live_server(shard.server)
    if record is None:
        raise ServerStoppedError(f"server {shard.server!r} is not running")
    request_checkpoint(record)


@ray.remote(num_cpus=0, max_retries=0)
def _run(work: Callable[..., None], *arguments: Any) -> None:
    work(*arguments)


def _await_tasks(links: Links, tasks: dict[Any, Link], timeout: float | None) -> list[Any]:
    """Waits however long they take, while their shards answer. Returns those that it gave up on."""
    pending, given_up = list(tasks), []
    while pending:
        pending = ray.wait(pending, num_returns=len(pending), timeout=_TIME_BETWEEN_PINGS)[1]
        links.ask([tasks[task] for task in pending], "ping", timeout=timeout)
        given_up += [task for task in pending if tasks[task].fault is not None]
        pending = [task for task in pending if task not in given_up]
    return ray.wait(given_up, num_returns=len(given_up), timeout=0)[1] if given_up else []


def on_each(
    links: Links, work: Callable[..., None], *arguments: Any, timeout: float | None = None
) -> None:
    """Runs `work` on each shard's node, waits for those that answer, and raises the first error."""
    tasks = {}
    for link in links.all:
        on_node = NodeAffinitySchedulingStrategy(link.origin.node, soft=False)
        shard = Shard(link.server, link.number, len(links.all))
        tasks[_run.options(scheduling_strategy=on_node).remote(work, shard, *arguments)] = link
    unfinished = list(tasks)
    try:
        unfinished = _await_tasks(links, tasks, timeout)
    finally:
        for task in unfinished:  # so that it does not act after the caller was told otherwise
            ray.cancel(task, force=True)
    for task, link in tasks.items():
        lost = (
            f"shard {link.number} was lost during its {work.__name__}{links.describe_losses()}; "
            "try again once `info` shows every shard"
        )
        if task in unfinished:
            raise (ServerStoppedError if timeout is None else DeadlineExceededError)(lost)
        try:
            ray.get(task)
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise ServerStoppedError(lost) from error
